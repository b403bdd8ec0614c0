"""Notes how parameters on ``meta`` are built and written to, of which they keep no trace.

`nbdist.distribute` runs a model's initialisers again, and asks here whether that is all there was.
``.data`` is watched only while such a parameter exists.
"""

import itertools
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from nbdist._torch import autograd, meta
from nbdist._torch.comm import Undo, patch
from nbdist.runtime import state

_LIBRARIES = "transformers.", "peft."


class MetaWrite(NamedTuple):
    how: str
    callers: frozenset[CodeType]
    by_library: bool
    """Whether Hugging Face's own code made it."""
    witness: Tensor | None = None
    """If there is one, the write has happened only if this has a new version."""


@dataclass
class MetaHistory:
    """Of one parameter."""

    accesses: list[MetaWrite] = field(default_factory=list)
    built_at: int | None = None
    """Its version when a library had initialised it, or had skipped that since it is on meta."""

    def writes(self) -> list[MetaWrite]:
        return [w for w in self.accesses if w.witness is None or autograd.version(w.witness)]


class _Histories:
    def __init__(self) -> None:
        # Not by parameter: `torch.utils.swap_tensors` refuses one with weak references.
        self.by_storage: WeakKeyDictionary[Any, MetaHistory] = WeakKeyDictionary()
        self.serials: WeakKeyDictionary[nn.Module, dict[str, int]] = WeakKeyDictionary()
        self.count = itertools.count()


def install() -> list[Undo]:
    hook = register_module_parameter_registration_hook(_registered)
    return [hook.remove, meta.unwatch_data, *meta.patch_skipping_initialisers(_skipped)]


def patch_transformers(module: ModuleType) -> list[Undo]:
    def post_init(original: Any, model: nn.Module) -> None:
        original(model)
        _built(model.parameters())

    return [patch(module.PreTrainedModel, "post_init", post_init)]


def patch_lora(module: ModuleType) -> list[Undo]:
    def reset(original: Any, layer: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        _built(param for name, param in layer.named_parameters() if name.startswith("lora_"))

    return [patch(module.LoraLayer, "reset_lora_parameters", reset)]


def of(tensor: Tensor) -> MetaHistory | None:
    """None unless this is a meta parameter that was made in this process, or a view of one."""
    storage = _storage(tensor)
    return None if storage is None else state(_Histories).by_storage.get(storage)


def serial(module: nn.Module, name: str) -> int | None:
    """Of two places that hold one parameter, that which made it has the lower."""
    return state(_Histories).serials.get(module, {}).get(name)


def _storage(tensor: Tensor) -> Any:
    with meta.unobserved():
        plain = type(tensor) is Tensor or issubclass(type(tensor), nn.Parameter)
        if not (plain and tensor.is_meta) or nn.parameter.is_lazy(tensor):
            return None
        usual = tensor.layout is torch.strided and not tensor.is_inference()
        return tensor.untyped_storage() if usual else None


def _registered(module: nn.Module, name: str, param: Tensor) -> None:
    if (storage := _storage(param)) is not None:
        own = state(_Histories)
        own.by_storage.setdefault(storage, MetaHistory())
        own.serials.setdefault(module, {})[name] = next(own.count)
        meta.watch_data(_got_data, _setting_data)


def _built(params: Iterable[Tensor]) -> None:
    for param in params:
        if (history := of(param)) is not None and history.built_at is None:
            history.built_at, history.accesses = autograd.version(param), []


def _skipped(tensor: Tensor) -> None:
    if (history := of(tensor)) is not None:
        history.accesses.append(_write("by a function of nn.init"))


def _got_data(param: Tensor, data: Tensor) -> None:
    if not state(_Histories).by_storage:
        meta.unwatch_data()
    elif (history := of(param)) is not None:
        with meta.unobserved():
            history.accesses.append(_write("through .data", meta.version_of(data)))


def _setting_data(param: Tensor, data: Tensor) -> None:
    if (history := of(param)) is not None and (storage := _storage(data)) is not None:
        converts = storage is _storage(param) or meta.CONVERSION in _write("").callers
        if not converts:
            history.accesses.append(_write("through .data"))
        state(_Histories).by_storage[storage] = history


def _write(how: str, witness: Tensor | None = None) -> MetaWrite:
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    homes = (str(frame.f_globals.get("__name__")) for frame in frames)
    writer = next((home for home in homes if not home.startswith(("nbdist.", "torch."))), "")
    callers = frozenset(frame.f_code for frame in frames)
    return MetaWrite(how, callers, writer.startswith(_LIBRARIES), witness)
