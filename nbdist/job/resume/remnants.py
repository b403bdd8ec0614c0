"""What a worker keeps of a job that has ended, and how trainers reach it.

A remnant refers to the job's own tensors, so keeping one copies nothing. It is read by calls to
its worker's serving threads. No collective is needed, and so no other trainer.
"""

from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbdist import comm, ps, runtime
from nbdist.plan import Device, ParamInfo, Plan
from nbdist.ps import server
from nbdist.ps.dense.block import HostedBlock
from nbdist.ps.dense.block_server import BlockServer, block_server_key
from nbdist.ps.tables.shard import Reply, TableShard
from nbdist.ps.tables.spec import Spec
from nbdist.ps.wire import Method
from nbdist.sharding.reshard import bare, cut, is_elementwise
from nbdist.sharding.store import Content
from nbdist.sharding.tiles import Tile, whole_tile


@dataclass
class JobRecord:
    """All of a job but its tensors, as plain data."""

    name: str
    uid: str
    plan: Plan
    step: int
    params: dict[str, ParamInfo]
    keys: dict[str, list[str]]
    """Each parameter's keys in the model's ``state_dict``."""
    blocks: dict[str, list[str]]
    """By worker, the keys of its blocks."""
    tables: dict[str, tuple[Spec, list[tuple[str, str]]]]
    """For each table, the worker and the key of each shard."""
    optimizer: str | None
    groups: list[dict[str, Any]]
    """With names for parameters. Only those are known once all trainers have died."""
    stepped: list[int] = field(default_factory=list)
    """The optimizers that have made their update in the step that was under way."""
    schedules: bytes | None = None
    dead: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """The ways in which a resumed run may differ from an unbroken one."""
    orphaned: bool = False
    unsound: bool = False
    """Whether the last update raised, or used an aborted reduction, on every survivor."""

    @property
    def hosts(self) -> set[str]:
        shards = (worker for _, shards in self.tables.values() for worker, _ in shards)
        return {*self.blocks, *shards}


@dataclass
class Remnant:
    record: JobRecord
    parts: dict[str, dict[Tile, Content]] = field(default_factory=dict)
    shards: dict[str, TableShard] = field(default_factory=dict)
    rest: dict[str, Any] | None = None
    """On a trainer: the model's buffers and extra state."""


class Inventory(NamedTuple):
    """A remnant without its tensors."""

    record: JobRecord
    tiles: dict[str, list[Tile]]
    shards: list[str]
    has_rest: bool


class KeptPart(NamedTuple):
    value: Tensor
    elementwise: dict[str, Tensor]
    """The entries of optimizer state that are cut as the value is."""
    others: dict[str, Any]


class Remnants(dict[str, Remnant]):
    """This worker's, by the job's name. An instance of `RemnantHost` serves them."""


def call(worker: str, method: Method, *args: Any, received: ps.Tag | None = None) -> Any:
    """Run a method of `RemnantHost` on ``worker``, after all that this trainer has sent there."""
    with closing(ps.host(Device(worker), "remnants", RemnantHost)) as handle:
        return handle.call(method, *args, received=received).result()


