"""nbdist's own groups. `torch.distributed` doesn't know them, so a user's code can't disturb them.

GPU tensors go through NCCL where every trainer has a GPU of its own. Everything else goes through
a `Channel`, by way of host memory.
"""

import pickle
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from nbdist.comm import meter, rounds
from nbdist.comm.channel import Channel, Finished, Operation, Round, Work
from nbdist.comm.nccl import Communicator
from nbdist.comm.wire import Listener
from nbdist.runtime.deadlock import Wait
from nbdist.runtime.interrupts import check_aborted
from nbdist.runtime.membership import world
from nbdist.runtime.waits import count_call
from nbdist.traffic import Label

_FINISHED = Finished()
_groups: dict[tuple[Any, ...], "Group"] = {}
_lock = threading.RLock()
_listener: Listener | None = None


def group(members: Sequence[int | str], channel: str = "default", served: bool = False) -> "Group":
    """The group of these trainer ranks or worker names, which must include this worker.

    Groups that differ in ``channel`` are independent. Pass ``served`` if a member takes part from
    a background thread: such a group never uses NCCL, and waiting in it is never a deadlock.
    """
    key = (tuple(members), channel, served)
    if key not in _groups:
        names = tuple(f"trainer{one}" if isinstance(one, int) else one for one in members)
        with _lock:
            if (names, channel, served) not in _groups:
                _groups[names, channel, served] = Group(names, channel, served)
            _groups[key] = _groups[names, channel, served]
    return _groups[key]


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
        self._served = served
        self._stream = f"{channel}:{','.join(members)}"
        self._control_stream = f"control/{self._stream}"
        self._channels: dict[str, Channel] = {}
        self._communicator: Communicator | None = None

    def __repr__(self) -> str:
        return f"Group({self._stream})"

    def connect(self) -> None:
        """Wait for all members. It is never needed: connections open on first use."""
        self.share(b"", "connecting")

    def blocks(self, tensor: Tensor) -> bool:
        """Whether a collective on ``tensor`` waits for the others to start, as on NCCL at first."""
        connected = self._communicator is not None and self._communicator.connected
        return self.size > 1 and self._uses_nccl(tensor) and not connected

    def all_reduce(self, tensor: Tensor, label: Label | None, op: str = "sum") -> Work:
        """Replace ``tensor`` with the members' sum, max or min."""
        if op not in rounds.REDUCTIONS:
            raise ValueError(f"op is {op!r}; it must be 'sum', 'max' or 'min'.")
        if self.size == 1:
            return _FINISHED
        signature = f"all_reduce({op}) of {tensor.numel()} {_name(tensor.dtype)}"
        entry = self._entry("all_reduce", label, tensor)
        if self._uses_nccl(tensor):
            return self._met().all_reduce(tensor, op, self._call(signature), entry)
        data, then = _on_host(tensor, read=True, written=True)
        plan = rounds.all_reduce(self.rank, self.size, data, rounds.REDUCTIONS[op], self._scratch)
        return self._submit(signature, plan, entry, then, data.nbytes if self.size == 2 else None)

    def broadcast(self, tensor: Tensor, root: int, label: Label | None) -> Work:
        """Replace ``tensor`` with that of the member at position ``root``."""
        if not 0 <= root < self.size:
            raise ValueError(f"root is {root}, but the group has {self.size} members.")
        if self.size == 1:
            return _FINISHED
        signature = f"broadcast from {root} of {tensor.numel()} {_name(tensor.dtype)}"
        entry = self._entry("broadcast", label, tensor, root)
        if self._uses_nccl(tensor):
            return self._met().broadcast(tensor, root, self._call(signature), entry)
        data, then = _on_host(tensor, read=self.rank == root, written=self.rank != root)
        plan = rounds.broadcast(self.rank, self.size, data, root)
        return self._submit(signature, plan, entry, then, data.nbytes if self.size < 4 else None)

    def all_gather(
        self, out: Tensor, own: Tensor, sizes: Sequence[int], label: Label | None
    ) -> Work:
        """Fill ``out`` with each member's ``own``, of ``sizes`` elements, one after another."""
        signature = self._piecewise("all_gather", out, own, sizes)
        if self.size == 1:
            out.data.copy_(own.data.reshape(out.shape))
            return _FINISHED
        entry = self._entry("all_gather", label, out)
        if self._uses_nccl(out):
            return self._met().all_gather(out, own, sizes, self._call(signature), entry)
        whole, then = _on_host(out, read=False, written=True)
        plan = rounds.all_gather(self.rank, whole, _on_host(own)[0], tuple(sizes))
        return self._submit(signature, plan, entry, then, self._pair_bytes(out, own))

    def reduce_scatter(
        self, own: Tensor, whole: Tensor, sizes: Sequence[int], label: Label | None
    ) -> Work:
        """Fill ``own`` with this member's piece of the sum of ``whole``, which is left as it is."""
        signature = self._piecewise("reduce_scatter", whole, own, sizes)
        if self.size == 1:
            own.data.copy_(whole.data.reshape(own.shape))
            return _FINISHED
        entry = self._entry("reduce_scatter", label, whole)
        if self._uses_nccl(whole):
            return self._met().reduce_scatter(own, whole, sizes, self._call(signature), entry)
        piece, then = _on_host(own, read=False, written=True)
        source = _on_host(whole)[0]
        plan = rounds.reduce_scatter(self.rank, piece, source, tuple(sizes), self._scratch)
        return self._submit(signature, plan, entry, then, whole.nbytes if self.size == 2 else None)

    def exchange(
        self, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor], label: Label | None
    ) -> Work:
        """Send to and receive from the members at these positions; no others take part.

        The meter records what this member receives. Under NCCL, the two ends of a transfer must
        both be on a GPU or both on the CPU.
        """
        sends, recvs = dict(sends), dict(recvs)
        if outside := [i for i in (*sends, *recvs) if not 0 <= i < self.size]:
            raise ValueError(f"There is no member {outside[0]} in a group of {self.size}.")
        if self.rank in sends or self.rank in recvs:
            own = recvs.pop(self.rank)
            own.data.copy_(sends.pop(self.rank).data.reshape(own.shape))
        works: list[Work] = []
        for nccl in (True, False):
            out = {i: t for i, t in sends.items() if self._uses_nccl(t) == nccl}
            into = {i: t for i, t in recvs.items() if self._uses_nccl(t) == nccl}
            if out or into:
                works.append(self._transfer(out, into, label, nccl))
        return works[0] if len(works) == 1 else _All(works)

    def share(self, data: bytes, what: str) -> list[bytes]:
        """Return every member's ``data``. It blocks, and overtakes the tensor operations."""
        if self.size == 1:
            return [data]
        result: list[bytes] = []
        channel, number = self._channel(self._control_stream), count_call(self._control_stream)

        def describe() -> list[Wait]:
            # A share pairs with any other share, so only a missing call can hold it up.
            peers = (name for name in self.members if name != self._world.name)
            stream, served = self._control_stream, self._served
            return [Wait(what, (peer,), stream, number, served=served) for peer in peers]

        plan = rounds.share(self.rank, self.size, data, result)
        channel.run(Operation(channel, "share", plan, describe))
        return result

    def share_object(self, value: Any, what: str) -> list[Any]:
        """Return a copy of every member's ``value``."""
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        return [pickle.loads(one) for one in self.share(data, what)]

    def disconnect(self) -> None:
        channels, self._channels = self._channels, {}
        for channel in channels.values():
            channel.close()
        self._communicator = None

    def _transfer(
        self, sends: dict[int, Tensor], recvs: dict[int, Tensor], label: Label | None, nccl: bool
    ) -> Work:
        stream, me = f"{'gpu/' * nccl}{self._stream}", self.rank
        ends = [("a send", i, f"{stream}/{me}>{i}") for i in sends]
        ends += [("a receive", i, f"{stream}/{i}>{me}") for i in recvs]
        communicator = self._met({*sends, *recvs}) if nccl else None
        numbers = [count_call(pair) for _, _, pair in ends]

        def describe() -> list[Wait]:
            return [
                Wait(what, (self.members[i],), pair, number, served=self._served)
                for (what, i, pair), number in zip(ends, numbers, strict=True)
            ]

        entry = None
        if label is not None and recvs:
            device = next(iter(recvs.values())).device
            received = tuple((i, tensor.nbytes) for i, tensor in recvs.items())
            entry = meter.entry(meter.Received(self.members, me, device, label, received))
        if communicator is not None:
            return communicator.exchange(sends, recvs, describe, entry)
        staged = {i: _on_host(t, read=False, written=True) for i, t in recvs.items()}
        plan = rounds.exchange(
            {i: _on_host(tensor)[0] for i, tensor in sends.items()},
            {i: data for i, (data, _) in staged.items()},
        )
        copies = [copy for _, copy in staged.values() if copy is not None]
        then = (lambda: [copy() for copy in copies]) if copies else None
        channel = self._channel(self._stream)
        operation = Operation(channel, "exchange", plan, describe, entry, then)
        return channel.submit(operation, sum(tensor.nbytes for tensor in recvs.values()))

    def _piecewise(self, op: str, whole: Tensor, own: Tensor, sizes: Sequence[int]) -> str:
        """Check the arguments of ``op``, and return its signature."""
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
        split = zlib.crc32(repr(tuple(sizes)).encode())
        return f"{op} of {whole.numel()} {_name(whole.dtype)}, split {split:08x}"

    def _pair_bytes(self, whole: Tensor, own: Tensor) -> int | None:
        return whole.nbytes - own.nbytes if self.size == 2 else None

    def _entry(
        self, op: str, label: Label | None, tensor: Tensor, root: int = 0
    ) -> meter.Entry | None:
        if label is None:
            return None
        backend = "nccl" if self._uses_nccl(tensor) else "nbdist"
        call = meter.Collective(op, self.members, self.rank, tensor.device, label, root, backend)
        return meter.entry(call)

    def _call(self, signature: str) -> Callable[[], list[Wait]]:
        """Count a collective call, and return what describes waiting for it."""
        number = count_call(self._stream)
        return lambda: [Wait(signature, self.members, self._stream, number, served=self._served)]

    def _submit(
        self,
        signature: str,
        plan: Iterator[Round],
        entry: meter.Entry | None,
        then: Callable[[], object] | None,
        last_bytes: int | None,
    ) -> Work:
        channel = self._channel(self._stream)
        operation = Operation(channel, signature, plan, self._call(signature), entry, then)
        return channel.submit(operation, last_bytes)

    def _channel(self, stream: str) -> Channel:
        if stream not in self._channels:
            with _lock:
                check_aborted("A collective")
                assert _listener is not None
                self._channels.setdefault(stream, Channel(_listener, stream, self.members))
        return self._channels[stream]

    @cached_property
    def _scratch(self) -> rounds.Scratch:
        return rounds.Scratch()

    @cached_property
    def _nccl_possible(self) -> bool:
        trainers_only = all(name.startswith("trainer") for name in self.members)
        return trainers_only and not self._served and self._world.nccl

    def _uses_nccl(self, tensor: Tensor) -> bool:
        return tensor.is_cuda and self._nccl_possible

    def _met(self, partners: set[int] | None = None) -> Communicator:
        """The communicator, once the other members, or these ``partners``, are about to use it."""
        check_aborted("A collective")
        if self._communicator is None:
            self._communicator = Communicator(self._world, self._stream, self.rank, self.size)
        own = self._communicator
        if partners is None and not own.connected:
            group(self.members, f"nccl/{self._stream}").share(b"", "connecting to NCCL")
            own.connected = True
        elif partners and (new := partners - own.partners):
            nothing = {i: torch.empty(0, device="cpu") for i in new}
            group(self.members, f"nccl/{self._stream}").exchange(nothing, nothing, None).wait()
            own.partners |= new
        return own


