"""Which stored tensors make each of a model's tensors.

A plain module's keys are those of its ``state_dict``. For a transformers model, wrapped or not,
transformers' own renamings and converters decide, as they do in ``from_pretrained``.
"""

import copy
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nbdist.checkpoint.pretrained.files import StoredTensor
from nbdist.sharding.reshard import cut
from nbdist.sharding.tiles import Tile, shape_of

_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


@dataclass(frozen=True)
class Conversion:
    """One of transformers' converters with its inputs, such as all experts of a layer."""

    model: Any
    converter: Any
    first_target: str
    inputs: list[tuple[str, StoredTensor]]

    def run(self, read: Callable[[StoredTensor], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, stored in self.inputs:
            converter.add_tensor(self.first_target, stored.key, pattern, read(stored))
        made = converter.convert(self.first_target, model=self.model, config=self.model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}


@dataclass(frozen=True)
class ConvertedTensor:
    """Reads as a `StoredTensor` does, but is made whole first."""

    conversion: Conversion
    key: str
    shape: tuple[int, ...]
    dtype: str

    def whole(self) -> Tensor:
        return self.conversion.run(StoredTensor.whole)[self.key]

    def read(self, tile: Tile, dtype: torch.dtype, device: torch.device | str) -> Tensor:
        if not all(tile):
            return torch.empty(shape_of(tile), dtype=dtype, device=device)
        part = cut(self.whole(), tile)
        return part.to(device, dtype, copy=True, memory_format=torch.contiguous_format)


Weight = StoredTensor | ConvertedTensor


def is_pretrained_model(module: nn.Module) -> bool:
    loaded = sys.modules.get("transformers.modeling_utils")
    return loaded is not None and isinstance(module, loaded.PreTrainedModel)


def match(
    model: nn.Module, tensors: Mapping[str, Tensor], stored: Mapping[str, StoredTensor]
) -> tuple[dict[str, Weight], list[str]]:
    """The weight for each key of ``tensors`` that has one, and the stored keys that are unused.

    The files may be of the whole model, or of a transformers model inside it. The best fit counts.
    """
    fits = [_match_module(prefix, module, tensors, stored) for prefix, module in _roots(model)]
    best = max(len(weights) for weights, _ in fits)
    fits = [fit for fit in fits if len(fit[0]) == best]
    return {key: one for weights, _ in fits for key, one in weights.items()}, fits[-1][1]


def _roots(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    yield "", model
    outer: tuple[str, ...] = ("",) if is_pretrained_model(model) else ()
    for name, module in model.named_modules():
        if is_pretrained_model(module) and not name.startswith(outer):
            outer += (f"{name}.",)
            yield f"{name}.", module


def _match_module(
    prefix: str, module: Any, tensors: Mapping[str, Tensor], stored: Mapping[str, StoredTensor]
) -> tuple[dict[str, Weight], list[str]]:
    own = {key: key.removeprefix(prefix) for key in tensors if key.startswith(prefix)}
    unwrapped = {key: _PEFT_WRAPPERS.sub("", name) for key, name in own.items()}
    offered: Mapping[str, Weight] = stored
    ignored: Collection[str] = ()
    if is_pretrained_model(module):
        offered = _renamed(module, {unwrapped[key]: tensors[key] for key in own}, stored)
        ignored = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    names = {key: own[key] if own[key] in offered else unwrapped[key] for key in own}
    weights = {key: offered[name] for key, name in names.items() if name in offered}
    unused = sorted(offered.keys() - names.values())
    return weights, [key for key in unused if not any(re.search(p, key) for p in ignored)]


def _renamed(
    model: Any, expected: dict[str, Tensor], stored: Mapping[str, StoredTensor]
) -> dict[str, Weight]:
    """The stored tensors under the keys that ``model`` would have for them."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [one for one in transforms if isinstance(one, loading.WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, loading.WeightConverter)]
    by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
    offered: dict[str, Weight] = {}
    conversions: dict[str, Conversion] = {}
    for key in sorted(stored, key=loading.dot_natural_key):
        for rules in (renamings, converters), ([], []):  # the files may have today's keys already
            name, pattern = loading.rename_source_key(
                key, *rules, model.base_model_prefix, expected
            )
            if name in expected:
                break
        if pattern is None:
            offered[name] = stored[key]
        else:
            conversion = Conversion(model, by_pattern[pattern], name, [])
            conversions.setdefault(name, conversion).inputs.append((pattern, stored[key]))
    for conversion in conversions.values():
        dtype = conversion.inputs[0][1].dtype
        for name, made in conversion.run(lambda one: torch.empty(one.shape, device="meta")).items():
            offered[name] = ConvertedTensor(conversion, name, tuple(made.shape), dtype)
    return offered
