"""The blocks of one job on one worker. Trainers reach it through `nbdist.ps.host`."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from torch import Tensor

from nbdist import comm, runtime
from nbdist.plan import Device
from nbdist.ps import client, server, unit
from nbdist.ps.dense import pieces
from nbdist.ps.dense.block import BlockOperation, HostedBlock
from nbdist.ps.dense.updaters import Updaters
from nbdist.ps.optimizers import Recipe
from nbdist.ps.route import Request
from nbdist.sharding.store import Content
from nbdist.sharding.tiles import Tile


def block_server_key(job_uid: str) -> str:
    return f"{job_uid}/blocks"


class BlockServer:
    def __init__(self) -> None:
        self.blocks: dict[str, HostedBlock] = {}
        self._arriving: dict[str, pieces.Assembly] = {}
        self._stop_metering = comm.meter.memory_source(self._memory, thread_safe=True)

    def expect(self, key: str, tile: Tile, entries: pieces.Entries, device: str) -> None:
        """Begin a block, which `fill` then gets piece by piece, from any workers."""
        self._arriving[key] = pieces.Assembly(tile, entries, comm.world().local_device(device))

    def fill(self, key: str, box: Tile, piece: pieces.Piece) -> None:
        self._arriving[key].put(box, piece)

    def relay(self, own_key: str, orders: Sequence[tuple[Any, ...]]) -> list[dict[str, int]]:
        """`fill` new blocks, here or on other workers, from old ones. Gives each order's bytes."""
        others = {order[1] for order in orders} - {comm.world().name}
        sizes: list[Counter[str]] = []
        replies: deque[client.Reply] = deque()
        with ExitStack() as stack:
            hosts = {
                one: stack.enter_context(closing(client.host(Device(one), own_key, BlockServer)))
                for one in others
            }
            for key, worker, new_key, boxes, names, factor in orders:
                sizes.append(Counter())
                for box in boxes:
                    (piece,) = server.result(self.ask([(key, "piece", box, names, factor)]))
                    sizes[-1].update(pieces.bytes_by_kind(piece))
                    if worker in hosts:
                        replies.append(hosts[worker].call(BlockServer.fill, new_key, box, piece))
                    else:
                        self.fill(new_key, box, piece)
                    if len(replies) == pieces.IN_FLIGHT:
                        replies.popleft().result()
            for reply in replies:
                reply.result()
        return list(map(dict, sizes))

    def create(
        self,
        key: str,
        where: tuple[str, int, str],
        sync: bool,
        recipe: Recipe | None,
        options: unit.Options | None,
        state: dict[str, Any],
        reader: Callable[[Any], Tensor] | None,
    ) -> None:
        """Make a block of what has arrived, or of the value that ``reader`` reads from a file.

        ``where`` is the parameter's name, the block's first row, and its device. ``state`` has
        every key of the optimizer's state, and the entries that did not come in pieces.
        """
        here, (name, start, device) = comm.world(), where
        if reader is None:
            content = self._arriving.pop(key).finish()
        else:
            content = Content(reader(here.local_device(device)).to(here.local_device(device)))
        value, grad, trainers = content.value, content.grad, len(here.trainers)
        block = HostedBlock(name, start, value, trainers, sync, recipe, options, grad)
        if state:
            block.unit.state = state | content.state
        self.blocks[key] = block

    def drop(self, keys: Sequence[str]) -> None:
        for key in keys:
            self.blocks.pop(key, None)
            self._arriving.pop(key, None)

    def tell(self, requests: Sequence[Request]) -> None:
        """Queue operations whose results are not wanted."""
        rank, started = _caller_rank(), []
        try:
            for key, name, *args in requests:
                block = self.blocks[key]
                if block.run_at_once(rank, name, args):
                    continue
                if block.submit(rank, BlockOperation(name, tuple(args))):
                    started.append(block)
        finally:
            _run(started)

    def commit(
        self, step: int, groups: Sequence[unit.Options], due: Sequence[tuple[str, int, float]]
    ) -> None:
        """Queue an update for each ``(key, group, gradient's factor)``."""
        updates = [(key, BlockOperation("update", (step, f, groups[i]))) for key, i, f in due]
        runtime.state(Updaters).start(self._submit(updates))

    def ask(self, requests: Sequence[Request]) -> Future[list[Any]]:
        """The results of these operations, once all are in."""
        future: Future[list[Any]] = Future()
        results: list[Any] = [None] * len(requests)
        finished = itertools.count(1)

        def done(index: int, result: Any) -> None:
            results[index] = result
            if next(finished) == len(results):
                error = next((one for one in results if isinstance(one, Exception)), None)
                future.set_exception(error) if error else future.set_result(results)

        if not requests:
            future.set_result(results)
        operations = [
            (key, BlockOperation(name, tuple(args), partial(done, index)))
            for index, (key, name, *args) in enumerate(requests)
        ]
        _run(self._submit(operations))
        return future

    def map_blocks(
        self, keys: Sequence[str], function: Callable[..., Any], args: Sequence[Any]
    ) -> Any:
        return function(server.result(self.ask([(key, "content") for key in keys])), *args)

    def cancel_joint(self) -> None:
        for block in list(self.blocks.values()):
            block.cancel_joint()

    def close(self) -> None:
        self._stop_metering()
        self.blocks.clear()

    def _submit(self, operations: list[tuple[str, BlockOperation]]) -> list[HostedBlock]:
        """Returns the blocks that the caller must have run."""
        rank, pairs = _caller_rank(), [(self.blocks[key], one) for key, one in operations]
        return [block for block, operation in pairs if block.submit(rank, operation)]

    def _memory(self) -> dict[tuple[Any, str], int]:
        total: Counter[tuple[Any, str]] = Counter()
        for block in list(self.blocks.values()):
            for kind, size in block.memory().items():
                total[block.value.device, kind] += size
        return dict(total)


def _caller_rank() -> int:
    return int(server.caller().removeprefix("trainer"))


def _run(blocks: Sequence[HostedBlock]) -> None:
    if heavy := [block for block in blocks if block.run(light=True)]:
        runtime.state(Updaters).start(heavy)
