"""A group's operations on NCCL and on gloo. They call the backend directly, past the interposer."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nbdist._torch import comm as private
from nbdist.comm import channel, meter, rounds
from nbdist.comm.backend import GroupCall, Work
from nbdist.comm.channel import ChannelWork, Round
from nbdist.comm.communicator import CONNECT_TIMEOUT, Communicator, StreamPlace
from nbdist.comm.pending import Launched, track
from nbdist.runtime import state
from nbdist.runtime.deadlock import Wait
from nbdist.runtime.interrupts import shield
from nbdist.runtime.membership import world
from nbdist.runtime.waits import Describe, count_call

_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
Texts = dict[int, str]  # by peer


class _Backends(dict[tuple[Any, ...], "C10dBackend"]):
    pass


def backend(kind: str, members: tuple[str, ...]) -> "C10dBackend":
    """Groups of the same members share a communicator, since they keep one order anyway."""
    known = state(_Backends)
    found = known.get((kind, members))
    if found is None or found.lost:
        made = GlooBackend if kind == "gloo" else NcclBackend
        found = known[kind, members] = made(f"{kind}:{','.join(members)}", members)
    return found


def connect_everyone() -> None:
    """Sends and receives need a communicator, but only their two ends. They use that of all."""
    here = world()
    for kind in sorted({here.backend(on_gpu) for on_gpu in (False, True)} - {"channel"}):
        if len(here.trainers) > 1 and not (everyone := backend(kind, here.trainers)).backends:
            everyone.connect("connecting")


def forget(seconds: float) -> None:
    for one in state(_Backends).values():
        one.retire(seconds)
    state(_Backends).clear()


class C10dBackend(Communicator):
    """What NCCL and gloo have in common. It connects in its first collective."""

    on_host: bool
    device: torch.device

    def __init__(self, stream: str, members: tuple[str, ...]) -> None:
        here = world()
        super().__init__(stream, members, members.index(here.name))
        self._one_host = all(map(here.same_host, members))

    def allreduce(self, call: GroupCall, tensor: Tensor, op: str) -> Work:
        options = dist.AllreduceOptions()
        # Gloo would add booleans as bytes.
        options.reduceOp = dist.ReduceOp(
            _OPS["max" if (op, tensor.dtype) == ("sum", torch.bool) else op]
        )
        return self._collective(call, tensor, lambda b: b.allreduce([_real(tensor)], options))

    def broadcast(self, call: GroupCall, tensor: Tensor, root: int) -> Work:
        options = dist.BroadcastOptions()
        options.rootRank = root
        return self._collective(call, tensor, lambda b: b.broadcast([_bytes(tensor)], options))

    def allgather(self, call: GroupCall, whole: Tensor, own: Tensor, sizes: Sequence[int]) -> Work:
        raise NotImplementedError

    def reduce_scatter(
        self, call: GroupCall, own: Tensor, whole: Tensor, sizes: Sequence[int]
    ) -> Work:
        raise NotImplementedError

    def batch_isend_irecv(
        self, call: GroupCall, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor]
    ) -> Work:
        tag = zlib.crc32(call.channel.encode()) >> 1 if self.on_host else 0  # NCCL has no tags
        ends = [(i, False, t) for i, t in recvs.items()] + [(i, True, t) for i, t in sends.items()]
        places: list[StreamPlace] = []

        def describe() -> list[Wait]:
            return [
                Wait("a send" if sending else "a receive", (self.members[peer],), *place[:2])
                for (peer, sending, _), place in zip(ends, places, strict=True)
            ]

        def launch(backend: Any) -> Any:
            return private.send_and_receive(
                backend, [(peer, sending, _bytes(tensor)) for peer, sending, tensor in ends], tag
            )

        with shield(), self.launching:
            self.check_usable("A transfer")
            for peer, sending, tensor in ends:
                stream = self.pair_stream(peer, sending, tag)
                places.append(StreamPlace(stream, count_call(stream), (peer,)))
                self.compare_sizes(places[-1], sending, tensor.nbytes, exact=True)
            launched = self._prepare(call, places, describe, transfer=True)
            if self._one_host:
                return self._launch(launched, places, launch)
            told, expected = (
                {i: f"a transfer of {t.nbytes} bytes" for i, t in side.items()}
                for side in (sends, recvs)
            )
            return self._launch_checked(launched, places, launch, f"{tag}", told, expected)

    def _collective(
        self,
        call: GroupCall,
        whole: Tensor,
        launch: Callable[[Any], Any],
        then: Callable[[], object] | None = None,
    ) -> Work:
        signature = f"{call.signature} on {call.channel!r}"
        if not self.backends:
            self.connect(signature)
        if not whole.numel():  # gloo would return without its peers, and so hide a missing call
            launch, then = self._launch_nothing, None
        # An interrupt must not leave a call announced but not launched, or launched but untracked.
        with shield(), self.launching:
            self.check_usable(signature)
            place = self.announce(signature)
            launched = self._prepare(
                call, [place], lambda: [Wait(signature, self.members, *place[:2])], then=then
            )
            if self._one_host:
                return self._launch(launched, [place], launch)
            # Any difference shows between two neighbours, but gloo needs every member to see it.
            after, before = ([(self.me + step) % len(self.members)] for step in (1, -1))
            told, expected = (
                dict.fromkeys(self.others if self.on_host else peers, signature)
                for peers in (after, before)
            )
            return self._launch_checked(launched, [place], launch, "all", told, expected)

    def _launch_nothing(self, backend: Any) -> Any:
        return backend.allreduce([torch.zeros(1, device=self.device)], dist.AllreduceOptions())

    def _prepare(
        self,
        call: GroupCall,
        places: Sequence[StreamPlace],
        describe: Describe,
        transfer: bool = False,
        then: Callable[[], object] | None = None,
    ) -> Launched:
        return Launched(
            None, describe, self.on_host, self, call.entry, self.matched(*places), transfer,
            opaque=transfer and self.on_host, then=then,
        )  # fmt: skip

    def _launch(
        self, launched: Launched, places: Sequence[StreamPlace], launch: Callable[[Any], Any]
    ) -> Launched:
        with self.calling(launched.describe, places, timed=False):
            launched.work = launch(self.backends[self.device.type])
        track(launched)
        if launched.entry is not None:
            meter.add(launched.entry)
        return launched

    def _launch_checked(
        self,
        launched: Launched,
        places: Sequence[StreamPlace],
        launch: Callable[[Any], Any],
        topic: str,
        told: Texts,
        expected: Texts,
    ) -> Work:
        """Hosts share no memory for the checker, so their members compare calls over a channel.

        A mismatch would end a process on gloo, which therefore launches only afterwards. NCCL
        launches now, on the caller's stream, and a mismatch is raised once it is known.
        """

        def compare() -> Iterator[Round]:
            inbox = [(peer, bytearray()) for peer in expected]
            yield [(peer, text.encode()) for peer, text in told.items()], inbox
            for peer, theirs in inbox:
                if theirs.decode() != expected[peer]:
                    me, other = self.members[self.me], self.members[peer]
                    self.refuse(
                        f"{me} called {expected[peer]}, but {other} called {theirs.decode()}."
                    )
            if self.on_host:
                with self.launching:
                    self.check_usable("A collective")
                    self._launch(launched, places, launch)

        if not self.on_host:
            self._launch(launched, places, launch)
        checks = channel.named(f"check/{self.stream}/{topic}", self.members)
        check = ChannelWork(checks, "check", compare(), launched.describe)
        return _Checked(checks.submit(check, None), launched)


class _Checked:
    def __init__(self, check: ChannelWork, launched: Launched) -> None:
        self._check, self._launched = check, launched

    def wait(self) -> None:
        if self._launched.on_host or self._check.ended:
            self._check.wait()
        self._launched.wait()

    def done(self) -> bool:
        return self._check.done() and (self._check.error is not None or self._launched.done())


class NcclBackend(C10dBackend):
    on_host = False

    def __init__(self, stream: str, members: tuple[str, ...]) -> None:
        super().__init__(stream, members)
        self.device = world().device

    def build(self, store: dist.Store) -> dict[str, Any]:
        return {"cuda": private.nccl_backend(store, self.me, len(self.members), world().timeout)}

    def allgather(self, call: GroupCall, whole: Tensor, own: Tensor, sizes: Sequence[int]) -> Work:
        def launch(nccl: Any) -> Any:
            if len(set(sizes)) == 1:
                return private.all_gather_flat(nccl, _bytes(whole), _bytes(own))
            pieces = _bytes(whole).split([size * own.itemsize for size in sizes])
            return nccl.allgather([list(pieces)], [_bytes(own)])

        return self._collective(call, whole, launch)

    def reduce_scatter(
        self, call: GroupCall, own: Tensor, whole: Tensor, sizes: Sequence[int]
    ) -> Work:
        def launch(nccl: Any) -> Any:
            if len(set(sizes)) == 1:
                return private.reduce_scatter_flat(nccl, _real(own), _real(whole))
            return nccl.reduce_scatter([_real(own)], [list(_real(whole).split(list(sizes)))])

        return self._collective(call, whole, launch)


class GlooBackend(C10dBackend):
    """Gloo's own all-gather needs equal pieces, and its reduce-scatter is a whole all-reduce.

    So both are an all-to-all, which sends each piece once, in a single round.
    """

    on_host, device = True, torch.device("cpu")

    def build(self, store: dist.Store) -> dict[str, Any]:
        gloo = dist.ProcessGroupGloo(store, self.me, len(self.members), CONNECT_TIMEOUT)
        private.set_timeout([gloo], world().timeout)
        return {"cpu": gloo}

    def allreduce(self, call: GroupCall, tensor: Tensor, op: str) -> Work:
        if len(self.members) > 2 or tensor.nbytes > rounds.SEGMENT_BYTES:
            return super().allreduce(call, tensor, op)
        theirs = torch.empty_like(tensor)  # one round, where gloo's ring takes four
        operands = (tensor, theirs) if self.me == 0 else (theirs, tensor)
        return self._swap(
            call, tensor, theirs, tensor, lambda: rounds.REDUCTIONS[op](*operands, out=tensor)
        )

    def allgather(self, call: GroupCall, whole: Tensor, own: Tensor, sizes: Sequence[int]) -> Work:
        count = len(sizes)
        if count > 2:
            copies = torch.cat([own] * count)
            return self._all_to_all(call, whole, whole, sizes, copies, [own.numel()] * count)
        pieces = whole.split_with_sizes(sizes)
        work = self._swap(call, whole, pieces[1 - self.me], own)
        if own.data_ptr() != pieces[self.me].data_ptr():
            pieces[self.me].copy_(own)
        return work

    def reduce_scatter(
        self, call: GroupCall, own: Tensor, whole: Tensor, sizes: Sequence[int]
    ) -> Work:
        count = len(sizes)
        if count == 2:
            mine, other = (whole.split_with_sizes(sizes)[i] for i in (self.me, 1 - self.me))
            return self._swap(call, whole, own, other, lambda: own.add_(mine))
        parts = own.new_empty(count, own.numel())

        def add() -> None:
            torch.add(parts[0], parts[1], out=own)
            for part in parts[2:]:
                own.add_(part)

        return self._all_to_all(
            call, whole, parts.view(-1), [own.numel()] * count, whole, sizes, add
        )

    def _swap(
        self,
        call: GroupCall,
        whole: Tensor,
        into: Tensor,
        sent: Tensor,
        then: Callable[[], object] | None = None,
    ) -> Work:
        """Of two members, each sends to the other."""
        received, given = ([0, t.numel()] if self.me == 0 else [t.numel(), 0] for t in (into, sent))
        return self._all_to_all(call, whole, into, received, sent, given, then)

    def _all_to_all(
        self,
        call: GroupCall,
        whole: Tensor,
        into: Tensor,
        received: Sequence[int],
        sent: Tensor,
        given: Sequence[int],
        then: Callable[[], object] | None = None,
    ) -> Work:
        splits = ([size * sent.itemsize for size in side] for side in (received, given))
        arguments = _bytes(into), _bytes(sent), *splits, dist.AllToAllOptions()
        return self._collective(call, whole, lambda gloo: gloo.alltoall_base(*arguments), then)


def _bytes(tensor: Tensor) -> Tensor:
    """For what is only copied, since NCCL and gloo lack some dtypes."""
    return tensor.view(torch.uint8) if tensor.numel() else tensor.new_empty(0, dtype=torch.uint8)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
