"""The variables of imported Python modules that a remote module's code reads.

A host has its own copy of such a module, for all of its callers, so these can't be mirrored. They
are compared at each call instead. In an installed package only functions and public constants are,
since the rest is mostly caches; in PyTorch, NumPy and the standard library nothing is.
"""

import importlib
import inspect
import sys
import sysconfig
import types
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from nbdist import comm
from nbdist.ps.remote import contents
from nbdist.ps.remote.contents import SCALARS, global_names, objects_in

_TRUSTED = sys.stdlib_module_names | {"torch", "numpy", "nbdist", "__main__"}
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib")})
_DEPTH = 4
_CODE = types.FunctionType, type, types.ModuleType, types.BuiltinFunctionType


class ImportedName(NamedTuple):
    module: str
    path: tuple[str, ...]
    """A global, or a class and its attribute."""


Summaries = list[tuple[str, tuple[str, ...], str]]
"""Each `ImportedName`, with a short text that differs if its value does."""


def names_read(reached: Iterable[Any], is_mirrored: Callable[[Any], bool]) -> list[ImportedName]:
    """``reached`` is what a module holds. Methods count if ``forward`` may lead to them."""
    found: dict[ImportedName, None] = {}
    mentioned, owners, seen = {"forward", "__call__"}, list[Any](), set[int]()

    def visit(value: Any) -> None:
        if id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, types.ModuleType):
            owners.extend([value] if _is_compared(value.__name__) else [])
        elif isinstance(value, type):
            bases = (c for c in value.__mro__ if is_mirrored(c) or _is_compared(c.__module__))
            owners.extend(base for base in bases if base not in owners)
        elif isinstance(value, types.FunctionType):
            visit(inspect.unwrap(value))
            home = sys.modules.get(str(value.__globals__.get("__name__")))
            if is_mirrored(value):
                mentioned.update(_all_names(value.__code__))
                for one in contents.reached_from(value, contents.read(value)):
                    visit(one)
            elif home is not None and _is_compared(home.__name__):
                mentioned.update(_all_names(value.__code__))
                for name in global_names(value.__code__) & vars(home).keys():
                    read(home, name)
        elif not _is_installed(type(value).__module__):
            visit(type(value))

    def read(owner: Any, name: str) -> None:
        value, is_class = vars(owner)[name], isinstance(owner, type)
        home = owner.__module__ if is_class else owner.__name__
        path = (*owner.__qualname__.split("."), name) if is_class else (name,)
        inner = list(objects_in([value]))
        if _is_installed(home) and not is_mirrored(owner):
            functions = [one for one in inner if isinstance(one, types.FunctionType)]
            if not functions and (inner or name.startswith("_")):
                return
            inner = [one for one in functions if one.__module__ == home]
        if not (is_mirrored(owner) or "<locals>" in path or isinstance(value, types.ModuleType)):
            found[ImportedName(home, path)] = None
        for one in inner:
            visit(one)

    for one in reached:
        if isinstance(one, _CODE):
            visit(one)
    size = None
    while size != (size := (len(mentioned), len(owners))):
        for owner in list(owners):
            for name in sorted(mentioned & vars(owner).keys()):
                if name in ("forward", "__call__") or not name.startswith("__"):
                    read(owner, name)
    return list(found)


def summarise(names: Collection[ImportedName]) -> Summaries:
    return [(*name, _summary_at(*name)) for name in names]


def check(remote: str, theirs: Sequence[tuple[str, tuple[str, ...], str]], changed: bool) -> None:
    """On the host, with the caller's. ``changed`` says that they were equal before the forward."""
    for module, path, summary in theirs:
        if (ours := _summary_at(module, path)) != summary:
            name, host = ".".join((module, *path)), comm.world().name
            cause = (
                f"{remote} has changed {name} on {host}, which its caller will not see."
                if changed
                else f"{remote} reads {name}, which is {summary} on its caller but {ours} on "
                f"{host}, where it runs. Set it there too."
            )
            raise RuntimeError(
                f"{cause} Each worker has its own copy of an imported module. An attribute of "
                f"{remote}, or a variable of a cell, is kept alike on both."
            )


def _is_compared(module: str) -> bool:
    has_file = getattr(sys.modules.get(module), "__file__", None)
    return bool(has_file) and module.partition(".")[0] not in _TRUSTED


def _is_installed(module: str) -> bool:
    return str(getattr(sys.modules.get(module), "__file__", None)).startswith(_INSTALLED)


@lru_cache(maxsize=4096)
def _all_names(code: types.CodeType) -> frozenset[str]:
    inner = (_all_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return frozenset(code.co_names).union(*inner)


def _summary_at(module: str, path: Sequence[str]) -> str:
    try:
        home = sys.modules.get(module) or importlib.import_module(module)
        value = reduce(lambda owner, name: vars(owner)[name], path, home)
    except (ImportError, KeyError):
        return "undefined"
    text = _describe(value, _DEPTH)
    return text if len(text) <= 60 else f"{text[:40]}... (checksum {zlib.crc32(text.encode())})"


def _describe(value: Any, depth: int) -> str:
    if type(value) in SCALARS or isinstance(value, torch.dtype | np.generic):
        return repr(value)
    if isinstance(value, types.FunctionType):
        return f"{value.__globals__.get('__name__')}.{value.__code__.co_qualname}"
    if isinstance(value, _CODE):
        return value.__name__
    kind = type(value).__name__
    if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_meta:
        value = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{kind} with checksum {zlib.crc32(value.tobytes())}"
    own = _is_compared(home := type(value).__module__) and not _is_installed(home)
    if hasattr(value, "__dict__") and (own or kind.endswith("Namespace")):
        value = value if isinstance(value, dict | list | tuple | set) else vars(value)
    if not (depth and isinstance(value, dict | list | tuple | set | frozenset)):
        return kind
    parts = [
        ": ".join(_describe(one, depth - 1) for one in pair)
        for pair in (value.items() if isinstance(value, dict) else zip(value))
    ]
    return f"{kind}({', '.join(sorted(parts) if isinstance(value, set | frozenset) else parts)})"
