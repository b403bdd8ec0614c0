"""``distribute(weights=)``: compare files and model, then let each process read its part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nbdist import comm
from nbdist._torch import dynamo
from nbdist.checkpoint import contents
from nbdist.checkpoint.folder import CheckpointError
from nbdist.checkpoint.pretrained import files, keys
from nbdist.checkpoint.pretrained.files import StoredTensor
from nbdist.checkpoint.pretrained.keys import Weight
from nbdist.ps.optimizers import fresh_state
from nbdist.sharding.agreement import attempt
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Content, ContentSpec, Slot, Source
from nbdist.sharding.tiles import Tile, whole_tile

_FLOATS = ("F64", "F32", "F16", "BF16")


class LoadingInfo(NamedTuple):
    """As `torch.nn.Module.load_state_dict` returns it."""

    missing_keys: list[str]
    """The model's tensors that the files lack. They are initialised as usual."""
    unexpected_keys: list[str]

    def __str__(self) -> str:
        parts = zip(("Newly initialised", "Not used"), self, strict=True)
        return "\n".join(f"{title}: {_some(names, ', ')}." for title, names in parts if names)


@dataclass(frozen=True)
class PretrainedWeights:
    """Files that fit a model."""

    weights: dict[str, Weight]
    """By the name of a parameter or buffer. A tied tensor is under all of its names."""
    info: LoadingInfo

    @classmethod
    def find(cls, model: nn.Module, where: str | PathLike[str]) -> "PretrainedWeights":
        """*Together.* Nothing is changed, so a refusal loses nothing."""
        found = []

        def examine() -> list[tuple[str, str]]:
            found.append(cls(*_examine(model, where)))
            return [(name, weight.key) for name, weight in found[0].weights.items()]

        first, *others = attempt(f"reading the weights {where}", examine, CheckpointError)
        if any(other != first for other in others):
            raise CheckpointError("The trainers see different weights. Give all the same ones.")
        return found[0]

    @torch.no_grad()
    def load(self, job: JobState, on_meta: Sequence[Slot], move: Callable[..., None]) -> None:
        """*Together.* The slots that were ``on_meta`` move from the files to their placements.

        Other tensors are whole on every trainer, and only trainer0's values count.
        """
        moving = [slot for slot in on_meta if slot.name in self.weights]
        skipped, model = {slot.name for slot in moving}, job.model
        if comm.world().rank == 0:
            with dynamo.originals(model):
                tensors = [*model.named_parameters(), *model.named_buffers()]
            for name, tensor in tensors:
                if name in self.weights and name not in skipped:
                    tensor.copy_(self.weights[name].whole())
            if report := str(self.info):
                print(report)
        if moving:
            move(moving, source=_FileSource(job, self.weights))


@dataclass(frozen=True, eq=False)
class _FileSource(Source):
    job: JobState
    weights: dict[str, Weight]

    def specs(self, slots: Sequence[Slot]) -> list[ContentSpec]:
        return [ContentSpec() for _ in slots]

    def export(self, slot: Slot, spec: ContentSpec) -> Content | None:
        if comm.world().rank != 0:
            return None
        everything = whole_tile(slot.info.shape)
        return Content(self.weights[slot.name].read(everything, slot.dtype, "cpu"))

    def read_shard(self, slot: Slot, tile: Tile) -> Content:
        value = self.weights[slot.name].read(tile, slot.dtype, slot.param.device)
        optimizer = self.job.optimizer_of(slot)
        if optimizer is None or not optimizer.state.get(slot.param):
            return Content(value)
        return Content(value, None, fresh_state(optimizer, slot.param, value))

    def block_reader(self, slot: Slot, tile: Tile) -> Callable[[torch.device], Tensor] | None:
        weight = self.weights[slot.name]
        if not isinstance(weight, StoredTensor):
            return None  # a converter needs the model, which servers don't have
        return partial(weight.read, tile, slot.dtype)


def _examine(model: nn.Module, where: str | PathLike[str]) -> tuple[dict[str, Weight], LoadingInfo]:
    tensors = _loadable(model)
    stored = files.stored_tensors(where)
    weights, unused = keys.match(model, tensors, stored)
    if not weights:
        raise CheckpointError(
            f"No tensor of {where} is in this model. It has {_some(list(stored), ', ')}; the model "
            f"has {_some(list(tensors), ', ')}. Build the model from the same config."
        )
    problems = [_mismatch(name, weight, tensors[name]) for name, weight in weights.items()]
    if problems := [problem for problem in problems if problem]:
        raise CheckpointError(
            f"{where} does not fit this model: {_some(problems, '; ')}. Build the model from the "
            "same config. To change a layer's shape, give the new layer another name."
        )
    tied: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        tied.setdefault(id(tensor), []).append(name)
    missing = []
    for names in tied.values():
        if given := [name for name in names if name in weights]:
            _check_tie(where, given, weights)
            weights |= dict.fromkeys(names, weights[given[0]])
        else:
            missing.append(names[0])
    if missing:
        _check_adapters(model)
    return weights, LoadingInfo(missing, unused)


def _loadable(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers. Only `Job.load` fills a dynamic table."""
    persistent = contents.state_without_tables(model)
    tensors: dict[str, Tensor] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        if not getattr(module, "_nbdist_table", False):
            tensors.update(module.named_parameters(prefix, False, remove_duplicate=False))
            buffers = module.named_buffers(prefix, False, remove_duplicate=False)
            tensors.update((name, buffer) for name, buffer in buffers if name in persistent)
    return tensors


def _mismatch(name: str, weight: Weight, tensor: Tensor) -> str | None:
    if weight.shape != tuple(tensor.shape):
        return f"its {weight.key} has shape {weight.shape}, but {name} has {tuple(tensor.shape)}"
    quantised = tensor.is_floating_point() and tensor.itemsize > 1 and weight.dtype not in _FLOATS
    if quantised and isinstance(tensor, nn.Parameter):
        return f"its {weight.key} is quantised to {weight.dtype}, but {name} is not"
    return None


def _check_tie(where: Any, names: Sequence[str], weights: dict[str, Weight]) -> None:
    first, *others = names
    for other in others if comm.world().rank == 0 else ():
        one, two = weights[first], weights[other]
        if one is not two and not torch.equal(one.whole(), two.whole()):
            raise CheckpointError(
                f"{first} and {other} are tied in this model, but differ in {where}. Build the "
                "model without the tie, as with tie_word_embeddings=False."
            )


def _check_adapters(model: nn.Module) -> None:
    """Some adapters are computed from the base's weights, which were not there yet."""
    for module in model.modules():
        for name, config in vars(module).get("peft_config", {}).items():
            method = getattr(config, "init_lora_weights", True)
            derived = isinstance(method, str) and method not in ("gaussian", "orthogonal")
            if derived or getattr(config, "use_dora", False):
                raise CheckpointError(
                    f"The adapter {name!r} starts from the base's weights "
                    f"({method if derived else 'DoRA'}), so they must be loaded before it is "
                    "added. Use from_pretrained() for the base, and leave weights= out."
                )


def _some(items: Sequence[str], separator: str) -> str:
    more = f"{separator}and {len(items) - 4:,} more" if len(items) > 4 else ""
    return separator.join(items[:4]) + more or "nothing"
