"""The threads that update a worker's blocks, many in each call of the optimizer."""

import os
import queue
import threading
from collections.abc import Hashable, Sequence

from nbdist.ps import unit
from nbdist.ps.dense.block import DueUpdate, HostedBlock, noted
from nbdist.ps.pinned import enter_serving_stream
from nbdist.ps.route import BUCKET_BYTES

_WORTH_A_THREAD = 1 << 20


class Updaters:
    def __init__(self) -> None:
        self._batches: queue.SimpleQueue[list[HostedBlock]] = queue.SimpleQueue()
        self._threads = max(2, min(os.cpu_count() or 1, 4))
        for _ in range(self._threads):
            threading.Thread(target=self._work, name="nbdist-ps-update", daemon=True).start()

    def start(self, blocks: Sequence[HostedBlock]) -> None:
        """Run these side by side, a bucket at most at a time, so that the first is pulled early.

        A user's optimizer is called for each block, so a slow call holds up no other.
        """
        sizes = [block.value.nbytes for block in blocks]
        enough = min(max(sum(sizes) // self._threads, _WORTH_A_THREAD), BUCKET_BYTES)
        batch, total = [], 0
        for block, size in zip(blocks, sizes, strict=True):
            if not block.unit.stock:
                self._batches.put([block])
                continue
            batch.append(block)
            total += size
            if total >= enough:
                self._batches.put(batch)
                batch, total = [], 0
        if batch:
            self._batches.put(batch)

    def _work(self) -> None:
        enter_serving_stream()
        while True:
            run_together(self._batches.get())


def run_together(blocks: Sequence[HostedBlock]) -> None:
    """Run all that is ready on these blocks."""
    while blocks:
        due = [update for block in blocks if (update := block.run_to_update()) is not None]
        alike: dict[Hashable, list[DueUpdate]] = {}
        for update in due:
            alike.setdefault((update.kind, id(update.options)), []).append(update)
        for updates in alike.values():
            _step(updates)
        blocks = [update.block for update in due]


def _step(updates: Sequence[DueUpdate]) -> None:
    failure = None
    try:
        grads = [unit.scale(one.grad, one.factor) for one in updates]
        unit.Unit.step_together([one.block.unit for one in updates], grads, updates[0].options)
    except Exception as error:
        failure = noted(error, ", ".join(one.block.name for one in updates))
    for one in updates:
        one.block.updated(one.rank, failure)
