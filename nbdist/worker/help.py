"""What Shift-Tab shows for a worker's name.

IPython's inspector evaluates properties and prints the object. Here, on a side thread, either could
read a tensor that is being trained, or gather one alone.
"""

import contextlib
import inspect
import reprlib
import types
from typing import Any

from nbdist.runtime import snapshots
from nbdist.worker import names

_METHODS = (types.FunctionType, types.MethodDescriptorType, staticmethod, classmethod)
_PROPERTIES = (property, types.GetSetDescriptorType, types.MemberDescriptorType)


def describe(name: str, with_source: bool) -> str | None:
    """Help for a dotted name. None unless this worker has bound its first part itself."""
    import torch

    first, *rest = name.split(".")
    if not names.is_own(first):
        return None
    value = names.namespace()[first]
    try:
        for part in rest:
            value = _attribute(value, part)
    except AttributeError:
        return None
    kind, fields = type(value), {}
    called = value.forward if isinstance(value, torch.nn.Module) else value
    if callable(called):  # the error for anything else would print it
        with contextlib.suppress(TypeError, ValueError):
            fields["Signature"] = f"{name}{inspect.signature(called)}"
    fields["Type"] = kind.__name__
    if kind in (bool, int, float, str, type(None), torch.device, torch.dtype):
        fields["Value"] = reprlib.repr(value)
    elif isinstance(value, torch.Tensor):
        with snapshots.borrow_tensors() as borrowed:
            if borrowed:
                fields["Shape"] = f"{list(value.shape)}, {value.dtype}, on {value.device}"
    defined = inspect.isroutine(value) or isinstance(value, (type, types.ModuleType, *_PROPERTIES))
    if text := inspect.getdoc(value if defined else kind):
        fields["Docstring"] = f"\n{text}"
    if with_source:
        with contextlib.suppress(OSError, TypeError):
            fields["Source"] = f"\n{inspect.getsource(value if defined else kind)}"
    return "\n".join(f"{label + ':':<11}{text}" for label, text in fields.items())


def _attribute(owner: Any, name: str) -> Any:
    """A property is given as it is, and not evaluated."""
    import torch

    if isinstance(owner, types.ModuleType | type):
        return getattr(owner, name)
    try:
        found = inspect.getattr_static(owner, name)
    except AttributeError:
        if isinstance(owner, torch.nn.Module):  # a parameter, a buffer or a module
            return getattr(owner, name)
        raise
    of_class = found is inspect.getattr_static(type(owner), name, None)
    return found.__get__(owner, type(owner)) if of_class and isinstance(found, _METHODS) else found
