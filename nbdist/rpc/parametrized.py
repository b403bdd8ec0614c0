"""Pickle modules under `torch.nn.utils.parametrize`, whose class is made for one instance."""

from typing import Any

from nbdist._torch.parametrize import adopt_parametrizations
from nbdist.rpc import portable

_WRAPPERS = ("_call_impl", "__getstate__")  # a job's, which copies go without


def reduce(module: Any) -> tuple[Any, ...]:
    plain: Any = type(module).__bases__[0]
    state = {k: v for k, v in plain.__getstate__(module).items() if k not in _WRAPPERS}
    return blank, (plain, list(module.parametrizations)), state


def blank(plain: Any, names: list[str]) -> Any:
    """Unlike the original, it can be given to `torch.save`. Saved files name this function."""
    module = object.__new__(plain.value if isinstance(plain, portable.ByValue) else plain)
    adopt_parametrizations(module, names)
    own_class: Any = type(module)
    own_class.__reduce_ex__ = _reduce_for_any_pickler
    return module


def _reduce_for_any_pickler(module: Any, protocol: int) -> tuple[Any, ...]:
    function, args, state = reduce(module)
    return function, portable.carrying_code(args), portable.carrying_code(state)
