"""A private group's operations on GPU tensors, through NCCL."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nbdist._torch import comm as private
from nbdist.comm import meter
from nbdist.comm.pending import Launched, track
from nbdist.runtime.interrupts import check_aborted
from nbdist.runtime.membership import World, world
from nbdist.runtime.waits import Describe, blocked_on

Copies = list[tuple[Tensor, Tensor]]
_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
# Every NCCL backend in use, those of users' groups too.
nccl_backends: list[Any] = []
# The latest call of `protect`: an event on the GPU's stream, and its arguments.
_protected: tuple[Any, float, Callable[[], None] | None] | None = None


def protect(seconds: float = 10, spoiled: Callable[[], None] | None = None) -> None:
    """Have an abort first wait for the collectives that the GPU's stream has been given so far.

    The host runs ahead of the GPU, so an update may be queued behind a reduction that an abort
    would cut short. If that takes over ``seconds``, it is cut short, and ``spoiled`` is called.
    """
    global _protected
    if nccl_backends and not torch.cuda.is_current_stream_capturing():
        _protected = torch.cuda.current_stream(world().device).record_event(), seconds, spoiled


def abort_all() -> None:
    """End every NCCL kernel that waits for a peer, which frees a host that waits for the GPU."""
    global _protected
    if _protected is not None:
        (event, seconds, spoiled), _protected = _protected, None
        deadline = time.monotonic() + seconds
        while not event.query() and time.monotonic() < deadline:
            time.sleep(0.005)
        if spoiled is not None and not event.query():
            spoiled()
    doomed, nccl_backends[:] = list(nccl_backends), []
    private.abort_nccl(doomed)


class StreamWork:
    """Waiting only orders the current stream after the operation; the host goes on."""

    def __init__(self, works: list[Any], copies: Copies) -> None:
        self._works, self._copies = works, copies

    def wait(self) -> None:
        check_aborted("A collective")
        for work in self._works:
            work.wait()
        while self._copies:
            target, result = self._copies.pop()
            target.copy_(result.view(target.shape))

    def done(self) -> bool:
        return all(work.is_completed() for work in self._works)


class Communicator:
    """Calls the backend directly, so the interposer doesn't see it. It lasts for one epoch."""

    def __init__(self, here: World, stream: str, rank: int, size: int) -> None:
        store = dist.PrefixStore(f"nbdist/{here.epoch}/nccl/{stream}", here.store)
        self._backend = private.nccl_backend(store, rank, size)
        self._device, self._rank = here.device, rank
        # NCCL connects in a group's or a pair's first call, which can't be aborted. So the members
        # meet on the host first, and these say who has.
        self.connected = False
        self.partners: set[int] = set()
        nccl_backends.append(self._backend)

    def all_reduce(
        self, tensor: Tensor, op: str, describe: Describe, entry: meter.Entry | None
    ) -> StreamWork:
        copies: Copies = []
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(_OPS[op])
        data = _real(self._flat(tensor, copies))
        return self._launch(
            lambda: [self._backend.allreduce([data], options)], describe, entry, copies
        )

    def broadcast(
        self, tensor: Tensor, root: int, describe: Describe, entry: meter.Entry | None
    ) -> StreamWork:
        copies: Copies = []
        options = dist.BroadcastOptions()
        options.rootRank = root
        data = self._bytes(tensor, copies)
        return self._launch(
            lambda: [self._backend.broadcast([data], options)], describe, entry, copies
        )

    def all_gather(
        self,
        out: Tensor,
        own: Tensor,
        sizes: Sequence[int],
        describe: Describe,
        entry: meter.Entry | None,
    ) -> StreamWork:
        copies: Copies = []
        whole, piece = self._bytes(out, copies), self._bytes(own)
        sizes = [size * out.itemsize for size in sizes]

        def call() -> list[Any]:
            if len(set(sizes)) == 1:
                return [private.all_gather_flat(self._backend, whole, piece)]
            return [self._backend.allgather([list(whole.split(list(sizes)))], [piece])]

        return self._launch(call, describe, entry, copies)

    def reduce_scatter(
        self,
        own: Tensor,
        whole: Tensor,
        sizes: Sequence[int],
        describe: Describe,
        entry: meter.Entry | None,
    ) -> StreamWork:
        copies: Copies = []
        piece, source = _real(self._flat(own, copies)), _real(self._flat(whole))

        def call() -> list[Any]:
            if len(set(sizes)) == 1:
                return [private.reduce_scatter_flat(self._backend, piece, source)]
            return [self._backend.reduce_scatter([piece], [list(source.split(list(sizes)))])]

        return self._launch(call, describe, entry, copies)

    def exchange(
        self,
        sends: Mapping[int, Tensor],
        recvs: Mapping[int, Tensor],
        describe: Describe,
        entry: meter.Entry | None,
    ) -> StreamWork:
        copies: Copies = []

        def call() -> list[Any]:
            # Each pair has a communicator and a stream of its own, made on first use by both ends
            # together. Taking pairs in one order, with the lower end sending first, can't deadlock.
            works = []
            for peer in sorted({*sends, *recvs}):
                for sending in (self._rank < peer, self._rank > peer):
                    if sending and peer in sends:
                        works.append(self._backend.send([self._bytes(sends[peer])], peer, 0))
                    elif not sending and peer in recvs:
                        works.append(
                            self._backend.recv([self._bytes(recvs[peer], copies)], peer, 0)
                        )
            return works

        return self._launch(call, describe, entry, copies)

    def _flat(self, tensor: Tensor, copies: Copies | None = None) -> Tensor:
        """``tensor`` as NCCL needs it. If that takes a copy of a result, note it in ``copies``."""
        data = tensor.data
        flat = data.to(self._device).contiguous().view(-1)
        if copies is not None and flat.data_ptr() != data.data_ptr():
            copies.append((data, flat))
        return flat

    def _bytes(self, tensor: Tensor, copies: Copies | None = None) -> Tensor:
        """For what is only copied, since NCCL lacks some dtypes."""
        return self._flat(tensor, copies).view(torch.uint8)

    def _launch(
        self,
        call: Callable[[], list[Any]],
        describe: Describe,
        entry: meter.Entry | None,
        copies: Copies,
    ) -> StreamWork:
        with blocked_on(describe):
            works = call()
        for work in works:
            track(Launched(work, describe, on_host=False))
        if entry is not None:
            meter.add(entry)
        return StreamWork(works, copies)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