class _All:
    def __init__(self, works: list[Work]) -> None:
        self._works = works

    def wait(self) -> None:
        for work in self._works:
            work.wait()

    def done(self) -> bool:
        return all(work.done() for work in self._works)


def _name(dtype: torch.dtype) -> str:
    return str(dtype)[6:]


def _on_host(
    tensor: Tensor, read: bool = True, written: bool = False
) -> tuple[Tensor, Callable[[], object] | None]:
    """Return ``tensor`` flat and in host memory, and what copies it back if that took a copy."""
    data = tensor.data
    if data.layout != torch.strided or data.is_meta:
        raise TypeError(f"Only dense tensors can be sent; got {data.layout} on {data.device}.")
    if data.is_cpu and data.is_contiguous() and not (data.is_conj() or data.is_neg()):
        if data.numel() and not data.data_ptr():
            raise TypeError(f"This {type(tensor).__name__} has no memory to send or receive into.")
        return data if data.dim() == 1 else data.view(-1), None
    with torch.inference_mode(False):
        host = torch.empty(data.shape, dtype=data.dtype, device="cpu", pin_memory=data.is_cuda)
    if read:
        host.copy_(data)
    return host.view(-1), partial(data.copy_, host) if written else None


def open_all(listener: Listener) -> None:
    global _listener
    _listener = listener


def disconnect_all(forget: bool = False) -> None:
    with _lock:
        for one in set(_groups.values()):
            one.disconnect()
        if forget:
            _groups.clear()
