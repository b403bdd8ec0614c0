"""Reads `Plan`'s arguments into their one form, refusing what is wrong for any model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from nbdist.plan.devices import Device, tidy
from nbdist.plan.errors import PlanError, brief, literal, suggest

Spec = tuple[str | tuple[str, ...] | None, ...]
"""One entry per dim: an axis, a tuple of axes, or None."""

Pin = str | Spec
"""A spec, ``"replicate"``, ``"ps"``, a device, or (for a dynamic table) a tuple of devices."""

KEYWORDS = ("replicate", "ps")
EDGES = ("input", "output")
DTYPES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}
"""What parameters and gradients may be cast to, with the bytes in an element."""

_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_DTYPE_ALIASES |= {"half": "float16", "float": "float32", "double": "float64"}


@contextmanager
def blame(field: str, key: str | None = None) -> Iterator[None]:
    """Say which entry of the plan a `PlanError` raised inside is about."""
    try:
        yield
    except PlanError as error:
        if error.field is not None:
            raise
        where = field if key is None else f"{field}[{brief(key)}]"
        raise PlanError(f"{where}: {error}", field, key) from None


def pairs(value: Any, field: str) -> list[tuple[str, Any]]:
    """The entries of a mapping or of a list of pairs, with their names stripped."""
    items = list(value.items()) if isinstance(value, Mapping) else value
    if not isinstance(items, list | tuple):
        raise PlanError(f"{field} must be a dict or a list of pairs, not {brief(value)}.", field)
    for item in items:
        if not (isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str)):
            raise PlanError(
                f"Each entry of {field} is a name and its value, but one is {brief(item)}.", field
            )
    return [(name.strip(), entry) for name, entry in items]


def whole_number(value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise PlanError(f"{brief(value)} must be a whole number, {least} or more.")
    return int(value)


def choice(value: Any, choices: Sequence[str]) -> str:
    word = "_".join(value.lower().replace("-", " ").split()) if isinstance(value, str) else None
    if word is None or word not in choices:
        raise PlanError(f"{brief(value)} must be one of {', '.join(map(literal, choices))}.")
    return word


def read_dtype(value: Any) -> str | None:
    """A dtype's name, from a name or a ``torch.dtype``."""
    if _is_none(value):
        return None
    name = str(value).strip().lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in DTYPES:
        raise PlanError(f"{brief(value)} must be one of {', '.join(map(literal, DTYPES))}.")
    return name


def read_names(value: Any) -> tuple[str, ...]:
    """One name or glob, or several."""
    names = () if value is None else [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise PlanError(f'{brief(value)} must be a list of module names, such as ["layers.*"].')
    if not all(name.strip() for name in names):
        raise PlanError('A name is empty. Name the model\'s blocks, such as "layers.*".')
    return tuple(dict.fromkeys(name.strip() for name in names))


def read_cuts(value: Any) -> tuple[str, ...]:
    """The modules at which stages begin."""
    names = () if value is None else [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise PlanError(
            f"{brief(value)} must be a list of the modules at which stages 1, 2, … begin, such as "
            '["layers.6"].'
        )
    names = [name.strip() for name in names]
    for name in names:
        if not name:
            raise PlanError("A name is empty. Stage 0 begins with the model, and needs no entry.")
        if names.count(name) > 1:
            raise PlanError(f"{brief(name)} begins two stages. Give each stage its own module.")
    return tuple(names)


def read_mesh(value: Any) -> dict[str, int]:
    mesh: dict[str, int] = {}
    for axis, size in pairs(value, "mesh"):
        with blame("mesh", axis):
            if not axis.isidentifier() or axis.lower() == "none" or Device.matches(axis):
                raise PlanError('Name an axis with a plain word, such as "dp" or "tp".')
            if axis in mesh:
                raise PlanError("This axis is named twice. Give each axis its own name.")
            mesh[axis] = whole_number(size, 1)
    if not mesh:
        raise PlanError("mesh has no axes. Leave it out to put every trainer on one.", "mesh")
    return mesh


def read_axes(value: Any, axes: Sequence[str]) -> tuple[str, ...]:
    """One axis or several, each on the mesh, and none twice."""
    names = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(name, str) for name in names):
        raise PlanError(f"{brief(value)} must be an axis or a tuple of axes.")
    names = [name.strip() for name in names]
    for name in names:
        if name not in axes:
            raise PlanError(f"The mesh has no axis {brief(name)}. {suggest(name, axes, 'axes')}")
        if names.count(name) > 1:
            raise PlanError(f"Axis {literal(name)} is used twice. Use each axis once.")
    return tuple(names)


def dim_axes(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """The axes in one entry of a spec."""
    return (entry,) if isinstance(entry, str) else entry or ()


def names_devices(pin: Any) -> bool:
    """Whether ``pin`` is a list of devices, and not a spec."""
    return isinstance(pin, list | tuple) and bool(pin) and all(map(Device.matches, pin))


def split_edge(key: str) -> tuple[str, str | None]:
    """``"blocks.0:output"`` as its module and its edge. A parameter's name has no edge."""
    module, colon, edge = key.rpartition(":")
    edge = edge.strip().lower()
    return (module.strip(), edge) if colon and edge in EDGES else (key, None)


def read_place(value: Any, axes: Sequence[str]) -> dict[str, Pin]:
    place: dict[str, Pin] = {}
    for key, entry in pairs(value, "place"):
        module, edge = split_edge(key)
        key = f"{module}:{edge}" if edge else key
        with blame("place", key):
            pin = _read_pin(entry, axes)
            if edge and (isinstance(pin, str) or names_devices(pin)):
                raise PlanError(
                    'An activation takes one entry per dim, such as ("dp", None). '
                    "To compute a module on another worker, name it in run=."
                )
        place.pop(key, None)  # The last match wins, so a repeated key takes the later position.
        place[key] = pin
    return place


def read_run(value: Any) -> dict[str, str]:
    run: dict[str, str] = {}
    for key, device in pairs(value, "run"):
        with blame("run", key):
            Device.parse(device)
        run.pop(key, None)
        run[key] = tidy(str(device))
    return run


def _read_pin(value: Any, axes: Sequence[str]) -> Pin:
    if isinstance(value, str | Device):
        return _read_word(str(value), axes)
    if not isinstance(value, list | tuple):
        raise PlanError(
            f'{brief(value)} is not a placement. Write "replicate", "ps", a device such as '
            '"ps0/cpu", or one entry per dim such as ("dp", None).'
        )
    if names_devices(value):
        if len({Device.parse(text).worker for text in value}) < len(value):
            raise PlanError("A worker is listed twice. List each once.")
        return tuple(map(tidy, value))
    dims = [() if _is_none(entry) else read_axes(entry, axes) for entry in value]
    read_axes([axis for dim in dims for axis in dim], axes)
    return tuple(dim[0] if len(dim) == 1 else dim or None for dim in dims)


def _read_word(text: str, axes: Sequence[str]) -> str:
    word = tidy(text)
    if word in KEYWORDS or Device.matches(word):
        return word
    if text.strip() in axes:
        axis = text.strip()
        raise PlanError(
            f"{literal(axis)} is an axis. Write one entry per dim: {literal((axis,))} for a "
            f"vector, {literal((axis, None))} for a matrix."
        )
    if "/" in word:
        Device.parse(text)
    forms = [*KEYWORDS, "ps0/cpu", "trainer0/cpu"]
    raise PlanError(f"{brief(text)} is not a placement. {suggest(word, forms, 'forms')}")


def _is_none(entry: Any) -> bool:
    return entry is None or (isinstance(entry, str) and tidy(entry) == "none")
