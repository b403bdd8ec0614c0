"""The remnants of one job on all workers, as any trainer lists and reads them."""

import contextlib
import copy
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nbdist import comm, ps, runtime
from nbdist.job.resume import remnants
from nbdist.job.resume.remnants import Inventory, KeptPart, RemnantHost, Remnants
from nbdist.ps import unit
from nbdist.ps.tables import state as table_state
from nbdist.ps.tables.links import Wait
from nbdist.ps.tables.shard import TableShard
from nbdist.ps.tables.table import ShardedTable
from nbdist.ps.wire import Method
from nbdist.rpc import serializer
from nbdist.sharding.reshard import own_copy, paste, uncut
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Content, Slot
from nbdist.sharding.tiles import Tile, common, elements_of, shape_of, whole_tile

_NAMED = 12
_TABLE_READS = TableShard.status, TableShard.dump, TableShard.lowest, TableShard.size_above


class Salvages(dict[str, "Salvage"]):
    """By the job's name. All trainers know the same."""


class Salvage:
    """``held`` has the inventory of each worker that keeps a remnant of the job."""

    def __init__(self, held: Mapping[str, Inventory], gone: Collection[str] = ()) -> None:
        self.workers = list(held)
        self.record = record = max((one.record for one in held.values()), key=lambda r: r.step)
        self.dead = sorted({*record.dead, *gone})
        self.keepers = [worker for worker, one in held.items() if one.has_rest]
        """The trainers that have the old model, with its buffers."""
        self.notes = list(record.notes)
        steps = {worker: one.record.step for worker, one in held.items() if one.tiles}
        if record.orphaned and (behind := [w for w, step in steps.items() if step < record.step]):
            self.notes.append(f"The blocks on {listed(behind)} have had fewer updates.")
        self._parts: dict[str, dict[Tile, list[str]]] = {name: {} for name in record.params}
        for worker, one in held.items():
            for name, tiles in one.tiles.items():
                for tile in tiles:
                    self._parts[name].setdefault(tile, []).append(worker)
        shards = {key for one in held.values() for key in one.shards}

        def is_whole(name: str) -> bool:
            if name in record.tables:
                return all(key in shards for _, key in record.tables[name][1])
            tiles = self._parts[name]
            return bool(tiles) and sum(map(elements_of, tiles)) == record.params[name].numel

        self.lost = [name for name in record.params if not is_whole(name)]

    @property
    def losses(self) -> str:
        they = "it" if len(self.dead) == 1 else "they"
        return (
            f"{', '.join(self.dead) or 'A worker'} died, and {they} held {listed(self.lost)} of "
            f"job {self.record.name!r}, wholly or in part"
        )

    def advice(self) -> str:
        """What is kept, and how to use it."""
        name, step = self.record.name, self.record.step
        restart = "After %dist_restart, run" if comm.world().dead else "Run"
        if self.record.unsound:
            return (
                f"The last update of job {name!r} failed, so what is kept of it may be corrupt. "
                "Build the model again, and job.load() a checkpoint; or take it as it is, with "
                'nbdist.distribute(..., resume="partial").'
            )
        if not self.lost:
            return (
                f"All parameters of job {name!r} are kept, as of step {step}. {restart} the cell "
                "that builds it, with nbdist.distribute(..., resume=True), to go on from there."
            )
        if len(self.lost) == len(self.record.params):
            return f"{self.losses}. Build the model again, and job.load() a checkpoint."
        pull = f" or pull job.state_dict() from {self.keepers[0]}" if self.keepers else ""
        return (
            f"{self.losses}. The rest is kept, as of step {step}. Take it over with "
            f'nbdist.distribute(..., resume="partial"){pull}; or build the model again, and '
            "job.load() a checkpoint."
        )

    def read(
        self,
        name: str,
        tile: Tile,
        device: torch.device,
        options: Mapping[str, Any] | None,
        copied: bool = True,
    ) -> Content:
        """A tile of a parameter, with its optimizer state if given its group's ``options``.

        Unless ``copied``, that state may be the memory of this trainer's remnant.
        """
        self._check(name)
        found = [(old, *common(old, tile)) for old in self._parts[name]]
        wanted = [one for one in found if all(one[1])] or found[:1]
        parts = [self._part(name, old, piece, options is not None) for old, piece, _ in wanted]

        def joined(pieces: Sequence[Tensor], copied: bool) -> Tensor:
            if len(pieces) == 1 and pieces[0].shape == shape_of(tile):
                one = pieces[0].to(device)
                if one.is_sparse:
                    return one.clone()
                return own_copy(one) if copied or wanted[0][0] != tile else one
            whole = torch.empty(shape_of(tile), dtype=pieces[0].dtype, device=device)
            for piece, (*_, target) in zip(pieces, wanted, strict=True):
                paste(whole, target, piece.to_dense())
            return whole.to_sparse(1) if pieces[0].is_sparse else whole

        copied |= comm.world().name not in self._parts[name][wanted[0][0]]
        others = unit.state_on(device, parts[0].others, options or {})
        state = {key: uncut(entry, shape_of(tile)) for key, entry in others.items()}
        for key in parts[0].elementwise:
            state[key] = joined([part.elementwise[key] for part in parts], copied)
        return Content(joined([part.value for part in parts], True), None, state)

    def whole(self, name: str, device: torch.device, with_state: bool = False) -> Content:
        info = self.record.params[name]
        if info.kind == "table":
            return Content(torch.empty(0, dtype=getattr(torch, info.dtype), device=device))
        group = next((one for one in self.record.groups if name in one["params"]), {})
        return self.read(name, whole_tile(info.shape), device, group if with_state else None)

    def table(self, name: str) -> ShardedTable:
        spec, shards = self.record.tables[name]
        return ShardedTable(spec, [KeptLink(self, name, *shard) for shard in shards])

    def rest(self) -> dict[str, Any] | None:
        """The buffers and extra state, unless they died with the last trainer."""
        if (own := runtime.state(Remnants).get(self.record.name)) and own.rest is not None:
            return copy.deepcopy(own.rest)
        if not self.keepers:
            return None
        return copy.deepcopy(remnants.call(self.keepers[0], RemnantHost.rest, self.record.name))

    def state_dict(self) -> dict[str, Any]:
        """As `Job.state_dict`, without what is lost."""
        if self.lost:
            warnings.warn(f"{self.losses}. The state_dict lacks those.", stacklevel=3)
        rest = (self.rest() or {}).items()
        state = {key: one.cpu() if isinstance(one, Tensor) else one for key, one in rest}
        for name in (name for name in self.record.params if name not in self.lost):
            keys = self.record.keys[name]
            state |= dict.fromkeys(keys, self.whole(name, torch.device("cpu")).value)
            if name in self.record.tables:
                for column, values in table_state.encode(*self.table(name).whole()).items():
                    state |= {key.removesuffix("weight") + column: values for key in keys}
        return state

    def _check(self, name: str) -> None:
        if name in self.lost:
            raise RuntimeError(f"{name} is lost. {self.advice()}")

    def _part(self, name: str, tile: Tile, piece: Tile, with_state: bool) -> KeptPart:
        here, holders = comm.world(), self._parts[name][tile]
        args = self.record.name, name, tile, piece, with_state
        if here.name in holders:
            return RemnantHost().read(*args)
        holder = holders[(here.rank or 0) % len(holders)]
        return remnants.call(holder, RemnantHost.read, *args, received=_tag(name))


