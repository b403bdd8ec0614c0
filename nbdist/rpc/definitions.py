"""What becomes of a cell's classes and functions, which travel by value, when they arrive.

cloudpickle alone freezes a function's globals, and writes the frozen methods over a class that the
receiver has already. The format here is still cloudpickle's, with notes in the places that it keeps
for them, so old checkpoints load by the same rules:

- A class that the receiver has is used as it is.
- A function reads the receiver's variables, and falls back on those that came with it.
"""

import builtins
import pickle
import sys
import types
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import IO, Any, Literal

import cloudpickle

from nbdist import runtime
from nbdist.rpc import portable

Arrival = Literal["message", "visit", "shipment", "file", "guest"]
"""Why something is loaded.

- ``"visit"``: for one call, after which its new classes are forgotten.
- ``"shipment"``: from the notebook, whose edits to a class are applied to the worker's copy.
- ``"file"``: a class of the same name in ``__main__`` is taken for the stored one, as pickle does.
- ``"guest"``: to run for another worker. It shares no class and no variable with this one.
"""

_HOME = "__nbdist_home__"
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_MISSING: Any = object()


class _Classes:
    """The classes that this process has sent or received, by a key that all processes share."""

    def __init__(self) -> None:
        self.process = uuid.uuid4().hex
        self.by_key: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
        self.keys: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
        self.received: weakref.WeakKeyDictionary[type, dict[str, Any]] = weakref.WeakKeyDictionary()
        """The notes that each copy came with."""
        self.globals: weakref.WeakValueDictionary[Any, ArrivedGlobals]
        self.globals = weakref.WeakValueDictionary()


class ArrivedGlobals(dict[str, Any]):
    """The globals that came with some functions, under the variables of this process.

    Straight from the process that defined them, they outrank a variable until that is next
    assigned: a model that was pulled computes as it did on its trainer.
    """

    def __init__(self, fresh: bool) -> None:
        super().__init__()
        self._outranked: dict[str, Any] | None = {} if fresh else None

    def __getitem__(self, name: str) -> Any:
        own = _main().get(name, _MISSING)
        if name not in self and hasattr(builtins, name):
            raise KeyError(name)
        if own is _MISSING or (self._outranked and self._outranked.get(name, _MISSING) is own):
            return super().__getitem__(name)
        return own

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, values: Any) -> None:  # type: ignore[override]
        super().update(values)
        if self._outranked is not None:
            self._outranked.update({name: _main().get(name, _MISSING) for name in values})


class DefinitionPickler(cloudpickle.Pickler):
    """Notes where each class and function is from. It also takes parametrized modules."""

    stored = False
    """Whether the pickle is for a file, where equal values should give equal bytes."""

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls.__module__ == "torch.nn.utils.parametrize" and "__getstate__" in vars(cls):
            from nbdist.rpc import parametrized

            return parametrized.reduce(obj)
        if types.ModuleType in cls.__mro__[1:] and sys.modules.get(name := obj.__name__) is obj:
            return import_module, (name,)  # cloudpickle refuses torch's config modules
        if cls is portable.ByValue:
            return portable.same, (obj.value,)
        if portable.is_registered(cls):
            return obj.__reduce_ex__(4)
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        make, args, *rest = reduced
        if cls is types.FunctionType:
            if args[1].get("__name__") == "__main__" and not self.stored:
                home = dict.get(obj.__globals__, _HOME)
                args[1][_HOME] = (home[0], False) if home else (_classes().process, True)
            return reduced
        key = _classes().keys.setdefault(obj, args[-2])
        _classes().by_key.setdefault(key, obj)
        return make, (*args[:-2], key, _notes(obj, self.stored)), *rest


class DefinitionUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], arrival: Arrival = "message", **options: Any) -> None:
        super().__init__(file, **options)
        self._loading = _Loading(arrival)  # not this object, which its own memo must not hold

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if module.startswith("cloudpickle") and name in _STEPS:
            return partial(_STEPS[name], self._loading, found)
        return found


