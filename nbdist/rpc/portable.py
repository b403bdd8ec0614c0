"""Let the standard pickle, and so `torch.save`, take objects whose class came from elsewhere.

It saves a class by name, and no module here has this one. So the instances carry it by value.
Saved files name `loads` and `call`: don't move them.
"""

import copy
import copyreg
import io
import sys
import types
from collections import OrderedDict
from functools import partial
from typing import Any


class ByValue:
    """Pickles as a class or function with its code. Copies are that class or function itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.value

    def __reduce__(self) -> tuple[Any, ...]:
        from nbdist.rpc.definitions import DefinitionPickler

        pickler = DefinitionPickler(file := io.BytesIO())
        pickler.stored = True
        pickler.dump(self.value)
        return loads, (file.getvalue(),)


def loads(data: bytes) -> Any:
    from nbdist.rpc.definitions import DefinitionUnpickler

    return DefinitionUnpickler(io.BytesIO(data), "file").load()


def call(function: Any, *args: Any) -> Any:
    return function(*(arg.value if isinstance(arg, ByValue) else arg for arg in args))


def same(value: Any) -> Any:
    return value


def register(cls: type) -> None:
    if not issubclass(cls, type):
        copyreg.pickle(cls, partial(_reduce, ByValue(cls)))


def is_registered(cls: type) -> bool:
    return getattr(copyreg.dispatch_table.get(cls), "func", None) is _reduce


def _reduce(cls: ByValue, obj: Any) -> Any:
    """All instances give the same ``cls``, so that a pickle holds it once."""
    reduced = obj.__reduce_ex__(4)
    if isinstance(reduced, str) or _has_name(cls.value):
        return reduced
    function, args, *rest = reduced
    parts = tuple(cls if part is cls.value else part for part in (function, *args))
    return call, parts, *map(carrying_code, rest[:1]), *rest[1:]


def carrying_code(value: Any, depth: int = 3) -> Any:
    """An object's state, with `ByValue` for the classes and functions that have no name here.

    `copy.copy` takes the same way, so whatever holds none of those stays the same object.
    """
    if isinstance(value, type | types.FunctionType):
        return value if _has_name(value) else ByValue(value)
    if depth and type(value) in (dict, OrderedDict):
        items = {key: carrying_code(item, depth - 1) for key, item in value.items()}
        return value if all(items[key] is value[key] for key in value) else type(value)(items)
    if depth and type(value) in (list, tuple):
        row = [carrying_code(item, depth - 1) for item in value]
        return value if all(a is b for a, b in zip(row, value, strict=True)) else type(value)(row)
    if type(value).__name__ == "_WrappedHook" and not _has_name(value.hook):
        value = copy.copy(value)
        value.hook = ByValue(value.hook)
    return value


def _has_name(value: Any) -> bool:
    if not isinstance(value, type | types.FunctionType):
        return True
    found = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value or value.__module__ == "builtins"