class KeptLink:
    """A `ShardLink` that only reads."""

    def __init__(self, salvage: Salvage, table: str, worker: str, key: str) -> None:
        self.name, self._table, self._key = worker, table, key
        self._job, self._uid = salvage.record.name, salvage.record.uid

    def call(self, method: Method, *tensors: Tensor, **options: Any) -> Wait:
        if (salvage := find(self._job, self._uid)) is None:
            raise RuntimeError(
                f"The rows of {self._table} were freed when its job was closed or replaced. "
                "Use the model that was distributed last."
            )
        salvage._check(self._table)
        if method not in _TABLE_READS:
            raise RuntimeError(f"{self._table} can only be read now. {salvage.advice()}")
        args = self._job, self._key, method.__name__, tensors, options
        reply = remnants.call(self.name, RemnantHost.table, *args, received=_tag(self._table))
        return lambda: reply

    def post(self, method: Method, *tensors: Tensor, **options: Any) -> None:
        self.call(method, *tensors, **options)


def find(name: str, uid: str | None = None) -> Salvage | None:
    salvage = runtime.state(Salvages).get(name)
    return salvage if salvage is not None and uid in (None, salvage.record.uid) else None


def of_ended(job: JobState) -> Salvage | None:
    return find(job.name, job.uid) if job.closed else None


def read_ended(job: JobState, slot: Slot, with_state: bool) -> Content | None:
    """For `JobState.read_kept`."""
    salvage = of_ended(job)
    return None if salvage is None else salvage.whole(slot.name, slot.param.device, with_state)


def advice() -> str:
    """For the notebook. Thread-safe."""
    return " ".join(one.advice() for one in list(runtime.state(Salvages).values()) if one.dead)


def take_stock(
    group: comm.Group, gone: Collection[str] = (), running: Collection[str] = ()
) -> None:
    """*Together* in ``group``. List all remnants, and drop those of jobs that are ``running``."""
    here, known = comm.world(), runtime.state(Salvages)
    every = {*here.trainers} <= {*gone}
    # The exchange also tells the first member that the others have set their parts aside.
    shared = group.share_object({n: one.dead for n, one in known.items()}, "listing what is kept")
    earlier = {name: dead for one in shared for name, dead in one.items()}
    jobs: dict[str, dict[str, Inventory]] = {}
    for worker in (name for name in here.devices if name not in here.dead and not group.rank):
        for one in remnants.call(worker, RemnantHost.inventory):
            name, held = one.record.name, jobs.get(one.record.name, {})
            # Trainers come first, and have the latest job. An orphan may be from a cut connection.
            outdated = any(other.record.uid != one.record.uid for other in held.values())
            unfounded = one.record.orphaned and not (every or name in earlier)
            if name in running or outdated or unfounded:
                remnants.call(worker, RemnantHost.drop, name)
            else:
                jobs[name] = held | {worker: one}
    jobs = serializer.loads(group.share(serializer.dumps(jobs), "listing what is kept")[0], "visit")
    salvages = {name: Salvage(held, {*earlier.get(name, ()), *gone}) for name, held in jobs.items()}
    with comm.shield():
        known.clear()
        known.update(salvages)


def drop(name: str) -> None:
    """On every trainer, once none reads them: free a job's remnants."""
    RemnantHost().drop(name)
    here, salvage = comm.world(), runtime.state(Salvages).pop(name, None)
    for worker in salvage.workers if salvage and here.rank == 0 else ():
        with contextlib.suppress(ps.ServerError):
            if worker not in (*here.trainers, *here.dead):
                remnants.call(worker, RemnantHost.drop, name)


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


def _tag(name: str) -> ps.Tag:
    return ps.Tag("parameter", "move", name)
