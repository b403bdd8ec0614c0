"""Receiving values from the notebook, and telling them from those that the worker has bound."""

import contextlib
import os
import sys
import types
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from nbdist import runtime
from nbdist.rpc.serializer import Packed, remember_sources


@dataclass(frozen=True)
class ShippedValue:
    """One value in a shipment."""

    name: str | None  # None: not a variable, but the request's own argument
    version: int | None  # of the notebook's binding; None if the worker is to own the name
    forced: bool = False  # it replaces even what the worker has bound


@dataclass(frozen=True)
class Shipment:
    """What a request brings along from the notebook."""

    entries: tuple[ShippedValue, ...] = ()
    values: Packed | None = None  # per entry: its value, and the notebook's classes seen in it
    sources: dict[str, list[str]] = field(default_factory=dict)
    modules: tuple[str, ...] = ()  # submodules that the code reaches through their package
    gaps: dict[str, str] = field(default_factory=dict)  # why a name was left behind
    binds: frozenset[str] = frozenset()  # names that the cell is sure to bind
    path: list[str] | None = None
    cwd: str | None = None


@dataclass
class _FromNotebook:
    values: dict[str, tuple[int, Any]] = field(default_factory=dict)  # by name, with its version
    path: list[str] | None = None
    cwd: str | None = None
    classes: "weakref.WeakKeyDictionary[type, int]" = field(
        default_factory=weakref.WeakKeyDictionary
    )


class SentClasses(dict[int, type]):
    """In the notebook: the classes that it has sent, so that instances come back as its own."""


def namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def is_own(name: str) -> bool:
    """Whether this worker has bound ``name`` itself."""
    known, received = namespace(), runtime.state(_FromNotebook).values
    return name in known and (name not in received or received[name][1] is not known[name])


def holdings() -> tuple[set[str], dict[str, int]]:
    """The names that this worker has bound, and the versions of those that it has received."""
    names = list(namespace())
    own = {name for name in names if is_own(name)}
    received = runtime.state(_FromNotebook).values.copy()
    return own, {name: received[name][0] for name in names if name in received and name not in own}


def install(shipment: Shipment) -> Any:
    """Bind a shipment's names. Returns its nameless value."""
    _follow_notebook(shipment)
    remember_sources(shipment.sources.items())
    known, received = namespace(), runtime.state(_FromNotebook).values
    for name in [name for name in received if name not in known or is_own(name)]:
        del received[name]
    for name in shipment.gaps.keys() & received.keys():  # never use an outdated value
        del known[name], received[name]
    for module in shipment.modules:
        with contextlib.suppress(ImportError):
            import_module(module)
    values = _load(shipment)
    for entry, value in values:
        if entry.name is not None and (entry.forced or not is_own(entry.name)):
            known[entry.name] = value
            received.pop(entry.name, None)
            if entry.version is not None:
                received[entry.name] = (entry.version, value)
    return next((value for entry, value in values if entry.name is None), None)


def _load(shipment: Shipment) -> list[tuple[ShippedValue, Any]]:
    if shipment.values is None:
        return []
    unpickler, values = shipment.values.unpickler("shipment"), []
    for entry in shipment.entries:
        try:
            value, classes = unpickler.load(), unpickler.load()
        except Exception as error:
            what = f"`{entry.name}`" if entry.name else "the function and its arguments"
            error.add_note(f"This happened while {what} from the notebook was being unpickled.")
            raise
        runtime.state(_FromNotebook).classes.update(classes)
        values.append((entry, value))
    return values


def _follow_notebook(shipment: Shipment) -> None:
    """Apply the notebook's changes to its import path and folder, and keep the worker's own."""
    last = runtime.state(_FromNotebook)
    if shipment.path is not None and shipment.path != last.path:
        sys.path[:0] = [entry for entry in shipment.path if entry not in sys.path]
        last.path = shipment.path
    if shipment.cwd is not None and shipment.cwd != last.cwd:
        last.cwd = shipment.cwd
        with contextlib.suppress(OSError):  # another host may not have it
            os.chdir(shipment.cwd)


@contextlib.contextmanager
def explaining_gaps(shipment: Shipment) -> Iterator[None]:
    """Around the code that a shipment is for: say why a name that it misses was not sent."""
    try:
        yield
    except NameError as error:
        if error.name in shipment.gaps:
            error.add_note(shipment.gaps[error.name])
        raise
    for name in shipment.binds:  # even if to the very object that the notebook sent
        runtime.state(_FromNotebook).values.pop(name, None)


def blank_function(code: types.CodeType) -> types.FunctionType:
    """A notebook function whose globals are the worker's, as if a distributed cell defined it."""
    closure = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, namespace(), closure=closure)


def fill_function(function: Any, state: tuple[dict[str, Any], dict[int, Any]]) -> None:
    attributes, cells = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for index, value in cells.items():
        function.__closure__[index].cell_contents = value


def part_of(name: str, parameter: str | None) -> Any:
    """A value that the notebook sent earlier, or one of its parameters."""
    value = namespace()[name]
    return value if parameter is None else value.get_parameter(parameter)


def home_number(cls: type) -> int | None:
    """The number under which the notebook knows ``cls``, if it came from there."""
    return runtime.state(_FromNotebook).classes.get(cls)


def home_class(number: int) -> type:
    return runtime.state(SentClasses)[number]
