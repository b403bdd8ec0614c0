"""Read and change what a mutable object holds, one level deep. `Mirror` compares these."""

import dis
import operator
import types
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from nbdist._torch import autograd
from nbdist._torch import ps as private
from nbdist.ps.remote import self_pickled

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
Content = dict[Any, Any] | list[Any]
"""Named parts, which change one by one, or items, which are replaced together."""

# A module's structure is sent again when it changes. The rest is what a job puts on it.
_NOT_ATTRIBUTES = (vars(nn.Module()).keys() - {"training", "_buffers"}) | {
    "forward", "forward_async", "_call_impl", "_compiled_call_impl", "__getstate__",
    "_nbdist_caller",
}  # fmt: skip


def is_mutable(obj: Any) -> bool:
    """An array is compared at each call, unless it is read-only and so is what it is a view of."""
    if isinstance(obj, np.ndarray):
        return obj.flags.writeable or (isinstance(obj.base, np.ndarray) and is_mutable(obj.base))
    if isinstance(obj, _FIXED):
        return False
    return not pickles_itself(obj) or self_pickled.can_change(obj)


def pickles_itself(obj: Any) -> bool:
    """Whether only its own pickling knows what it holds."""
    if isinstance(obj, _MUTABLE):
        return False
    cls = type(obj)
    usual = cls.__reduce_ex__ is object.__reduce_ex__ and cls.__reduce__ is object.__reduce__
    return not (usual and hasattr(obj, "__dict__"))


_MUTABLE = (
    dict, list, set, deque, type, types.FunctionType, types.SimpleNamespace, nn.Module, np.ndarray,
)  # fmt: skip
_FIXED = Tensor, tuple, types.ModuleType, staticmethod, classmethod


def read(obj: Any) -> Content:
    if isinstance(obj, nn.Module):
        return {name: one for name, one in vars(obj).items() if name not in _NOT_ATTRIBUTES}
    if isinstance(obj, dict):
        return [*obj, *obj.values()]
    if isinstance(obj, list | set | deque):
        return list(obj)
    if isinstance(obj, types.FunctionType):
        return dict(_variables(obj))
    if isinstance(obj, type):
        return {name: one for name, one in vars(obj).items() if _is_member(name, one)}
    if isinstance(obj, np.ndarray):
        return list(obj.flat) if obj.dtype.hasobject else [obj.tobytes()]
    return self_pickled.fingerprints(obj) if pickles_itself(obj) else dict(vars(obj))


def items_to_send(obj: Any, old: Content, new: list[Any]) -> list[Any]:
    """What `write` takes to turn a twin's ``old`` items into the ``new``."""
    if not pickles_itself(obj):
        return new
    if old[0] != new[0]:
        raise self_pickled.unsendable(obj)
    return [self_pickled.parts(obj).state]


def write(obj: Any, content: Content, removed: Iterable[Any]) -> None:
    """Set these parts, or replace all items."""
    if isinstance(obj, np.ndarray) and obj.dtype.hasobject:
        for index, item in zip(np.ndindex(obj.shape), content, strict=True):
            obj[index] = item
    elif isinstance(obj, np.ndarray):
        obj[...] = np.frombuffer(content[0], obj.dtype).reshape(obj.shape)
    elif pickles_itself(obj):
        self_pickled.set_state(obj, content[0])
    elif isinstance(content, list):
        obj.clear()
        if isinstance(obj, dict):
            half = len(content) // 2
            for key, value in zip(content[:half], content[half:], strict=True):
                obj[key] = value
        else:
            (obj.update if isinstance(obj, set) else obj.extend)(content)
    elif isinstance(obj, type):
        for name, value in content.items():
            setattr(obj, name, value)
        for name in vars(obj).keys() & removed:
            delattr(obj, name)
    else:
        table = obj.__globals__ if isinstance(obj, types.FunctionType) else vars(obj)
        for name, value in content.items():
            if isinstance(name, int):
                obj.__closure__[name].cell_contents = value
            else:
                table[name] = value
        for name in removed:
            table.pop(name, None)


def same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in SCALARS and a == b)


def is_unchanged(old: Any, new: Any) -> bool:
    if isinstance(old, dict):
        old, new = [*old, *old.values()], [*new, *new.values()]
    return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(same, old, new)))


def travelling(obj: Any, names: Iterable[Any]) -> list[Any]:
    """Those of an object's parts that its ``__getstate__`` does not leave behind."""
    if isinstance(obj, type | types.FunctionType) or type(obj).__getstate__ in _WHOLE_STATE:
        return list(names)
    if "parametrizations" in vars(obj).get("_modules", ()):  # its __getstate__ raises
        return list(names)
    state = obj.__getstate__()
    return [name for name in names if isinstance(state, dict) and name in state]


_WHOLE_STATE = object.__getstate__, nn.Module.__getstate__


def objects_in(values: Iterable[Any]) -> Iterator[Any]:
    """The values that are not scalars, with immutable ones taken apart."""
    for value in values:
        if type(value) in SCALARS:
            continue
        if isinstance(value, tuple | frozenset):
            yield from objects_in(value)
        elif isinstance(value, types.MethodType):
            yield from objects_in((value.__func__, value.__self__))
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, property):
            yield from objects_in((value.fget, value.fset))
        elif isinstance(value, partial):
            yield from objects_in((value.func, value.args, *value.keywords.values()))
        else:
            yield value


def reached_from(obj: Any, content: Content) -> Iterator[Any]:
    """The objects in ``content``, and those that ``obj`` holds for good."""
    yield from objects_in(content.values() if isinstance(content, dict) else content)
    yield type(obj)
    if isinstance(obj, type):
        yield from obj.__bases__
    elif isinstance(obj, types.FunctionType):
        yield from objects_in((obj.__defaults__, *(obj.__kwdefaults__ or {}).values()))
    elif isinstance(obj, nn.Module):
        tables: list[Any] = [autograd.own_modules(obj), private.own_parameters(obj)]
        tables += private.hook_tables(obj)
        yield from objects_in(value for table in tables for value in table.values())


def _is_member(name: str, value: Any) -> bool:
    return isinstance(value, types.FunctionType) or not name.startswith(("__", "_abc_"))


def _variables(function: types.FunctionType) -> Iterator[tuple[str | int, Any]]:
    """Globals by name, and the closure's by number."""
    table = function.__globals__
    yield from ((name, table[name]) for name in global_names(function.__code__) if name in table)
    for number, cell in enumerate(function.__closure__ or ()):
        try:
            yield number, cell.cell_contents
        except ValueError:  # not assigned yet
            continue


@lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> frozenset[str]:
    own = (one.argval for one in dis.get_instructions(code) if one.opname.endswith("_GLOBAL"))
    inner = (global_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return frozenset(own).union(*inner)
