"""Write what is kept of a job as a checkpoint. One trainer does it, a tensor at a time."""

import uuid
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from nbdist import comm
from nbdist.checkpoint import contents, folder, storage
from nbdist.checkpoint.folder import CheckpointError
from nbdist.checkpoint.storage import Key, Writer
from nbdist.job.resume.salvage import Salvage
from nbdist.ps.tables import state as table_state


def save(kept: Salvage, where: str | PathLike[str], extra: Mapping[str, Any] | None) -> None:
    path, record = Path(where).expanduser().absolute(), kept.record
    if kept.lost or record.unsound or not kept.keepers:
        raise CheckpointError(f"A checkpoint needs all of job {record.name!r}. {kept.advice()}")
    if comm.world().name != kept.keepers[0]:
        raise CheckpointError(
            f"Job {record.name!r} has ended, and {kept.keepers[0]} saves what is kept of it. Call "
            "job.save() there alone, or use %dist_save."
        )
    token, aliases = uuid.uuid4().hex[:12], dict[Key, Key]()
    try:
        folder.prepare(path)
        writer = Writer(path, token)
        writer.whole(("job",), {"plan": record.plan.to_json(), "optimizer": record.optimizer})
        writer.whole(("trainers", "0", "step"), record.step)
        if record.optimizer:
            writer.whole(("optimizer", "param_groups"), record.groups)
        for name, value in contents.checked_extra(extra).items():
            writer.serialized(("extra", name), storage.serialize(contents.state_of(value)))
        for name, value in (kept.rest() or {}).items():
            writer.whole(("model", name), value)
        for name, (key, *others) in record.keys.items():
            _write(kept, writer, name, key)
            aliases |= contents.aliases(key, others, name in record.tables)
        written = writer.close()
        folder.commit(path, token, storage.index(written.pieces, aliases), written.files)
    except OSError as error:
        folder.sweep(path)
        raise CheckpointError(f"Saving to {path} failed: {error}") from error


def _write(kept: Salvage, writer: Writer, name: str, key: str) -> None:
    whole = kept.whole(name, torch.device("cpu"), with_state=True)
    writer.whole(("model", key), whole.value)
    for entry, value in whole.state.items():
        writer.whole(("optimizer", "state", name, entry), value)
    if name in kept.record.tables:
        progress, columns = kept.table(name).whole()
        encoded = table_state.encode(progress, {})["progress"]
        writer.whole(contents.table_entry(key, "progress"), encoded)
        for column, values in columns.items():
            writer.tensor(contents.table_entry(key, column), values, None)
