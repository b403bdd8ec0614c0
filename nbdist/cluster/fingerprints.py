"""Noticing that a notebook's value has been edited since it was sent, without pickling it."""

import argparse
import functools
import sys
import types
import weakref
from collections import deque
from typing import Any

Fingerprint = list[Any]

_MOST_PARTS = 2000
_PLAIN = (type(None), bool, int, float, str, bytes)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)


class _Identity:
    """Equal for one object only. Its ``id`` would not do, since a later object may get that."""

    def __init__(self, item: Any) -> None:
        try:
            self._get: Any = weakref.ref(item)
        except TypeError:
            self._get = lambda: item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._get() is other._get()


def fingerprint(value: Any) -> Fingerprint:
    """The contents of small plain data, and which objects the value's attributes are bound to.

    Of a model, only its modules and parameters count: using it changes its other attributes, and
    sending it again would replace what the workers have trained.
    """
    parts: Fingerprint = []
    todo, seen = deque([value]), set()
    while todo:
        item = todo.popleft()
        room = _MOST_PARTS - len(parts) - len(todo)
        if type(item) in _PLAIN:
            parts.append(_plain(item))
        elif id(item) in seen:
            parts.append("again")
        elif type(item) in (list, tuple, set, dict):
            seen.add(id(item))
            parts += [type(item), len(item)]
            if len(item) < room:
                todo += [*item, *item.values()] if type(item) is dict else item
            else:
                parts.append(_Identity(item))
        elif _is_torch(item, "torch.nn", "Module"):
            parts += map(_Identity, [*item.modules(), *item.parameters()])
        else:
            seen.add(id(item))
            parts.append(_Identity(item))
            if room > 0:
                todo += [part for pair in _attributes(item, item is value).items() for part in pair]
    return parts


def settings(value: Any) -> dict[str, Any]:
    """The plain attributes of a model's modules, such as a dropout's ``p``, by their paths."""
    if not _is_torch(value, "torch.nn", "Module"):
        return {}
    return {
        f"{path}.{name}".lstrip("."): _plain(item)
        for path, module in value.named_modules()
        for name, item in vars(module).items()
        if type(item) in _PLAIN and name[0] != "_" and name != "training"
    }


def holds_trainer_state(value: Any) -> bool:
    """Whether it is an optimizer or a scheduler, or a list, tuple or dict of them."""
    if type(value) in (list, tuple, dict):
        value = next(iter(value.values() if type(value) is dict else value), None)
    return is_trainer_state(value)


def is_trainer_state(value: Any) -> bool:
    return _is_torch(value, "torch.optim", "Optimizer") or _is_torch(
        value, "torch.optim.lr_scheduler", "LRScheduler"
    )


def _is_torch(item: Any, module: str, name: str) -> bool:
    return issubclass(type(item), getattr(sys.modules.get(module), name, ()))


def _plain(item: Any) -> str:
    long = type(item) in (str, bytes) or (type(item) is int and item.bit_length() > 64)
    return f"#{hash(item)}" if long else repr(item)


def _attributes(item: Any, outermost: bool) -> dict[str, Any]:
    """Those that a user may set. Caches and other private ones change as an object is used."""
    kind = type(item)
    if issubclass(kind, type):
        own = outermost and item.__module__ == "__main__"
        return {k: v for k, v in vars(item).items() if not k.startswith("__")} if own else {}
    standard = str(kind.__module__).partition(".")[0] in sys.stdlib_module_names
    if (standard and kind not in _NAMESPACES) or is_trainer_state(item):
        return {}
    if issubclass(kind, types.ModuleType):
        return {}
    state: Any = object.__getstate__(item)  # its __dict__; beside that, any slots
    found = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}
    return {name: value for name, value in found.items() if _is_settable(kind, str(name))}


def _is_settable(kind: type, name: str) -> bool:
    descriptor = getattr(kind, name.lstrip("_"), None)
    if name.startswith("_"):
        return isinstance(descriptor, property) and descriptor.fset is not None
    return not isinstance(descriptor, functools.cached_property)
