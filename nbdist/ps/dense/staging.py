"""Make parameters' blocks when a plan changes. Whoever holds a part sends it straight to them."""

import pickle
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from nbdist import comm, ps
from nbdist.comm import meter
from nbdist.plan import PlanError
from nbdist.ps import unit, wire
from nbdist.ps.dense import pieces
from nbdist.ps.dense.block_server import BlockServer
from nbdist.ps.dense.leaving import Leaving
from nbdist.ps.dense.tensor import ServedTensor
from nbdist.ps.optimizers import Recipe
from nbdist.ps.route import Part, Route
from nbdist.ps.wire import Method
from nbdist.sharding.agreement import attempt
from nbdist.sharding.mesh_store import MeshStore
from nbdist.sharding.reshard import Elementwise, arrived, spec_of
from nbdist.sharding.store import Content, Move, Slot
from nbdist.sharding.tiles import Tile, Tiles, whole_tile


class _Calls:
    """A few calls under way. After a failure it makes none, and `finish` raises on all trainers."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[str, ps.Reply, Callable[[Any], None] | None]] = deque()
        self._failure: str | None = None

    def start(
        self,
        name: str,
        route: Route,
        method: Method,
        *args: Any,
        then: Callable[[Any], None] | None = None,
    ) -> None:
        self._wait(leave=pieces.IN_FLIGHT - 1)
        if self._failure is None:
            with self._placing(name):
                self._waiting.append((name, route.handle.call(method, *args), then))

    def finish(self) -> None:
        """*Together.*"""
        self._wait(leave=0)
        attempt("placing parameters on servers", self._report, PlanError)

    def _report(self) -> None:
        if self._failure is not None:
            raise PlanError(self._failure)

    def _wait(self, leave: int) -> None:
        while len(self._waiting) > leave:
            name, reply, then = self._waiting.popleft()
            with self._placing(name):
                result = reply.result(f"placing {name}")
                if then is not None:
                    then(result)

    @contextmanager
    def _placing(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ps.RemoteError, pickle.PicklingError, TypeError) as error:
            failure = f"{name} could not be placed with its optimizer. {error}"
            self._failure = self._failure or failure


class _Arriving:
    """A parameter on its way to its new blocks. Trainer0 begins and ends each of them."""

    def __init__(self, move: Move, served: ServedTensor, calls: _Calls) -> None:
        self.move, self.served, self._calls = move, served, calls
        self._spec, self._first = move.spec, comm.world().rank == 0
        self._whole = whole_tile(served.shape)
        self._tiles = [pieces.in_block(self._whole, block) for block in served.blocks]
        self.readers = [move.source.block_reader(move.slot, tile) for tile in self._tiles]

    @property
    def entries(self) -> pieces.Entries:
        return pieces.entries_of(self._spec, self.move.slot.dtype)

    def begin(self) -> None:
        for part, tile in zip(self.served.parts, self._tiles, strict=True) if self._first else ():
            self._call(part, BlockServer.expect, tile, self.entries, part.block.device.device)

    def send_shard(self, content: Content, tiles: Tiles) -> None:
        """Of a tile's holders, the block's own host sends it, or else the first."""
        here = comm.world()
        if (tile := tiles[here.rank or 0]) is None:
            return
        holders = [name for name, held in zip(here.trainers, tiles, strict=True) if held == tile]
        for part in self.served.parts:
            host = part.block.device.worker
            if here.name == (host if host in holders else holders[0]):
                self._send(part, content, tile, list(self.entries))

    def send_whole(self, content: Content) -> None:
        """On trainer0, which has read it from a file."""
        self._spec = spec_of(content.value, content.grad, content.state)
        self.begin()
        for part in self.served.parts:
            self._send(part, content, self._whole, list(self.entries))

    def relay(self, old: Leaving) -> Iterator[tuple[Part, Part, tuple[Any, ...]]]:
        """On trainer0: each old block, a new one, and their order for `BlockServer.relay`."""
        entries = self.entries
        for part, tile in zip(self.served.parts, self._tiles, strict=True):
            if old.mean is not None:
                self._send(part, Content(old.mean, old.mean), self._whole, [pieces.GRAD])
            for source in old.served.parts:
                if boxes := list(pieces.boxes(pieces.in_block(tile, source.block), entries)):
                    what = boxes, old.in_blocks(entries), old.factor
                    yield source, part, (source.key, part.block.device.worker, part.key, *what)

    def end(self, recipe: Recipe | None, options: unit.Options | None) -> None:
        """On trainer0. The state that is not element-wise goes with this call."""
        served, cpu = self.served, torch.device("cpu")
        state = {
            key: None if isinstance(entry, Elementwise) else arrived(entry, cpu)
            for key, entry in self._spec.state.items()
        }
        for (part, own), reader in zip(served.cut(state), self.readers, strict=True):
            where = part.name, part.block.start, part.block.device.device
            sync = served.mode == "sync"
            self._call(part, BlockServer.create, where, sync, recipe, options, own, reader)
            part.record("optimizer", "move", wire.nbytes(own), outgoing=True)

    def _send(self, part: Part, content: Content, tile: Tile, names: list[pieces.Name]) -> None:
        for box in pieces.boxes(pieces.in_block(tile, part.block), self.entries):
            self._call(
                part, BlockServer.fill, box, piece := pieces.piece_of(content, tile, box, names)
            )
            for kind, size in pieces.bytes_by_kind(piece).items():
                part.record(kind, "move", size, outgoing=True)

    def _call(self, part: Part, method: Method, *args: Any) -> None:
        self._calls.start(part.name, part.route, method, part.key, *args)


def create_blocks(
    moves: Sequence[tuple[Move, ServedTensor]],
    leaving: Mapping[Slot, Leaving],
    recipes: Mapping[Slot, Recipe | None],
    options: Mapping[Slot, unit.Options],
) -> None:
    """*Together*, in three exchanges. ``leaving`` are those that come from other blocks."""
    calls, first = _Calls(), comm.world().rank == 0
    every = [_Arriving(move, served, calls) for move, served in moves]
    routes = {part.route: None for _, served in moves for part in served.parts}
    for reply in [route.sync() for route in routes]:  # no piece of an abandoned move comes later
        reply.result()
    for one in every:
        if one.move.spec.grad is not None:
            one.served.expect_grad()
        if one.move.slot in leaving or isinstance(one.move.source, MeshStore):
            one.begin()
    calls.finish()
    relays: dict[Route, list[tuple[Part, Part, tuple[Any, ...]]]] = {}
    for one in every:
        slot, source = one.move.slot, one.move.source
        if isinstance(source, MeshStore):
            shard = source.shards.of(slot)
            one.send_shard(Content(shard.value, shard.grad, shard.state), shard.tiles)
        elif slot in leaving:
            for relay in one.relay(leaving[slot]) if first else ():
                relays.setdefault(relay[0].route, []).append(relay)
        elif not all(one.readers) and (content := one.move.content()) is not None:
            one.send_whole(content)
    for route, own in relays.items():
        name, orders = f"A tensor from {route.handle.device.worker}", [one[2] for one in own]
        calls.start(
            name, route, BlockServer.relay, route.handle.key, orders, then=partial(_meter, own)
        )
    calls.finish()
    for one in every if first else ():
        one.end(recipes[one.move.slot], options.get(one.move.slot))
    calls.finish()


def _meter(relays: Sequence[tuple[Part, Part, Any]], sizes: Sequence[dict[str, int]]) -> None:
    """Servers don't know the step, so trainer0 records what they have sent each other."""
    for (old, new, _), by_kind in zip(relays, sizes, strict=True):
        src, dst = old.block.device, new.block.device
        for kind, size in by_kind.items() if src.worker != dst.worker else ():
            ends = src.worker, dst.worker, src.device, dst.device
            meter.record(meter.Way("move", kind, new.name, "push", *ends), size)
