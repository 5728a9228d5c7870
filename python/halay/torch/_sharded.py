"""What a sharded optimizer needs in Python: which classes suit, and a state that saves whole."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from halay.torch import _C

_ELEMENTWISE = (
    "SGD", "Adam", "AdamW", "RMSprop", "Adagrad",
    "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD", "Rprop",
)  # fmt: skip
_BY_TENSOR = ("Adafactor", "Muon")
_CPU = torch.device("cpu")


def _with_fields(entry: dict[Any, Any], fields: Iterable[tuple[str, Tensor]]) -> dict[Any, Any]:
    others = {key: value for key, value in entry.items() if not isinstance(value, Tensor)}
    return others | dict(fields)


class Share(dict[Any, Any]):
    """One parameter's state, with this rank's part of each tensor. A copy of it is the whole."""

    __slots__ = ("share",)
    share: _C.StateShare

    def whole(self, device: torch.device = _CPU) -> dict[Any, Any]:
        return _with_fields(self, self.share.whole(device))

    def __reduce_ex__(self, protocol: Any) -> Any:
        device = next(
            (v.device for v in self.values() if isinstance(v, Tensor) and v.is_cuda), _CPU
        )
        return dict, (self.whole(device),)


def gather_checkpoint(optimizer: Optimizer, checkpoint: dict[str, Any]) -> None:
    """The hook of state_dict(). The tensors are on the CPU, since a GPU may have no room."""
    state = checkpoint["state"]
    for key, entry in state.items():
        if isinstance(entry, Share):
            state[key] = entry.whole()


def is_sharded(optimizer: Optimizer) -> bool:
    hooks = getattr(optimizer, "_optimizer_state_dict_post_hooks", {})
    return gather_checkpoint in hooks.values()


@torch.inference_mode(False)
def make_whole(optimizer: Optimizer) -> None:
    """Only this rank calls it."""
    for parameter, entry in optimizer.state.items():
        if isinstance(entry, Share):
            optimizer.state[parameter] = entry.whole(parameter.device)


class _BeforePlainStep:
    """A hook for a step that is not sharded, as after the optimizer has been wrapped anew."""

    is_sharded = False

    def __call__(self, optimizer: Optimizer, *_: Any) -> None:
        if not self.is_sharded:
            make_whole(optimizer)


def _known_class(optimizer: Optimizer) -> type[Optimizer]:
    """The class of torch's whose update it has. A subclass may add methods, but replace none."""
    names = [name for name in _ELEMENTWISE + _BY_TENSOR if hasattr(torch.optim, name)]
    known: list[type[Optimizer]] = [getattr(torch.optim, name) for name in names]
    own = type(optimizer)

    def update_of(kind: type) -> tuple[Any, Any]:
        return _raw_step(kind), getattr(kind, "_init_group", None)

    for base in own.__mro__:
        if base in known and update_of(own) == update_of(base):
            return base
    raise ValueError(
        f"{own.__name__} cannot be sharded, since its step() may need all weights. "
        f"These of torch.optim can: {', '.join(names)}"
    )


def _raw_step(kind: Any) -> Any:
    """Without the wrappers that run the hooks."""
    step = kind.step
    while getattr(step, "hooked", False):
        step = step.__wrapped__
    return step


class Sharding:
    """Throws ValueError for an optimizer that cannot be sharded."""

    Share = Share

    def __init__(self, inner: Optimizer) -> None:
        known = _known_class(inner)
        self.is_elementwise = known.__name__ in _ELEMENTWISE
        self._inner = inner
        self._raw_step = _raw_step(known).__get__(inner)
        self._refuse_replaced_step()
        hooks = inner._optimizer_step_pre_hooks.values()
        found = next((hook for hook in hooks if isinstance(hook, _BeforePlainStep)), None)
        self._before_step = found or _BeforePlainStep()

    def install(self) -> None:
        """The hooks stay with the optimizer, like the shares."""
        if not is_sharded(self._inner):
            self._inner.register_state_dict_post_hook(gather_checkpoint, prepend=True)
            self._inner.register_step_pre_hook(self._before_step)

    def write(
        self, parameter: Tensor, fields: list[tuple[str, Tensor]], share: _C.StateShare | None
    ) -> None:
        entry = _with_fields(self._inner.state.get(parameter, {}), fields)
        if share is not None:
            entry = Share(entry)
            entry.share = share
        self._inner.state[parameter] = entry

    def has_step_hooks(self) -> bool:
        inner = self._inner
        return len(inner._optimizer_step_pre_hooks) > 1 or any(
            (
                inner._optimizer_step_post_hooks,
                _global_optimizer_pre_hooks,
                _global_optimizer_post_hooks,
            )
        )

    def step(self, run: Callable[..., Any], closure: Any, *args: Any, **kwargs: Any) -> Any:
        """`run` gets the bare step and its arguments. Hooks run around it, and see whole weights."""
        self._refuse_replaced_step()
        self._inner._opt_called = True  # type: ignore[attr-defined]  # As a scheduler's wrapper does.

        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return run(self._raw_step, *args, **kwargs)

        given = (closure, *args) if args or closure is not None else ()
        self._before_step.is_sharded = True
        try:
            return Optimizer.profile_hook_step(step)(self._inner, *given, **kwargs)
        finally:
            self._before_step.is_sharded = False

    def _refuse_replaced_step(self) -> None:
        step = vars(self._inner).get("step")
        if step is not None and not hasattr(step, "_wrapped_by_lr_sched"):
            raise ValueError(
                f"this {type(self._inner).__name__} cannot be sharded, since its step() has been "
                "replaced. Wrap the step() of the DistributedOptimizer instead."
            )
