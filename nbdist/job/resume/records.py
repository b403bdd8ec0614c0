"""Describe a running job as plain data."""

from nbdist.checkpoint import contents
from nbdist.job.resume.remnants import JobRecord
from nbdist.ps.dense.store import ServedStore
from nbdist.ps.tables.store import TableStore
from nbdist.sharding.state import JobState


def record_of(job: JobState) -> JobRecord:
    """It reads no tensor, and runs none of the user's code."""
    record = JobRecord(
        job.name,
        job.uid,
        job.plan,
        job.step,
        {slot.name: slot.info for slot in job.slots},
        {slot.name: list(slot.info.aliases) for slot in job.slots},
        {},
        {},
        contents.optimizer_kind(job),
        contents.param_groups(job),
    )
    for slot in job.intercepted:
        if isinstance(slot.store, ServedStore):
            for part in slot.store.served[slot].parts:
                record.blocks.setdefault(part.block.device.worker, []).append(part.key)
        elif isinstance(slot.store, TableStore):
            record.tables[slot.name] = slot.store.table(slot).spec, slot.store.shards(slot)
    return record
