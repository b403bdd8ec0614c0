"""The trainers that still have a job bring its last step to an end, and set its tensors aside."""

import contextlib
import copy
from collections.abc import Collection
from dataclasses import replace
from functools import partial

import torch

from nbdist import comm, ps, runtime
from nbdist.checkpoint import contents
from nbdist.job.job import Job
from nbdist.job.resume import remnants, salvage
from nbdist.job.resume.records import record_of
from nbdist.job.resume.remnants import JobRecord, RemnantHost
from nbdist.ps import server
from nbdist.ps.dense.store import ServedStore
from nbdist.ps.tables.store import TableStore
from nbdist.ps.unit import map_tensors
from nbdist.rpc import serializer
from nbdist.sharding.agreement import Recovered
from nbdist.sharding.store import Content, Slot
from nbdist.sharding.tiles import Tile, elements_of

_WHAT = "keeping what survives"


def catch_up(job: Job, survivors: comm.Group, gone: Collection[str]) -> Recovered:
    """*Together* among ``survivors``. Decide the vote that a dead trainer was in.

    If any survivor saw it pass, it has passed. If all are still in it, the dead one may yet have
    seen that, and dropped a moved block or stepped a table. So a move passes, and a step does if a
    table shows it. So does an update that completes a step, if its gradients have all arrived.
    Any other step is better made again, with the code that follows it in the loop.
    """
    record, ranks = record_of(job.state), _ranks(gone)
    hosts = sorted(record.hosts - {*gone})
    for worker in hosts:
        remnants.call(worker, RemnantHost.drain, _outline(record), gone)
    survivors.share(b"", _WHAT)
    passes = job.agreement.undecided
    if passes and job.stepper and job.stepper.is_vote(job.agreement.subject):
        args = RemnantHost.lacks_gradients, _outline(record), ranks
        passes = bool(job.state.stepped) and not any(remnants.call(one, *args) for one in hosts)
        passes |= any(store.is_overtaken(slot) for store, slot in _tables(job, gone))
    return job.agreement.recover(survivors, passes)


def collect(
    job: Job, survivors: comm.Group, gone: Collection[str] = (), votes: Recovered | None = None
) -> None:
    """*Together* among ``survivors``, whose `Agreement` is up to date. The job stays open."""
    state, leads = job.state, survivors.rank == (votes.leader if votes else 0)
    server.start_server()
    record = record_of(state)
    hosts, outline = sorted(record.hosts - {*gone}), _outline(record)

    def meet() -> None:
        """Afterwards the hosts have taken all that any survivor has sent."""
        for worker in hosts:
            remnants.call(worker, RemnantHost.drain, outline, gone)
        survivors.share(b"", _WHAT)

    meet()
    for worker in hosts if gone and leads else ():
        if short := remnants.call(worker, RemnantHost.finish, outline, _ranks(gone)):
            record.notes.append(
                f"A gradient was still on its way to {worker}, so the last update of "
                f"{salvage.listed(sorted(set(short)))} lacks the dead trainer's share."
            )
    survivors.share(b"", _WHAT)
    _hand_in(job, leads, gone)
    meet()

    unsound = {*votes.torn, *votes.spoiled} if votes else set()
    record.unsound = len(unsound) == survivors.size
    rest = None
    try:
        entries = contents.Outline.of(state)
        record.keys = {slot.name: keys for slot, keys in entries.names.items()}
        rest = copy.deepcopy(entries.rest)
    except Exception as error:  # the user's own hooks; the weights matter more
        record.notes.append(f"The buffers could not be kept: {error}")
    record = _agree(job, record, survivors, votes.leader if votes else 0)
    record.dead = sorted(gone)
    remnant = remnants.Remnant(record, rest=rest)
    if survivors.rank not in unsound or record.unsound:
        remnant.parts = _parts(job)
    runtime.state(remnants.Remnants)[state.name] = remnant
    state.read_kept = partial(salvage.read_ended, state)
    survivors.share(b"", _WHAT)
    for worker in hosts if leads else ():
        remnants.call(worker, RemnantHost.keep, record)


def end(job: Job, kept: salvage.Salvage, cause: str) -> None:
    """End a job whose remnants are listed. Its model can still be read from them."""
    tables = {slot.name: store.table(slot) for store, slot in _tables(job)}
    job.end(("" if kept.lost else f"{cause}. ") + kept.advice().rstrip("."))
    for name, table in tables.items():
        table.links = kept.table(name).links


def _tables(job: Job, gone: Collection[str] = ()) -> list[tuple[TableStore, Slot]]:
    """Those that have no shard on a worker that is ``gone``."""
    return [
        (store, slot)
        for store in job.state.stores
        if isinstance(store, TableStore)
        for slot in store.slots
        if not any(worker in gone for worker, _ in store.shards(slot))
    ]


def _hand_in(job: Job, leads: bool, gone: Collection[str]) -> None:
    """Bring what this trainer has not yet passed on into the shards and blocks."""
    job.readiness.rewind_buffers()
    with contextlib.suppress(ps.ServerError):
        job.unsharded.release_all()
    job.mesh_store.writes.flush()
    for store in job.state.stores:
        with contextlib.suppress(ps.ServerError, ps.RemoteError):
            if isinstance(store, ServedStore) and leads:
                store.hand_in_state()
            store.settle()
    for tables, slot in _tables(job, gone):
        tables.table(slot).catch_up()
    if comm.world().device.type == "cuda":
        torch.cuda.synchronize()


def _agree(job: Job, record: JobRecord, survivors: comm.Group, leader: int) -> JobRecord:
    """The leader's record, with the rates and schedulers of the loop that got furthest."""
    state, schedules = job.state, job.readiness.schedules
    try:
        if job.readiness.cut_after_update:
            schedules.catch_up(state.step)
        record.schedules = schedules.save()
    except Exception as error:  # the user's own classes; the weights matter more
        record.notes.append(f"The schedulers could not be kept: {error}")
    record.groups = map_tensors(contents.param_groups(state), lambda t: t.detach().cpu().clone())
    stepped = job.stepper.taken() if job.stepper else set()
    record.stepped = [index for index, one in enumerate(state.optimizers) if one in stepped]
    own = schedules.progress(), serializer.dumps(record)
    every = survivors.share_object(own, _WHAT)
    furthest = max([every[leader], *every], key=lambda one: one[0])
    record, latest = (serializer.loads(one[1], "visit") for one in (every[leader], furthest))
    return replace(record, groups=latest.groups, schedules=latest.schedules)


def _parts(job: Job) -> dict[str, dict[Tile, Content]]:
    store, parts = job.mesh_store, {}
    stale = job.stepper.unscattered() if job.stepper else ()
    for slot in (slot for slot in store.slots if slot not in stale):
        shard = store.shards.of(slot)
        tile = shard.tiles[store.rank]
        if tile is not None and (elements_of(tile) or not slot.info.numel):
            parts[slot.name] = {tile: Content(shard.value, None, dict(shard.state))}
    return parts


def _outline(record: JobRecord) -> JobRecord:
    """As much as a host needs to find the job's blocks and shards."""
    return replace(record, params={}, keys={}, groups=[], notes=[])


def _ranks(gone: Collection[str]) -> list[int]:
    return [rank for rank, name in enumerate(comm.world().trainers) if name in gone]
