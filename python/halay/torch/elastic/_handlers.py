"""How each kind of object in a TorchState is saved, restored and synced."""

from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from halay.torch._job import place
from halay.torch._local import parameters_of
from halay.torch._low_rank import low_rank_state_of
from halay.torch._optimizer_state import copy_state, has_own_checkpoint, with_nested
from halay.torch._sharded import is_sharded
from halay.torch._transfer import Room, broadcast_among, is_ordinary
from halay.torch.elastic._own_state import own_state
from halay.torch.elastic._plain_steps import watch_if_plain
from halay.torch.elastic._snapshot import Snapshot
from halay.torch.elastic._sync import gather, own_gpu, scope, value_of_root


class StateHandler:
    """Keeps one object of a TorchState. A subclass has save(), restore() and sync()."""

    _is_for_generator = False

    def __init__(self, value: Any) -> None:
        self.value = value

    @classmethod
    def _without_copy(cls, value: Any) -> "StateHandler":
        """One of Halay's own handlers that can only sync, and takes no memory."""
        handler = cls.__new__(cls)
        vars(handler).update(value=value, _snapshot=Snapshot())
        return handler

    def save(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} needs a method save()")

    def restore(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} needs a method restore()")

    def sync(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} needs a method sync()")

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class StateDictHandler(StateHandler):
    """For any object with state_dict() and load_state_dict(), such as a scheduler."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._snapshot = Snapshot()
        self._save()

    def save(self) -> None:
        self._save()

    def restore(self) -> None:
        self.value.load_state_dict(self._snapshot.restore()[0])

    def sync(self) -> None:
        checkpoint = self._checkpoint_of_root()
        if place().rank != scope.root:
            self.value.load_state_dict(checkpoint)

    def _save(self) -> None:
        self._snapshot.take([self.value.state_dict()])

    def _checkpoint_of_root(self) -> Any:
        what = f"the state_dict() of {type(self.value).__name__}"
        return value_of_root(self.value.state_dict, what, self._snapshot.gpu())


class SamplerStateHandler(StateDictHandler):
    def sync(self) -> None:
        if not scope.is_earlier:
            # On rank 0 too, which has to leave out what it has recorded since it last loaded.
            self.value.load_state_dict(self._checkpoint_of_root())
            return
        # Loading moves the start of an iteration, which stays put on the ranks that keep out.
        super().sync()
        attributes = vars(self.value)
        start = {name: attributes[name] for name in attributes.keys() & {"_start", "_is_resuming"}}
        attributes.update(value_of_root(lambda: start, "the sampler's start", None))


class GradScalerStateHandler(StateDictHandler):
    """It saves the attributes, since state_dict() would wait for the GPU."""

    def _save(self) -> None:
        self._snapshot.save([vars(self.value)])

    def restore(self) -> None:
        self._snapshot.restore()


def _has_own_format(module: Module) -> bool:
    """Then its state_dict() may show more than its parameters and buffers."""
    methods = "state_dict", "_save_to_state_dict", "get_extra_state"
    return (
        isinstance(module, torch.jit.ScriptModule)
        or bool(module._state_dict_hooks or module._state_dict_pre_hooks)
        or any(getattr(type(module), name) is not getattr(Module, name) for name in methods)
    )


class _Modes:
    """Which modules are in training mode, and which parameters learn. No state_dict() has that."""

    def __init__(self, model: Module) -> None:
        self._modules, self._parameters = list(model.modules()), list(model.parameters())

    def get(self) -> tuple[list[bool], list[bool]]:
        training = [getattr(module, "training", False) for module in self._modules]
        return training, [parameter.requires_grad for parameter in self._parameters]

    def set(self, training: list[bool], learning: list[bool]) -> None:
        # Not by train(), which would also set the children. A frozen script has no mode.
        for module, is_training in zip(self._modules, training, strict=True):
            if getattr(module, "training", is_training) != is_training:
                module.training = is_training
        for parameter, learns in zip(self._parameters, learning, strict=True):
            if parameter.requires_grad != learns:
                parameter.requires_grad = learns


class ModelStateHandler(StateDictHandler):
    """It goes through state_dict() only where it must, which takes longer than a copy."""

    _uses_state_dict = True

    def _save(self) -> None:
        if self._uses_state_dict or not self._snapshot.refresh([self.value]):
            self._uses_state_dict = any(map(_has_own_format, self.value.modules()))
            self._snapshot.take([self.value.state_dict() if self._uses_state_dict else self.value])
            self._modes = _Modes(self.value)
        self._saved_modes = self._modes.get()

    def restore(self) -> None:
        [saved] = self._snapshot.restore()
        if self._uses_state_dict:
            self.value.load_state_dict(saved)
        self._modes.set(*self._saved_modes)
        self.value.zero_grad()

    def sync(self) -> None:
        if any(map(_has_own_format, self.value.modules())):
            super().sync()
        else:
            self._sync_tensors()
        modes = _Modes(self.value)
        own = modes.get()
        of_root = value_of_root(lambda: own, "the model's modes", None)
        if list(map(len, own)) != list(map(len, of_root)):
            raise ValueError(
                f"halay: the models of ranks {scope.root} and {place().rank} differ "
                "in their number of modules or parameters"
            )
        modes.set(*of_root)

    def _sync_tensors(self) -> None:
        buffers = {
            f"{prefix}.{name}".lstrip("."): (module._buffers, name)
            for prefix, module in self.value.named_modules()
            for name in module._buffers
            if name not in module._non_persistent_buffers_set
        }
        tensors = dict(self.value.named_parameters())
        self._require_same_names([*tensors, *buffers])
        self._fit_buffers(list(buffers.values()))
        tensors.update({key: table[name] for key, (table, name) in buffers.items()})
        present = {key: tensor for key, tensor in tensors.items() if tensor is not None}
        broadcast_among(scope.ranks, present, scope.root)

    def _require_same_names(self, names: list[str]) -> None:
        first, *others = map(set, gather(names))
        lowest, *ranks = scope.ranks.ranks or [0]
        for rank, other in zip(ranks, others, strict=True):
            if other != first:
                raise ValueError(
                    f"halay: the models of ranks {lowest} and {rank} differ: "
                    f"only one of them has {min(first ^ other)!r}"
                )

    def _fit_buffers(self, buffers: list[tuple[Any, str]]) -> None:
        """Training may have filled or resized a buffer that a newcomer has as it was made."""

        def room_of(buffer: Any) -> Room | bool:
            return Room.like(buffer) if is_ordinary(buffer) else buffer is not None

        own = [room_of(table[name]) for table, name in buffers]
        rooms = value_of_root(lambda: own, "the model's layout", None)
        for (table, name), old, room in zip(buffers, own, rooms, strict=True):
            if room is False:
                table[name] = None
            elif isinstance(room, Room) and room != old:
                gpu = torch.device("cpu") if room.on_cpu else self._snapshot.gpu() or own_gpu()
                table[name] = room.allocate(gpu)


class OptimizerStateHandler(StateHandler):
    """It saves the optimizer's state and groups. The parameters are their model's to save."""

    def __init__(self, value: Optimizer) -> None:
        super().__init__(value)
        self._snapshot = Snapshot()
        self._optimizers: list[Optimizer] = []
        self._save()

    def save(self) -> None:
        self._save()

    def restore(self) -> None:
        saved = self._snapshot.restore()
        for optimizer, checkpoint in zip(self._optimizers, saved[2::3], strict=True):
            if checkpoint is not None:
                optimizer.load_state_dict(checkpoint)
        if any(saved[2::3]):  # Loading may have edited what it was given.
            saved = self._snapshot.restore()
        for i, optimizer in enumerate(self._optimizers):
            # Loading replaces these, and the script may have loaded a checkpoint too.
            if getattr(optimizer, "state", None) is not saved[3 * i]:
                optimizer.state = saved[3 * i]
            if optimizer.param_groups is not saved[3 * i + 1]:
                optimizer.param_groups = saved[3 * i + 1]
            optimizer.zero_grad()

    def sync(self) -> None:
        copy_state(self.value, scope.root, scope.ranks, own_state.is_kept_in(self.value))

    def _save(self) -> None:
        self._optimizers = with_nested(self.value, [])
        roots = []
        for optimizer in self._optimizers:
            if low_rank := low_rank_state_of(optimizer):
                low_rank.refuse_elastic()
            if is_sharded(optimizer):
                raise ValueError("halay: an elastic state cannot hold a sharded optimizer")
            watch_if_plain(optimizer)
            checkpoint = optimizer.state_dict() if has_own_checkpoint(optimizer) else None
            roots += [getattr(optimizer, "state", None), optimizer.param_groups, checkpoint]
        self._snapshot.save(roots, (p for each in self._optimizers for p in parameters_of(each)))
