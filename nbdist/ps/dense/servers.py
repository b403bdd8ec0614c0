"""The workers that hold a job's blocks, and what a trainer asks of all of them at once."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nbdist import comm, ps
from nbdist.plan import Device, Served
from nbdist.ps import unit
from nbdist.ps.dense.block import HostedBlock
from nbdist.ps.dense.block_server import BlockServer, block_server_key
from nbdist.ps.dense.tensor import ServedTensor
from nbdist.ps.route import BUCKET_BYTES, Part, Route, ask
from nbdist.sharding import coordinator
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Slot

_NAMED = 12


class Servers:
    def __init__(self, job: JobState) -> None:
        self._job = job
        self._routes: dict[str, Route] = {}
        self._retired: list[Part] = []
        # The tensors pulled since the last update, and those pulled before it, in order.
        self._pulled: dict[ServedTensor, None] = {}
        self._expected: dict[ServedTensor, None] = {}

    @property
    def workers(self) -> list[str]:
        return sorted(self._routes)

    def parts(self, slot: Slot, placement: Served) -> list[Part]:
        """The blocks that ``slot`` is to have under the next plan."""
        key, parts = f"{slot.name}@{self._job.version + 1}", []
        for block in placement.blocks:
            worker = block.device.worker
            if worker not in self._routes:
                handle = ps.host(Device(worker), block_server_key(self._job.uid), BlockServer)
                self._routes[worker] = Route(handle)
            parts.append(Part(self._routes[worker], key, slot.name, block))
        return parts

    def retire(self, served: ServedTensor) -> None:
        self._retired += served.parts

    def keep(self, tensors: Iterable[ServedTensor]) -> None:
        """Drop the retired blocks, and leave the workers that hold none of ``tensors``."""
        retired, self._retired = _by_route(self._retired), []
        held = _by_route(part for served in tensors for part in served.parts)
        for worker, route in list(self._routes.items()):
            with contextlib.suppress(ps.ServerError):
                route.flush()
                if route in retired and comm.world().rank == 0:
                    route.handle.post(BlockServer.drop, [part.key for part in retired[route]])
            if route in held:
                route.layouts.clear()
                route.handle.holds = _list([part.name for part in held[route]], self._job.name)
            else:
                self._routes.pop(worker).handle.close()
        self._pulled, self._expected = {}, {}

    def prefetch(self, served: ServedTensor) -> None:
        """Start pulling ``served``, and all else that the last step read, in that step's order.

        Each bucket is answered as soon as its own blocks are updated.
        """
        placement = served.slot.placement
        if served.slot.info.kind == "dense" and getattr(placement, "module", None) is None:
            self._pulled[served] = None
        if served not in self._expected:
            return
        wanted, self._expected = [one for one in self._expected if one.needs_pull], {}
        bucket, size = [], 0
        for one in wanted:
            bucket.append(one)
            size += one.slot.info.nbytes
            if size >= BUCKET_BYTES or one is wanted[-1]:
                answers = iter(ask([pull for each in bucket for pull in each.pulls()]))
                for each in bucket:
                    each.coming = [next(answers) for _ in each.parts]
                bucket, size = [], 0

    def flush(self) -> None:
        for route in self._routes.values():
            route.flush()

    def commit(
        self, step: int, options: Sequence[unit.Options], due: Iterable[tuple[Part, int, float]]
    ) -> None:
        """A dead worker does not keep the others from their updates."""
        batches: dict[Route, list[tuple[str, int, float]]] = defaultdict(list)
        for part, group, factor in due:
            batches[part.route].append((part.key, group, factor))
        failure = None
        for route, batch in batches.items():
            try:
                route.flush()
                route.handle.post(BlockServer.commit, step, options, batch)
            except ps.ServerError as error:
                failure = error
        if failure is not None:
            raise failure
        if self._pulled:
            self._expected, self._pulled = self._pulled, {}

    def sync(self) -> None:
        """Wait until the workers have queued all that this trainer sent."""
        for reply in [route.sync() for route in self._routes.values()]:
            reply.result()

    def map_blocks(
        self, tensors: Iterable[ServedTensor], function: Callable[..., Any], args: Sequence[Any]
    ) -> list[Any]:
        self.flush()
        replies = [
            route.handle.call(BlockServer.map_blocks, [part.key for part in parts], function, args)
            for route, parts in _by_route(p for served in tensors for p in served.parts).items()
        ]
        return [reply.result() for reply in replies]

    def reset(self, tensors: Iterable[ServedTensor]) -> None:
        """*Together.* Let every commit that was sent take effect, and discard the rest."""
        parts = [part for served in tensors for part in served.parts]
        everyone, first = coordinator.everyone(), comm.world().rank == 0
        # A worker that is dead but not yet replaced is reported when it is next needed.
        for route in self._routes.values():
            with contextlib.suppress(ps.ServerError):
                route.sync().result()
        everyone.share(b"", "recovering")
        for route in self._routes.values() if first else ():
            with contextlib.suppress(ps.ServerError):
                route.handle.call(BlockServer.cancel_joint).result()
        everyone.share(b"", "recovering")
        for route, own in _by_route(parts).items():
            with contextlib.suppress(ps.ServerError):
                route.ask([(part.key, HostedBlock.reset) for part in own]).result()
        everyone.share(b"", "recovering")

    def close(self) -> None:
        while self._routes:
            self._routes.popitem()[1].handle.close()
        self._pulled, self._expected = {}, {}


def _by_route(parts: Iterable[Part]) -> dict[Route, list[Part]]:
    grouped: dict[Route, list[Part]] = {}
    for part in parts:
        grouped.setdefault(part.route, []).append(part)
    return grouped


def _list(names: Sequence[str], job: str) -> str:
    more = f" and {len(names) - _NAMED} more tensors" if len(names) > _NAMED else ""
    return f"{', '.join(names[:_NAMED])}{more} of job {job!r}"
