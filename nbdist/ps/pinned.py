"""Copies between GPUs and host memory, through pinned buffers and on copy streams.

The host never waits for an upload, and waits once for any number of downloads. Buffers come from
PyTorch's caching allocator for pinned memory, which reuses one only after its copy has finished.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from nbdist import comm, runtime


class _Streams(dict[Hashable, torch.cuda.Stream]):
    def on(self, device: torch.device, purpose: Hashable) -> torch.cuda.Stream:
        key = device, purpose
        return self[key] if key in self else self.setdefault(key, torch.cuda.Stream(device))


def upload(tensor: Tensor, device: torch.device, copy: bool = False) -> Tensor:
    """``tensor.to(device, copy=copy)``, where the current stream waits instead of the host."""
    if tensor.device == device and not copy:
        return tensor
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device, copy=copy)
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return _sparse(tensor, upload(tensor.indices(), device), upload(tensor.values(), device))
    buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    buffer.copy_(tensor)
    current = torch.cuda.current_stream(device)
    stream = runtime.state(_Streams).on(current.device, "upload")
    with torch.cuda.stream(stream):
        result = buffer.to(device, non_blocking=True)
    current.wait_stream(stream)
    result.record_stream(current)
    return result


class Download:
    """Copies to the host that are under way. Read their results only after `wait`."""

    def __init__(self) -> None:
        self._events: dict[torch.cuda.Stream, torch.cuda.Event] = {}

    @property
    def pending(self) -> bool:
        return bool(self._events)

    def copy(self, tensor: Tensor, overlap: bool = True) -> Tensor:
        """Start copying a dense tensor, unless it is on the CPU already.

        With ``overlap`` the current stream goes on meanwhile, so it must not change the tensor.
        """
        if not tensor.is_cuda:
            return tensor
        buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        stream = current = torch.cuda.current_stream(tensor.device)
        if overlap:
            stream = runtime.state(_Streams).on(tensor.device, current)
            stream.wait_stream(current)
            tensor.record_stream(stream)
        with torch.cuda.stream(stream):
            buffer.copy_(tensor.detach(), non_blocking=True)
        self._events[stream] = stream.record_event()
        return buffer

    def wait(self) -> None:
        for stream, event in list(self._events.items()):
            event.synchronize()
            self._events.pop(stream, None)


def download(*tensors: Tensor) -> list[Tensor]:
    """Dense ``tensors`` on the CPU, after one wait."""
    copies = Download()
    results = [copies.copy(tensor) for tensor in tensors]
    copies.wait()
    return results


def download_sparse(tensor: Tensor) -> Tensor:
    """A sparse tensor, coalesced and on the CPU."""
    tensor = tensor.coalesce()
    return (
        tensor if tensor.is_cpu else _sparse(tensor, *download(tensor.indices(), tensor.values()))
    )


def enter_serving_stream() -> None:
    """Set up a thread that serves other workers.

    On a trainer the default stream may be waiting for a collective, which a peer joins only once
    it has been served. So all serving threads share a stream of their own.
    """
    here = comm.world()
    if here.device.type == "cuda":
        torch.cuda.set_device(here.device)
        if here.rank is not None:
            torch.cuda.set_stream(runtime.state(_Streams).on(here.device, "serving"))


def _sparse(like: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, like.shape, is_coalesced=True, check_invariants=False
    )