class RemnantHost:
    def drain(self, record: JobRecord, dead: Collection[str]) -> None:
        """Wait until all that the ``dead`` sent has been read."""
        server.await_departure([block_server_key(record.uid), *_shard_keys(record)], dead)

    def lacks_gradients(self, record: JobRecord, ranks: Sequence[int]) -> bool:
        """Whether a block waits for the gradient of one of these trainers."""
        return any(block.lacks_gradient(ranks) for block in _blocks(record))

    def finish(self, record: JobRecord, ranks: Sequence[int]) -> list[str]:
        """Make the updates that dead trainers hold up. Returns those short of a gradient."""
        short = [block.name for block in _blocks(record) if block.stand_in(ranks)]
        for block in _blocks(record):
            block.cancel_joint()
        _ask_blocks(record, HostedBlock.reset)
        return short

    def keep(self, record: JobRecord) -> None:
        """Add the job's blocks and table shards to this worker's remnant."""
        kept = runtime.state(Remnants)
        if record.name not in kept or kept[record.name].record.uid != record.uid:
            kept[record.name] = Remnant(record)
        remnant = kept[record.name]
        remnant.record = record
        for name, start, value, state in _ask_blocks(record, HostedBlock.content):
            rows = ((start, start + len(value)),) if value.dim() else None
            tile = () if rows is None else (rows, *whole_tile(value.shape[1:]))
            remnant.parts.setdefault(name, {})[tile] = Content(value, None, dict(state))
        remnant.shards = {key: server.hosted()[key] for key in _shard_keys(record)}

    def inventory(self) -> list[Inventory]:
        return [
            Inventory(
                one.record,
                {name: list(parts) for name, parts in one.parts.items()},
                list(one.shards),
                one.rest is not None,
            )
            for one in list(runtime.state(Remnants).values())
        ]

    def read(self, job: str, name: str, tile: Tile, piece: Tile, with_state: bool) -> KeptPart:
        """The elements ``piece`` of a part. They may share its memory."""
        part = runtime.state(Remnants)[job].parts[name][tile]
        state = part.state if with_state else {}
        rows = {key: one for key, one in state.items() if is_elementwise(one, part.value)}
        return KeptPart(
            _cut(part.value, piece),
            {key: _cut(one, piece) for key, one in rows.items()},
            {key: bare(one) for key, one in state.items() if key not in rows},
        )

    def rest(self, job: str) -> dict[str, Any] | None:
        return runtime.state(Remnants)[job].rest

    @torch.no_grad()
    def table(
        self, job: str, key: str, method: str, tensors: Sequence[Tensor], options: dict[str, Any]
    ) -> Reply:
        return runtime.state(Remnants)[job].shards[key].handle(method, tensors, options)

    def drop(self, job: str) -> None:
        runtime.state(Remnants).pop(job, None)


class Bequest:
    """Hosted on a server beside a job's tensors. It keeps them if all trainers die."""

    def __init__(self, record: JobRecord) -> None:
        self._record, self._updates = record, _updates(record)

    def orphaned(self) -> None:
        """The server calls this before it closes what the last trainer had open."""
        record, trainers = self._record, comm.world().trainers
        known = runtime.state(Remnants).get(record.name)
        if known is not None and known.record.uid == record.uid:
            return
        host = RemnantHost()
        host.finish(record, range(len(trainers)))
        pairs = zip(_updates(record), self._updates, strict=True)
        steps = max((now - before for now, before in pairs), default=0)
        if record.plan.ps_mode != "sync":
            steps = steps * (record.plan.geo_steps if record.plan.ps_mode == "geo" else 1)
            steps //= len(trainers)
        host.keep(replace(record, step=record.step + steps, dead=list(trainers), orphaned=True))


def _cut(tensor: Tensor, piece: Tile) -> Tensor:
    if piece == whole_tile(tensor.shape):
        return tensor
    return cut(tensor.to_dense(), piece).to_sparse(1) if tensor.is_sparse else cut(tensor, piece)


def _shard_keys(record: JobRecord) -> list[str]:
    here = comm.world().name
    return [key for _, shards in record.tables.values() for worker, key in shards if worker == here]


def _block_server(record: JobRecord) -> BlockServer:
    return server.hosted()[block_server_key(record.uid)]


def _blocks(record: JobRecord) -> Iterable[HostedBlock]:
    """A dead trainer may have dropped some, in a move that the others have yet to make."""
    if not (keys := record.blocks.get(comm.world().name)):
        return []
    blocks = _block_server(record).blocks
    return [blocks[key] for key in keys if key in blocks]


def _updates(record: JobRecord) -> list[int]:
    return [block.updates for block in _blocks(record)]


def _ask_blocks(record: JobRecord, operation: Method) -> list[Any]:
    """An abort does not release this wait, which is only for updates that are running."""
    if not (keys := record.blocks.get(comm.world().name)):
        return []
    return _block_server(record).ask([(key, operation.__name__) for key in keys]).result()
