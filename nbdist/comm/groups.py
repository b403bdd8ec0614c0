"""nbdist's own groups. `torch.distributed` doesn't know them, so a user's code can't disturb them.

GPU tensors go through NCCL where every trainer has a GPU of its own. Other tensors go by way of
host memory: through the channel on one host, and through gloo between hosts. Servers are in no
process group, so their groups use the channel, as do all control messages.
"""

import pickle
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from nbdist.comm import c10d, channel, meter, rounds, spans
from nbdist.comm.backend import Backend, GroupCall, Work, Works
from nbdist.comm.channel import ChannelWork
from nbdist.comm.channel_backend import ChannelBackend
from nbdist.runtime import doorbell, state, step_timer
from nbdist.runtime.deadlock import Wait
from nbdist.runtime.membership import world
from nbdist.runtime.waits import count_call
from nbdist.traffic import Label
from nbdist.traffic.links import BYTE_MODELS

# A copy that a backend works on, and the tensor to which its result goes.
Copies = list[tuple[Tensor, Tensor | None]]


class _Groups(dict[tuple[Any, ...], "Group"]):
    exchanges = 0


def group(members: Sequence[int | str], channel: str = "default", served: bool = False) -> "Group":
    """The group of these trainer ranks or worker names, which must include this worker.

    Groups that differ in ``channel`` have independent shares. Trainers must launch the tensor
    operations of all groups in one order, as NCCL demands. Pass ``served`` if a member takes part
    from a background thread: such a group uses the channel, and waiting in it is never a deadlock.
    """
    known, key = state(_Groups), (tuple(members), channel, served)
    if key not in known:
        names = tuple(f"trainer{one}" if isinstance(one, int) else one for one in members)
        known[key] = known.setdefault((names, channel, served), Group(names, channel, served))
    return known[key]


def exchanges() -> int:
    """How many blocking exchanges with other workers (`Group.share`) this worker has made."""
    return state(_Groups).exchanges


def forget() -> None:
    state(_Groups).clear()


