"""`Job.save_pretrained`: trainer0 collects and writes one file's tensors at a time.

All is written to a draft folder first. A new folder appears by one rename. In a folder that exists,
other files stay, and one rename or unlink switches from the old weights to the new.
"""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from nbdist import comm
from nbdist._torch import dynamo
from nbdist.checkpoint import contents
from nbdist.checkpoint.folder import CheckpointError
from nbdist.checkpoint.pretrained.files import ADAPTER, INDEX, WEIGHTS, shards_in
from nbdist.checkpoint.pretrained.keys import is_pretrained_model
from nbdist.sharding import coordinator
from nbdist.sharding.agreement import attempt
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Slot

_SMALLEST_FILE, _LARGEST_FILE = 16 << 20, 2 << 30


def save(job: JobState, folder: str | PathLike[str]) -> None:
    """*Together.* The other trainers serve trainer0's reads while they wait for it."""
    path = Path(folder).expanduser().absolute()
    if table := next((slot for slot in job.slots if slot.info.kind == "table"), None):
        raise CheckpointError(
            f"{table.name} is a dynamic table, which safetensors files can't hold. Use job.save()."
        )
    what, failure = f"job.save_pretrained() of job {job.name!r}", None
    coordinator.together(what)
    try:
        if comm.world().rank == 0:
            with dynamo.originals(job.model):
                _write(job, path)
    except comm.Aborted:
        raise
    except Exception as error:
        failure = error
    coordinator.together(f"the end of {what}")

    def report() -> None:
        if failure is not None:
            raise CheckpointError(f"Saving to {path} failed: {failure}") from failure

    attempt(what, report, CheckpointError)


def _write(job: JobState, path: Path) -> None:
    model: Any = job.model
    if path.is_file():
        raise NotADirectoryError("it is a file. Give a folder.")
    home, stem = (
        (path, ".nbdist-draft-") if path.is_dir() else (path.parent, f".{path.name}-draft-")
    )
    home.mkdir(parents=True, exist_ok=True)
    for left in home.iterdir():
        if left.name.startswith(stem):
            shutil.rmtree(left)  # of a save that was killed
    token = uuid.uuid4().hex[:8]
    draft = home / f"{stem}{token}"
    draft.mkdir()
    try:
        if getattr(model, "peft_config", None):
            model.save_pretrained(draft)
        else:
            _write_model(job, draft, lambda name: f"-{token}" if (path / name).exists() else "")
        with comm.shield():
            _commit(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_model(job: JobState, draft: Path, suffix: Callable[[str], str]) -> None:
    """``suffix`` keeps a new shard from overwriting one that the old index still names."""
    model: Any = job.model
    tensors = _saved_tensors(model)
    slots = {id(slot.param): slot for slot in job.slots}
    total = sum(tensor.nbytes for tensor in tensors.values())
    if is_pretrained_model(model):
        model.save_pretrained(draft, state_dict={})  # the configs, and any code of its own
        (draft / WEIGHTS).unlink(missing_ok=True)
    share = total // len(comm.world().workers.trainers)
    groups = list(_files(model, tensors, max(_SMALLEST_FILE, min(share, _LARGEST_FILE))))
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(groups, 1):
        stem = f"model-{number:05}-of-{len(groups):05}"
        name = WEIGHTS if len(groups) == 1 else f"{stem}{suffix(f'{stem}.safetensors')}.safetensors"
        values = _as_stored(model, {key: _on_cpu(tensors[key], slots) for key in keys})
        save_file({k: v.contiguous() for k, v in values.items()}, draft / name, {"format": "pt"})
        weight_map |= dict.fromkeys(values, name)
        del values
    if len(groups) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (draft / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _saved_tensors(model: Any) -> dict[str, Tensor]:
    """The ``state_dict``, unread. Of tied tensors, the one that transformers ties others to."""
    state = contents.state_without_tables(model)
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    retied = getattr(model, "all_tied_weights_keys", {})
    kept: dict[int, str] = {}
    for key in sorted(state, key=retied.__contains__):
        if not isinstance(state[key], Tensor):
            raise TypeError(f"{key} is not a tensor, which safetensors needs. Use job.save().")
        kept.setdefault(id(state[key]), key)
    return {
        key: tensor
        for key, tensor in state.items()
        if key not in ignored
        and (kept[id(tensor)] == key or (is_pretrained_model(model) and key not in retied))
    }


def _files(model: Any, tensors: Mapping[str, Tensor], limit: int) -> Iterator[list[str]]:
    """Runs of keys within ``limit`` bytes. Tensors that are stored fused stay together."""

    def shapes(keys: list[str]) -> set[tuple[str, torch.Size]]:
        blanks = {key: torch.empty(tensors[key].shape, device="meta") for key in keys}
        return {(key, value.shape) for key, value in _as_stored(model, blanks).items()}

    every = shapes(list(tensors))
    run: list[str] = []
    size = 0
    for key, tensor in tensors.items():
        if run and size + tensor.nbytes > limit and shapes(run) <= every:
            yield run
            run, size = [], 0
        run.append(key)
        size += tensor.nbytes
    yield run


def _as_stored(model: Any, values: dict[str, Tensor]) -> dict[str, Tensor]:
    """In the keys and shapes of the model's original files, which other programs expect."""
    if not is_pretrained_model(model):
        return values
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, values)


def _on_cpu(tensor: Tensor, slots: Mapping[int, Slot]) -> Tensor:
    slot = slots.get(id(tensor))
    if slot is not None and slot.intercepted:
        return slot.store.read_once(slot).cpu()
    return tensor.detach().to("cpu", copy=True)  # safetensors refuses views of one buffer


def _commit(draft: Path, path: Path) -> None:
    written = [file.relative_to(draft) for file in draft.rglob("*") if file.is_file()]
    for file in written:
        with (draft / file).open("rb") as opened:
            os.fsync(opened.fileno())
    if draft.parent != path:
        draft.rename(path)
        return
    names = {str(file) for file in written}
    old = [WEIGHTS, INDEX, *(shards_in(path / INDEX) if (path / INDEX).is_file() else ())]
    for file in sorted(written, key=lambda file: file.name in (WEIGHTS, INDEX, ADAPTER)):
        (path / file).parent.mkdir(exist_ok=True)
        (draft / file).replace(path / file)
    if names & {WEIGHTS, INDEX}:
        # Readers prefer a single file to an index, so that goes first.
        for name in old:
            if name not in names and name == Path(name).name:
                (path / name).unlink(missing_ok=True)
