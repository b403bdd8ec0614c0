"""Follow changes to objects that pickle themselves in a way of their own, such as generators.

Their ``__reduce_ex__`` gives what makes such an object, and its state. A twin can take a new state
in place, but can't be made again.
"""

import types
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from nbdist.rpc.serializer import Packer


class ReducedParts(NamedTuple):
    recipe: Any
    state: Any


class _Fingerprinter(Packer):
    """What the mirror follows by itself stands as its identity, and code as its name."""

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType):
            return obj.__qualname__
        return id(obj) if isinstance(obj, nn.Module | nn.Parameter) else None


def can_change(obj: Any) -> bool:
    """One that is hashed by its value, such as a path, is taken as immutable."""
    if type(obj).__hash__ not in (None, object.__hash__):
        return False
    try:
        return not isinstance(obj.__reduce_ex__(4), str) and bool(fingerprints(obj))
    except Exception:  # only cloudpickle knows how to send it
        return False


def fingerprints(obj: Any) -> list[Any]:
    """Of its recipe and of its state."""
    return [_Fingerprinter(in_band=True).dumps(part) for part in parts(obj)]


def parts(obj: Any) -> ReducedParts:
    if isinstance(obj, np.random.Generator):
        return ReducedParts(None, obj.bit_generator.state)
    if isinstance(obj, np.random.RandomState):
        return ReducedParts(None, obj.get_state(legacy=False))
    make, args, *rest = obj.__reduce_ex__(4)
    items = [list(one or ()) for one in rest[1:3]]
    return ReducedParts((make, args, items), rest[0] if rest else None)


def set_state(obj: Any, state: Any) -> None:
    """As unpickling does."""
    if isinstance(obj, np.random.Generator):
        obj.bit_generator.state = state
    elif hasattr(obj, "__setstate__"):
        obj.__setstate__(state)
    else:
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        if attributes:
            vars(obj).update(attributes)
        for name, value in (slots or {}).items():
            setattr(obj, name, value)


def unsendable(obj: Any) -> TypeError:
    return TypeError(
        f"A remote module uses a {type(obj).__qualname__} that has changed in place, and that "
        "pickles itself in a way that can't update its twin. Assign a new one instead of "
        "changing it, or run the module on the trainer."
    )
