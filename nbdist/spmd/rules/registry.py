"""Which rule, or which rewrite into simpler ops, answers for each PyTorch function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from nbdist.spmd.rules.language import Rule

Describe = TypeVar("Describe", bound=Callable[..., Rule | None])
Rewrite = TypeVar("Rewrite", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Entry:
    """``key`` names the function among trainers, and ``name`` to users."""

    function: Callable[..., Any]
    key: str
    name: str
    describe: Callable[..., Rule | None]
    results: bool

    @property
    def built_in(self) -> bool:
        return self.describe.__module__.startswith("nbdist.")


RULES: dict[Any, Entry] = {}
BY_KEY: dict[str, Entry] = {}
REWRITES: dict[Any, Callable[..., Any]] = {}


def functions(names: str) -> list[Any]:
    """Every function, method and functional of these names."""
    homes = (torch, Tensor, F)
    found = (getattr(home, name, None) for name in names.split() for home in homes)
    return list(dict.fromkeys(one for one in found if callable(one)))


def rule(*ops: Any, results: bool = False) -> Callable[[Describe], Describe]:
    """Register the decorated function as the rule of ``ops``, on every trainer.

    It is called with an op's arguments, each tensor replaced by an `Operand`, and returns a `Rule`,
    or None if this call should run on whole tensors. With ``results``, a list of the outputs comes
    before the arguments. An op is a PyTorch function, a `torch.library.custom_op` or a
    `torch.autograd.Function` class. It must not change its arguments.
    """

    def register(describe: Describe) -> Describe:
        for op in ops:
            for seen, function in _callables(op):
                name = str(getattr(seen, "__name__", seen)).removesuffix(".default")
                home = getattr(seen, "__module__", None) or getattr(seen, "namespace", "")
                key = f"{home}:{getattr(seen, '__qualname__', '')}:{name}:{type(seen).__name__}"
                entry = Entry(function, key, name.strip("_"), describe, results)
                RULES[seen] = BY_KEY[key] = entry
        return describe

    return register


def rewrite(*ops: Any) -> Callable[[Rewrite], Rewrite]:
    """Have ``ops`` expressed in other ops. The function may return `NotImplemented`."""

    def register(function: Rewrite) -> Rewrite:
        REWRITES.update(dict.fromkeys(ops, function))
        return function

    return register


def _callables(op: Any) -> list[tuple[Any, Any]]:
    """The objects by which a call of ``op`` is seen, each with what to call."""
    if isinstance(op, type) and issubclass(op, torch.autograd.Function):
        return [(op, op.apply)]
    if isinstance(op, torch.library.CustomOpDef):
        namespace, name = repr(op).partition("(")[2].rstrip(")>").split("::")
        op = getattr(getattr(torch.ops, namespace), name)
    if hasattr(op, "overloads"):
        return [(one, one) for one in (op, *(getattr(op, name) for name in op.overloads()))]
    if type(op).__name__ == "function" and not _announces_calls(op):
        raise TypeError(
            f"PyTorch does not report calls of {op.__name__}, so a rule would never apply. The ops "
            "inside it are followed one by one. To treat it as one op, make it a "
            "torch.library.custom_op or a torch.autograd.Function."
        )
    return [(op, op)]


def _announces_calls(function: Any) -> bool:
    own = function.__module__.startswith(("torch.", "nbdist."))
    return bool(own or "handle_torch_function" in function.__code__.co_names)
