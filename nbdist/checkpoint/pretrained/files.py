"""Find the safetensors files of a hub name, a folder or a file, and read parts of their tensors."""

import json
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nbdist.checkpoint import contents
from nbdist.checkpoint.folder import CheckpointError
from nbdist.sharding.tiles import Tile, shape_of

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER = "adapter_model.safetensors"


@dataclass(frozen=True)
class WeightsFile:
    """Names one file for every host. With a ``revision``, ``where`` is a hub name."""

    where: str
    name: str
    revision: str | None = None

    @property
    def path(self) -> Path:
        if self.revision is None:
            return Path(self.where, self.name)
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.where, self.name, revision=self.revision))

    def open(self) -> Any:
        try:
            return safe_open(self.path, "pt")
        except (OSError, SafetensorError) as error:
            raise CheckpointError(
                f"{self.name} of {self.where} can't be read as safetensors: {error}. Copy or "
                "download it again, to a place that all hosts can read."
            ) from error


@dataclass(frozen=True)
class StoredTensor:
    file: WeightsFile
    key: str
    shape: tuple[int, ...]
    dtype: str
    """In safetensors' words, such as ``"BF16"``."""

    def whole(self) -> Tensor:
        """Mapped from the file, so that only the pages that are used are read."""
        with self.file.open() as file:
            return file.get_tensor(self.key)

    def read(self, tile: Tile, dtype: torch.dtype, device: torch.device | str) -> Tensor:
        local = torch.empty(shape_of(tile), dtype=dtype, device=device)
        if not self.shape:
            return local.copy_(self.whole())
        with self.file.open() as file:
            stored = file.get_slice(self.key)
            for starts, box in contents.boxes(tile, local) if local.numel() else ():
                spans = zip(starts, box.shape, strict=True)
                box.copy_(stored[tuple(slice(start, start + size) for start, size in spans)])
        return local


def stored_tensors(weights: str | PathLike[str]) -> dict[str, StoredTensor]:
    """Every tensor of ``weights``, by its key. Only the files' headers are read."""
    tensors = {}
    for file in _files(weights):
        with file.open() as opened:
            for key in opened.keys():  # noqa: SIM118
                part = opened.get_slice(key)
                tensors[key] = StoredTensor(file, key, tuple(part.get_shape()), part.get_dtype())
    return tensors


def shards_in(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{index} is not an index of safetensors files ({error!r}). Copy it again."
        ) from error


def _files(weights: str | PathLike[str]) -> list[WeightsFile]:
    path = Path(weights).expanduser().absolute()
    if path.is_file():
        return [WeightsFile(str(path.parent), path.name)]
    if (path / WEIGHTS).is_file():
        return [WeightsFile(str(path), WEIGHTS)]
    if (path / INDEX).is_file():
        return [WeightsFile(str(path), name) for name in shards_in(path / INDEX)]
    if (path / ADAPTER).is_file():
        raise CheckpointError(
            f"{path} holds only an adapter. Give the base model as weights=, and then call "
            'model.load_adapter(folder, "default").'
        )
    if path.is_dir():
        raise CheckpointError(
            f"{path} has neither {WEIGHTS} nor {INDEX}. Give the safetensors file itself, or "
            "convert other formats with from_pretrained() and save_pretrained(). job.load() opens "
            "what job.save() wrote."
        )
    if not isinstance(weights, str) or weights.endswith(".safetensors") or weights[:1] in "./~":
        raise CheckpointError(f"{path} does not exist. Give a hub name, a folder or a file.")
    return _hub_files(weights)


def _hub_files(name: str) -> list[WeightsFile]:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        try:
            path, names = Path(hf_hub_download(name, WEIGHTS)), [WEIGHTS]
        except EntryNotFoundError:
            path = Path(hf_hub_download(name, INDEX))
            names = shards_in(path)
    except (OSError, ValueError, EntryNotFoundError) as error:
        raise CheckpointError(
            f"{name!r} is no folder or file here, and the hub gave no safetensors weights for it. "
            f"Check the name, and your login if the model is gated. The hub's client said: {error}"
        ) from error
    return [WeightsFile(name, file, revision=path.parent.name) for file in names]
