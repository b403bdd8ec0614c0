"""DDP's rule for buffers: a forward that follows training starts from trainer0's."""

import zlib
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nbdist import comm
from nbdist._torch import autograd, dynamo, tensors
from nbdist.traffic import Label


@dataclass
class _Received:
    """Buffers of one dtype, with this trainer's values and trainer0's in one flat tensor each."""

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
    def broadcast(self, phase: str, root: int = 0) -> None:
        """*Together.*"""
        group = comm.group(range(len(comm.world().workers.trainers)), "buffers")
        kinds: dict[tuple[torch.dtype, torch.device], dict[str, Tensor]] = {}
        for name, buffer in self.named().items() if group.size > 1 else ():
            kinds.setdefault((buffer.dtype, buffer.device), {})[name] = buffer
        self._received, self._first = [], {}
        for named in kinds.values():
            buffers = list(named.values())
            own = _flat(buffers)
            first = torch.empty_like(own) if group.rank != root else own
            label = Label("other", phase, tuple((name, b.nbytes) for name, b in named.items()))
            group.broadcast(first, root, label).wait()
            if first.is_floating_point() and not self._stateful.isdisjoint(named):
                parts = zip(named, first.split([b.numel() for b in buffers]), strict=True)
                self._first |= {name: part for name, part in parts if name in self._stateful}
            if group.rank != root:
                versions = list(map(autograd.version, buffers))
                sizes = [buffer.numel() for buffer in buffers]
                self._received.append(_Received(buffers, versions, sizes, own, first))

    def forget(self) -> None:
        """Drop what has been received, and not applied."""
        self._received = []

    @torch.no_grad()
    def apply(self) -> None:
        """A buffer that the user has set since stays. Through ``.data``, only values show it."""
        received, self._received = self._received, []
        for got in received:
            parts = zip(got.buffers, got.versions, got.own.split(got.sizes), strict=True)
            # A buffer that is visibly changed stands as its old value, and is left out below.
            intact = [_is_intact(*part) for part in parts]
            pairs = zip(intact, got.buffers, got.own.split(got.sizes), strict=True)
            now = _flat([buffer if same else own for same, buffer, own in pairs])
            differ = now.view(torch.uint8) != got.own.view(torch.uint8)  # so NaN equals itself
            bytewise = differ.view(torch.uint8).split([size * now.itemsize for size in got.sizes])
            # The device decides, since reading these flags would make the host wait for it.
            changed = torch.stack(autograd.foreach_max(bytewise)).bool().unbind()
            rows = zip(intact, got.buffers, changed, got.first.split(got.sizes), strict=True)
            for same, buffer, keep, first in rows:
                if same:
                    data = buffer.data
                    torch.where(keep, data, first.view(data.shape), out=data)


def _is_intact(buffer: Tensor, version: int, own: Tensor) -> bool:
    alike = (buffer.device, buffer.dtype, buffer.numel()) == (own.device, own.dtype, own.numel())
    return alike and autograd.version(buffer) == version


def _flat(parts: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in parts])
