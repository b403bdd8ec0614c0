"""DDP's rule for buffers: a forward that follows training starts from trainer0's."""

import zlib
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nbdist import comm
from nbdist._torch import autograd, dynamo, tensors
from nbdist.job.buffer_edits import BufferEdits, Edits, StartedBuffers
from nbdist.traffic import Label

FlatBuffers = tuple[tuple[tuple[str, int], ...], Tensor]
"""The names and bytes of buffers of one dtype, and a copy of them end to end."""


@dataclass
class _Received:
    """Buffers of one dtype, with this trainer's values and trainer0's in one flat tensor each."""

    names: list[str]
    buffers: list[Tensor]
    versions: list[int]
    sizes: list[int]
    own: Tensor
    first: Tensor


class Buffers:
    """The buffers travel when a backward ends, and are applied when the next forward starts.

    So a forward never waits for them, and one trainer may evaluate alone.
    """

    def __init__(self, model: nn.Module) -> None:
        self._received: list[_Received] = []
        self._first: dict[str, Tensor] = {}
        self.sent: list[FlatBuffers] = []
        """Trainer0's values at the latest broadcast."""
        self._edits, self._backwards = BufferEdits(), 0
        self._comparable = False
        """Whether what has been received is from a backward, and has buffers that are read."""
        self.find(model)

    def find(self, model: nn.Module) -> None:
        with dynamo.originals(model):
            modules = list(model.named_modules())
        self._places = [
            (f"{prefix}.{name}".lstrip("."), autograd.own_buffers(module), name)
            for prefix, module in modules
            if not getattr(module, "_nbdist_table", False)
            for name in autograd.own_buffers(module).keys()  # noqa: SIM118 (TorchScript's is no dict)
        ]
        # Batch statistics are not read in training, and what is not saved is a constant or a cache.
        self._stateful = {
            f"{prefix}.{name}".lstrip(".")
            for prefix, module in modules
            if not hasattr(module, "track_running_stats")
            for name in tensors.persistent_buffers(module)
        }

    def have_changed(self) -> bool:
        """Whether a buffer that a forward may read differs from what trainer0 last sent."""
        now = self.named() if self._first else {}
        pairs = [(now[name].reshape(-1), old) for name, old in self._first.items() if name in now]
        return any(new.device != old.device or not torch.equal(new, old) for new, old in pairs)

    def named(self) -> dict[str, Tensor]:
        found = ((path, owner.get(name)) for path, owner, name in self._places)
        unique = {id(b): (path, b) for path, b in found if b is not None and b.numel()}
        return dict(unique.values())

    def signature(self) -> int:
        """Differs between trainers whose buffers differ in size, such as caches that grow."""
        shapes = [(tuple(b.shape), b.itemsize) for b in self.named().values()]
        return zlib.crc32(repr(shapes).encode())

    @torch.no_grad()
    def flattened(self) -> list[FlatBuffers]:
        return [(_sizes(named), _flat(list(named.values()))) for named in self._by_kind()]

    def _by_kind(self) -> list[dict[str, Tensor]]:
        kinds: dict[tuple[torch.dtype, torch.device], dict[str, Tensor]] = {}
        for name, buffer in self.named().items():
            kinds.setdefault((buffer.dtype, buffer.device), {})[name] = buffer
        return list(kinds.values())

    @torch.no_grad()
    def broadcast(self, phase: str, root: int = 0) -> None:
        """*Together.*"""
        group = comm.group(range(len(comm.world().workers.trainers)), "buffers")
        self._received, self._first, self._comparable = [], {}, False
        self.sent = []
        for named in self._by_kind() if group.size > 1 else ():
            buffers = list(named.values())
            own = _flat(buffers)
            first = torch.empty_like(own) if group.rank != root else own
            group.broadcast(first, root, Label("other", phase, nbytes := _sizes(named))).wait()
            self.sent.append((nbytes, first))
            if first.is_floating_point() and not self._stateful.isdisjoint(named):
                parts = zip(named, first.split([b.numel() for b in buffers]), strict=True)
                self._first |= {name: part for name, part in parts if name in self._stateful}
            comparable = phase == "backward" and not self._stateful.isdisjoint(named)
            self._comparable |= comparable
            if group.rank != root or comparable:
                versions = list(map(autograd.version, buffers))
                sizes = [buffer.numel() for buffer in buffers]
                self._received.append(_Received(list(named), buffers, versions, sizes, own, first))

    def forget(self) -> None:
        """Drop what has been received, and not applied."""
        self._received = []

    def were_set(self) -> bool:
        """Whether code has visibly set a buffer that a forward may read, since the backward."""
        now = self.named() if self._comparable and self._received else {}
        return any(
            now[name] is not buffer or autograd.version(buffer) != version
            for got in (self._received if now else ())
            for name, buffer, version in zip(got.names, got.buffers, got.versions, strict=True)
            if name in self._stateful and name in now
        )

    def report_edits(self) -> tuple[int, Edits]:
        return self._backwards + 1, {} if comm.world().rank else self._edits.report()

    def check_edits(self, report: tuple[int, Edits]) -> None:
        """Raise if a forward has started from other buffers than on trainer0, given its report."""
        self._backwards, first = report
        if comm.world().rank:
            self._edits.check(first)

    def forget_edits(self) -> None:
        self._edits, self._comparable = BufferEdits(), False

    @torch.no_grad()
    def apply(self, compare: bool = False) -> None:
        """A buffer that the user has set since stays. Through ``.data``, only values show it.

        With ``compare``, such buffers are compared with trainer0's when backward ends.
        """
        received, self._received = self._received, []
        current = self.named() if compare and self._comparable and received else {}
        started = []
        for got in received:
            parts = zip(got.buffers, got.versions, got.own.split(got.sizes), strict=True)
            # A buffer that is visibly changed stands as its old value, and is left out below.
            intact = [_is_intact(*part) for part in parts]
            pairs = zip(intact, got.buffers, got.own.split(got.sizes), strict=True)
            now = _flat([buffer if same else own for same, buffer, own in pairs])
            differ = now.view(torch.uint8) != got.own.view(torch.uint8)  # so NaN equals itself
            bytewise = differ.view(torch.uint8).split([size * now.itemsize for size in got.sizes])
            # The device decides, since reading these flags would make the host wait for it.
            changed = torch.stack(autograd.foreach_max(bytewise)).bool()
            if current and not self._stateful.isdisjoint(got.names):
                started.append(self._started(got, current, intact, now, changed))
            if got.first is got.own:
                continue
            rows = zip(
                intact, got.buffers, changed.unbind(), got.first.split(got.sizes), strict=True
            )
            for same, buffer, keep, first in rows:
                if same:
                    data = buffer.data
                    torch.where(keep, data, first.view(data.shape), out=data)
        if started:
            self._edits.add(self._backwards, started)

    def _started(
        self,
        got: _Received,
        current: dict[str, Tensor],
        intact: list[bool],
        now: Tensor,
        changed: Tensor,
    ) -> StartedBuffers:
        rows = zip(got.names, got.buffers, intact, strict=True)
        same = [alike and current.get(name) is buffer for name, buffer, alike in rows]
        found = {
            name: part if kept else current[name].reshape(-1).clone()
            for name, part, kept in zip(got.names, now.split(got.sizes), same, strict=True)
            if name in self._stateful and name in current
        }
        return StartedBuffers(got.names, found, got.first.split(got.sizes), same, changed)


def _is_intact(buffer: Tensor, version: int, own: Tensor) -> bool:
    alike = (buffer.device, buffer.dtype, buffer.numel()) == (own.device, own.dtype, own.numel())
    return alike and autograd.version(buffer) == version


def _sizes(named: dict[str, Tensor]) -> tuple[tuple[str, int], ...]:
    return tuple((name, buffer.nbytes) for name, buffer in named.items())


def _flat(parts: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in parts])