class _Loading:
    """Each method stands in for a step of cloudpickle's, which it gets as its first argument."""

    def __init__(self, arrival: Arrival) -> None:
        self._arrival = arrival
        self._unfinished: dict[int, tuple[str, dict[str, Any]]] = {}
        self._edited: dict[int, dict[str, Any]] = {}
        self._globals: dict[int, ArrivedGlobals] = {}

    def make_class(self, make: Callable[..., type], *args: Any) -> type:
        key, notes = args[-2], args[-1] or {"path": args[1]}
        if (live := self._find(key, notes)) is not None:
            return live
        cls = make(*args[:-2], None, None)
        self._unfinished[id(cls)] = key, notes
        return cls

    def fill_class(self, fill: Callable[..., type], cls: type, state: Any) -> type:
        known = _classes()
        if id(cls) in self._unfinished:
            key, notes = self._unfinished.pop(id(cls))
            fill(cls, state)
            known.keys[cls], known.received[cls] = key, notes
            if self._arrival not in ("guest", "visit"):
                known.by_key[key] = cls
            if self._arrival in ("message", "file"):
                portable.register(cls)
        elif (notes := self._edited.pop(id(cls), {})) != {}:
            old, new = known.received[cls].get("stamps", {}), notes["stamps"]
            fill(cls, ({n: v for n, v in state[0].items() if new.get(n) != old.get(n)}, {}))
            for name in (old.keys() - new.keys()) & vars(cls).keys():
                delattr(cls, name)
            known.received[cls] = notes
        return cls

    def make_function(self, make: Callable[..., Any], code: Any, base: Any, *args: Any) -> Any:
        if self._arrival == "guest" or base.get("__name__") != "__main__":
            return make(code, base, *args)
        if id(base) not in self._globals:
            home = base.get(_HOME)
            arrived = ArrivedGlobals(fresh=bool(home and home[1]))
            if home and self._arrival != "visit":
                arrived = _classes().globals.setdefault(home, arrived)
            dict.update(arrived, base)
            self._globals[id(base)] = arrived
        return make(code, self._globals[id(base)], *args)

    def _find(self, key: str, notes: dict[str, Any]) -> type | None:
        if self._arrival == "guest":
            return None
        known, named = _classes(), _named(notes.get("path"))
        live = known.by_key.get(key)
        if self._arrival == "file":
            return named or live
        if live is None:  # each trainer runs a cell, and so has a class of its own
            same = named and not notes.get("fresh") and _digest(named) == notes.get("digest")
            return named if same else None
        last = known.received.get(live)
        if last is not None and notes.get("fresh") and notes["stamps"] != last.get("stamps"):
            if self._arrival != "shipment":
                return None
            self._edited[id(live)] = notes
        return live


_STEPS: dict[str, Callable[..., Any]] = {
    "_make_skeleton_class": _Loading.make_class,
    "_make_skeleton_enum": _Loading.make_class,
    "_class_setstate": _Loading.fill_class,
    "_make_function": _Loading.make_function,
}


def _classes() -> _Classes:
    return runtime.state(_Classes)


def _main() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _named(path: str | None) -> type | None:
    found: Any = sys.modules["__main__"]
    for name in (path or "").split("."):
        found = getattr(found, name, None)
    return found if isinstance(found, type) and found.__module__ == "__main__" else None


def _notes(cls: type, stored: bool) -> dict[str, Any]:
    """``fresh`` says that the sender defined the class, and ``stamps`` show its edits."""
    if (received := _classes().received.get(cls)) is not None:
        return {"path": received.get("path"), "digest": received.get("digest")}
    path = cls.__qualname__ if cls.__module__ == "__main__" else None
    if stored:
        return {"path": path}
    stamps = {name: _stamp(value) for name, value in vars(cls).items() if name != "__slotnames__"}
    return {"path": path, "digest": _digest(cls), "fresh": True, "stamps": stamps}


def _stamp(value: Any, depth: int = 3) -> int:
    """Of small plain data its contents, and of anything else its identity."""
    if type(value) in _SCALARS:
        return hash(repr(value))  # -1 and -2 have one hash
    if depth and type(value) in (tuple, list, set, dict) and len(value) <= 1000:
        items = value.items() if type(value) is dict else value
        return hash((type(value), *(_stamp(item, depth - 1) for item in items)))
    return hash((id(value), *(function.__code__ for function in _functions(value))))


def _digest(cls: type) -> int:
    """Equal for classes that came from the same source, in any process."""
    bases = [base.__qualname__ for base in cls.__mro__]
    members = sorted(vars(cls).items())
    methods = [(n, _outline(f.__code__)) for n, value in members for f in _functions(value)]
    return zlib.crc32(repr((bases, methods)).encode())


def _functions(value: Any) -> Iterator[types.FunctionType]:
    if isinstance(value, staticmethod | classmethod):
        yield from _functions(value.__func__)
    elif isinstance(value, property):
        yield from _functions(value.fget)
    elif isinstance(value, types.FunctionType):
        yield value
        yield from _functions(vars(value).get("__wrapped__"))


def _outline(value: Any) -> Any:
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, list(map(_outline, value.co_consts))
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value
