"""What a sharded optimizer needs in Python: which classes suit, and a state that saves whole."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from halay.torch import _C

_ELEMENTWISE = (
    "SGD", "Adam", "AdamW", "RMSprop", "Adagrad",
    "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD", "Rprop",
)  # fmt: skip
_BY_TENSOR = ("Adafactor", "Muon")
# What those keep for a parameter.
_FIELDS = frozenset((
    "step", "momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "square_avg", "grad_avg",
    "sum", "acc_delta", "exp_inf", "mu_product", "eta", "mu", "ax", "prev", "step_size",
    "row_var", "col_var", "variance",
))  # fmt: skip
_KERNEL_OPTIONS = ("foreach", "fused", "capturable", "differentiable")
_CPU = torch.device("cpu")

Entry = dict[Any, Any]


def _own_fields(entry: Entry) -> list[tuple[str, Tensor]]:
    return [each for each in entry.items() if each[0] in _FIELDS and isinstance(each[1], Tensor)]


def _with_fields(entry: Entry, fields: Iterable[tuple[str, Tensor]]) -> Entry:
    """What others keep in the entry, such as a wrapper's slow weights, stays as it is."""
    replaced = {name for name, _ in _own_fields(entry)}
    others = {k: v for k, v in entry.items() if k not in replaced and not isinstance(k, Mark)}
    return others | dict(fields)


class Mark(str):
    """The key that marks an entry as a share. A key outlasts code that rebuilds the entry."""

    __slots__ = ("share",)
    share: _C.StateShare

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("this is one rank's share of an optimizer's state. Copy its state_dict().")


def _whole(entry: Entry, device: torch.device = _CPU) -> Entry:
    """The entry itself, unless it is a share."""
    mark = next((key for key in entry if isinstance(key, Mark)), None)
    return _with_fields(entry, mark.share.whole(_own_fields(entry), device)) if mark else entry


class Share(dict[Any, Any]):
    """One parameter's state, with this rank's part of each tensor. A copy of it is the whole."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        device = next((value.device for _, value in _own_fields(self) if value.is_cuda), _CPU)
        return dict, (dict(_whole(self, device)),)


def gather_checkpoint(optimizer: Optimizer, checkpoint: dict[str, Any]) -> None:
    """The hook of state_dict(). The tensors are on the CPU, since a GPU may have no room."""
    state = checkpoint["state"]
    for key, entry in state.items():
        if isinstance(entry, dict):
            state[key] = _whole(entry)


def is_sharded(optimizer: Optimizer) -> bool:
    hooks = getattr(optimizer, "_optimizer_state_dict_post_hooks", {})
    return gather_checkpoint in hooks.values()


@torch.inference_mode(False)
def make_whole(optimizer: Optimizer) -> None:
    """Only this rank calls it."""
    for parameter, entry in optimizer.state.items():
        if isinstance(parameter, Tensor):
            optimizer.state[parameter] = _whole(entry, parameter.device)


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


def _text_of(option: Any) -> str:
    if isinstance(option, tuple | list) or getattr(option, "ndim", 0) > 0:
        return ",".join(map(_text_of, option))
    if hasattr(option, "__float__") and not isinstance(option, type):
        return f"{float(option):g}"
    # The text of an object may have its address.
    return str(option) if isinstance(option, str | None) else type(option).__name__


class Sharding:
    """Throws ValueError for an optimizer that cannot be sharded."""

    Mark, FIELDS = Mark, _FIELDS
    stand_ins: list[tuple[Tensor, Tensor]] | None = None  # For the next update, by parameter.
    loss_scale: Tensor | None = None  # Of the gradients for the next update.

    def __init__(self, inner: Optimizer) -> None:
        known = _known_class(inner)
        self.is_elementwise = known.__name__ in _ELEMENTWISE
        self._inner = inner
        self._raw_step = _raw_step(known)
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
            mark = Mark("share")
            mark.share = share
            entry = Share(entry | {mark: torch.empty(0)})
        self._inner.state[parameter] = entry

    def options(self) -> str:
        names = [name for name in self._inner.defaults if name not in _KERNEL_OPTIONS]
        groups = " / ".join(
            " ".join(f"{name}={_text_of(group.get(name))}" for name in names)
            for group in self._inner.param_groups
        )
        scale = self.loss_scale
        return groups if scale is None else f"{groups} loss_scale={_text_of(scale)}"

    def has_step_hooks(self) -> bool:
        inner = self._inner
        return any(
            (
                set(map(id, inner._optimizer_step_pre_hooks.values())) - {id(self._before_step)},
                inner._optimizer_step_post_hooks,
                _global_optimizer_pre_hooks,
                _global_optimizer_post_hooks,
            )
        )

    def step(self, run: Callable[..., Any], closure: Any, *args: Any, **kwargs: Any) -> Any:
        """`run` gets the bare step and its arguments. The step hooks run around it."""
        self._refuse_replaced_step()
        self._inner._opt_called = True  # type: ignore[attr-defined]  # As a scheduler's wrapper does.

        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return run(self._update, *args, **kwargs)

        given = (closure, *args) if args or closure is not None else ()
        self._before_step.is_sharded = True
        try:
            return Optimizer.profile_hook_step(step)(self._inner, *given, **kwargs)
        finally:
            self._before_step.is_sharded, self.loss_scale = False, None

    def _update(self, *args: Any, **kwargs: Any) -> Any:
        """Steps a shallow copy of the optimizer, which has the stand-ins for its parameters."""
        inner, pairs, self.stand_ins = self._inner, self.stand_ins, None
        if pairs is None:
            return self._raw_step(inner, *args, **kwargs)
        shares = {id(parameter): share for parameter, share in pairs}
        copy = object.__new__(type(inner))
        vars(copy).update(vars(inner))
        copy.param_groups = [
            group | {"params": [shares[id(p)] for p in group["params"] if id(p) in shares]}
            for group in inner.param_groups
        ]
        copy.state = defaultdict(dict)
        new = []
        for parameter, share in pairs:
            if (entry := inner.state.get(parameter)) is None:
                new.append((parameter, share))
            else:
                copy.state[share] = entry
        try:
            return self._raw_step(copy, *args, **kwargs)
        finally:
            inner.state.update((p, copy.state[share]) for p, share in new if share in copy.state)

    def _refuse_replaced_step(self) -> None:
        step: Any = vars(self._inner).get("step")
        is_a_schedulers = getattr(step, "__globals__", None) is vars(lr_scheduler)
        if step and not (is_a_schedulers and step.__wrapped__ is type(self._inner).step):
            raise ValueError(
                f"this {type(self._inner).__name__} cannot be sharded, since its step() has been "
                "replaced. Wrap the step() of the DistributedOptimizer instead."
            )