class Group:
    """Operations are asynchronous, and run in the order of their calls. It outlives recoveries.

    ``label`` says what the meter records; None is for control messages, which it leaves out.
    """

    def __init__(self, members: tuple[str, ...], channel: str, served: bool) -> None:
        self._world = here = world()
        if unknown := [name for name in members if name not in here.devices]:
            raise ValueError(f"There is no worker {unknown[0]!r}, only {', '.join(here.devices)}.")
        if here.name not in members or len(set(members)) < len(members):
            raise ValueError(f"A group must hold {here.name}, and nobody twice: got {members}.")
        self.members, self.size, self.rank = members, len(members), members.index(here.name)
        self._name, self._served = channel, served
        self._stream = f"{channel}:{','.join(members)}"
        self._channel_backend = ChannelBackend(self._stream, members, self.rank, served)

    def __repr__(self) -> str:
        return f"Group({self._stream})"

    def backend_name(self, device: torch.device) -> str:
        """What carries this group's tensors on ``device``: "nccl", "gloo" or "channel"."""
        return self._kinds[device.type == "cuda"]

    def connect(self) -> None:
        """Wait for all members. It is never needed: connections open on first use."""
        self.share(b"", "connecting")

    def all_reduce(self, tensor: Tensor, label: Label | None, op: str = "sum") -> Work:
        """Replace ``tensor`` with the members' sum, max or min."""
        if op not in rounds.REDUCTIONS:
            raise ValueError(f"op is {op!r}; it must be 'sum', 'max' or 'min'.")
        if self.size == 1:
            return Works()
        backend, copies = self._backend(tensor), Copies()
        call = self._call("all_reduce", f"({op})", tensor, label)
        flat = _flat(tensor, backend, copies, written=True)
        return _copied(spans.launch("all_reduce", label, backend.allreduce, call, flat, op), copies)

    def broadcast(self, tensor: Tensor, root: int, label: Label | None) -> Work:
        """Replace ``tensor`` with that of the member at position ``root``."""
        if not 0 <= root < self.size:
            raise ValueError(f"root is {root}, but the group has {self.size} members.")
        if self.size == 1:
            return Works()
        backend, copies = self._backend(tensor), Copies()
        call = self._call("broadcast", f" from {root}", tensor, label, root)
        flat = _flat(tensor, backend, copies, read=self.rank == root, written=self.rank != root)
        work = spans.launch("broadcast", label, backend.broadcast, call, flat, root)
        return _copied(work, copies)

    def all_gather(
        self, out: Tensor, own: Tensor, sizes: Sequence[int], label: Label | None
    ) -> Work:
        """Fill ``out`` with each member's ``own``, of ``sizes`` elements, one after another."""
        split = self._check_pieces("all_gather", out, own, sizes := tuple(sizes))
        if self.size == 1:
            out.data.copy_(own.data.reshape(out.shape))
            return Works()
        backend, copies = self._backend(out), Copies()
        call = self._call("all_gather", split, out, label)
        whole = _flat(out, backend, copies, read=False, written=True)
        piece = _flat(own, backend, copies)
        work = spans.launch("all_gather", label, backend.allgather, call, whole, piece, sizes)
        return _copied(work, copies)

    def reduce_scatter(
        self, own: Tensor, whole: Tensor, sizes: Sequence[int], label: Label | None
    ) -> Work:
        """Fill ``own`` with this member's piece of the sum of ``whole``, which is left as it is."""
        split = self._check_pieces("reduce_scatter", whole, own, sizes := tuple(sizes))
        if self.size == 1:
            own.data.copy_(whole.data.reshape(own.shape))
            return Works()
        backend, copies = self._backend(whole), Copies()
        call = self._call("reduce_scatter", split, whole, label)
        piece = _flat(own, backend, copies, read=False, written=True)
        source = _flat(whole, backend, copies)
        work = spans.launch(
            "reduce_scatter", label, backend.reduce_scatter, call, piece, source, sizes
        )
        return _copied(work, copies)

    def exchange(
        self, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor], label: Label | None
    ) -> Work:
        """Send to and receive from the members at these positions, in one batch. No others call.

        The meter records what this member receives. Under NCCL, the two ends of a transfer must
        both be on a GPU or both on the CPU.
        """
        sends, recvs = dict(sends), dict(recvs)
        if outside := [i for i in (*sends, *recvs) if not 0 <= i < self.size]:
            raise ValueError(f"There is no member {outside[0]} in a group of {self.size}.")
        if self.rank in sends or self.rank in recvs:
            own = recvs.pop(self.rank)
            own.data.copy_(sends.pop(self.rank).data.reshape(own.shape))
        works = Works()
        for kind in sorted(set(self._kinds)):
            out = {i: t for i, t in sends.items() if self._kinds[t.is_cuda] == kind}
            into = {i: t for i, t in recvs.items() if self._kinds[t.is_cuda] == kind}
            if out or into:
                works.append(self._transfer(kind, out, into, label))
        return works

    def share(
        self, data: bytes, what: str, ring: Callable[[], float] | None = None, serves: bool = False
    ) -> list[bytes]:
        """Return every member's ``data``. It blocks, and overtakes the tensor operations.

        While it waits it may ``ring`` the others' `doorbell`, or answer its own if it ``serves``.
        """
        if self.size == 1:
            return [data]
        state(_Groups).exchanges += 1
        stream, result = f"control/{self._stream}", list[bytes]()
        control, number = channel.named(stream, self.members), count_call(stream)

        def describe() -> list[Wait]:
            # A share pairs with any other share, so only a missing call can hold it up.
            peers = (name for name in self.members if name != self._world.name)
            return [Wait(what, (peer,), stream, number, served=self._served) for peer in peers]

        plan = rounds.share(self.rank, self.size, data, result)
        work = ChannelWork(control, "share", plan, describe, meanwhile=ring)
        if serves:
            work.describe = doorbell.serving(describe)
            work.meanwhile = partial(doorbell.answer, describe)
        began = time.perf_counter()
        with spans.span("agree", what):
            control.run(work)
        if step_timer.trains():
            meter.waited_to_agree(time.perf_counter() - began)
        return result

    def share_object(
        self, value: Any, what: str, ring: Callable[[], float] | None = None
    ) -> list[Any]:
        """Return a copy of every member's ``value``."""
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        return [pickle.loads(one) for one in self.share(data, what, ring)]

    @cached_property
    def _kinds(self) -> tuple[str, str]:
        """The backends of CPU and of GPU tensors."""
        if self._served or not set(self.members) <= set(self._world.trainers):
            return "channel", "channel"
        return self._world.backend(on_gpu=False), self._world.backend(on_gpu=True)

    def _backend(self, tensor: Tensor) -> Backend:
        if (kind := self._kinds[tensor.is_cuda]) == "channel":
            return self._channel_backend
        return c10d.backend(kind, self.members)

    def _call(
        self, op: str, how: str, tensor: Tensor, label: Label | None, root: int = 0
    ) -> GroupCall:
        entry = None
        if label is not None:
            model = BYTE_MODELS[self._kinds[tensor.is_cuda]]
            entry = meter.entry(
                meter.MeteredCollective(
                    op, self.members, self.rank, tensor.device, label, root, model
                )
            )
        signature = f"{op}{how} of {tensor.numel()} {str(tensor.dtype)[6:]}"
        return GroupCall(signature, self._name, entry)

    def _transfer(
        self, kind: str, sends: dict[int, Tensor], recvs: dict[int, Tensor], label: Label | None
    ) -> Work:
        backend: Backend = self._channel_backend
        if kind != "channel":
            backend = c10d.backend(kind, self._world.trainers)
        entry, copies = None, Copies()
        if label is not None and recvs:
            device = next(iter(recvs.values())).device
            received = tuple((i, tensor.nbytes) for i, tensor in recvs.items())
            entry = meter.entry(meter.Received(self.members, self.rank, device, label, received))
        out, into = (
            {
                backend.members.index(self.members[i]): _flat(t, backend, copies, read, not read)
                for i, t in side.items()
            }
            for side, read in ((sends, True), (recvs, False))
        )
        call = GroupCall("exchange", self._stream, entry)
        work = spans.launch("exchange", label, backend.batch_isend_irecv, call, out, into)
        return _copied(work, copies)

    def _check_pieces(self, op: str, whole: Tensor, own: Tensor, sizes: tuple[int, ...]) -> str:
        """Check the arguments of ``op``, and return a short name for the split."""
        if len(sizes) != self.size or (whole.numel(), own.numel()) != (
            sum(sizes),
            sizes[self.rank],
        ):
            raise ValueError(
                f"{op} among {self.size} members got sizes {list(sizes)}, but the whole has "
                f"{whole.numel()} elements and member {self.rank}'s piece {own.numel()}."
            )
        if whole.dtype != own.dtype:
            raise ValueError(f"{op} got a whole of {whole.dtype} and a piece of {own.dtype}.")
        return f"(split {zlib.crc32(repr(sizes).encode()):08x})"


def _flat(
    tensor: Tensor, backend: Backend, copies: Copies, read: bool = True, written: bool = False
) -> Tensor:
    """``tensor`` as ``backend`` needs it. If that takes a copy, it is noted in ``copies``."""
    data = tensor.data
    if data.layout != torch.strided or data.is_meta:
        raise TypeError(f"Only dense tensors can be sent; got {data.layout} on {data.device}.")
    plain = data.is_contiguous() and not (data.is_conj() or data.is_neg())
    if plain and data.device == backend.device:
        if data.numel() and not data.data_ptr():
            raise TypeError(f"This {type(tensor).__name__} has no memory to send or receive into.")
        return data if data.stride() == (1,) else data.as_strided((data.numel(),), (1,))
    pinned = data.is_cuda and backend.device.type == "cpu"
    with torch.inference_mode(False):
        copy = torch.empty(data.shape, dtype=data.dtype, device=backend.device, pin_memory=pinned)
    if read:
        copy.copy_(data)
    copies.append((copy, data if written else None))
    return copy.view(-1)


def _copied(work: Work, copies: Copies) -> Work:
    return _CopiedWork(work, copies) if copies else work


class _CopiedWork:
    """Copies results to their tensors, on the stream that waits, which may not be the caller's."""

    def __init__(self, work: Work, copies: Copies) -> None:
        self._work, self._copies, self.done = work, copies, work.done
        devices = {t.device for pair in copies for t in pair if t is not None and t.is_cuda}
        self._events = {one: torch.cuda.current_stream(one).record_event() for one in devices}

    def wait(self) -> None:
        self._work.wait()
        streams = {device: torch.cuda.current_stream(device) for device in self._events}
        for device, event in self._events.items():
            streams[device].wait_event(event)
        while self._copies:
            copy, target = self._copies.pop()
            if copy.is_cuda:  # it is freed now, while the stream that made it may run ahead
                copy.record_stream(streams[copy.device])
            if target is not None:
                target.copy_(copy)
        self._events = {device: stream.record_event() for device, stream in streams.items()}
