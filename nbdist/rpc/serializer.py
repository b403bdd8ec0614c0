"""Pickling of users' values: code goes by value, and tensors go beside the pickle, uncopied."""

import io
import linecache
import marshal
import pickle
import sys
import types
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import cloudpickle

# A received tensor below this size gets memory of its own, which is aligned and can be resized.
_COPY_BELOW = 16 * 2**20


@dataclass(frozen=True)
class Packed:
    """Pickled values. They stay opaque on the way, so that the receiver chooses when to load."""

    stream: Any
    buffers: list[Any]

    @property
    def nbytes(self) -> int:
        return sum(memoryview(part).nbytes for part in (self.stream, *self.buffers))

    def unpickler(self) -> pickle.Unpickler:
        """Each ``load()`` gives the next value."""
        return pickle.Unpickler(io.BytesIO(self.stream), buffers=self.buffers)

    def load(self) -> Any:
        return self.unpickler().load()


class Packer(cloudpickle.Pickler):
    """Pickles values one after another; an object that several of them hold stays one object.

    A GPU tensor arrives on the receiver's own device if ``keep_on_gpu``, and otherwise on the CPU.
    """

    keep_on_gpu = False

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []
        self.sources: dict[str, list[str]] = {}
        super().__init__(self._file, protocol=5, buffer_callback=self._buffers.append)

    @property
    def nbytes(self) -> int:
        return self._file.tell() + sum(buffer.raw().nbytes for buffer in self._buffers)

    def packed(self) -> Packed:
        return Packed(pickle.PickleBuffer(self._file.getvalue()), list(self._buffers))

    def pack(self, value: Any) -> Packed:
        self.dump(value)
        return self.packed()

    def cell_name(self, filename: str) -> str:
        """What the receiver's tracebacks are to call the cell that was compiled as ``filename``."""
        return filename

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):
            entry = linecache.cache.get(obj.co_filename, ())
            if len(entry) == 4 and entry[1] is None:  # a cell: no file has its source
                obj = _renamed(obj, self.cell_name(obj.co_filename))
                self.sources[obj.co_filename] = entry[2]
            return marshal.loads, (marshal.dumps(obj),)  # cloudpickle would drop the file's name
        if (torch := sys.modules.get("torch")) and _is_dense(obj, torch):
            return self._reduce_tensor(obj, torch)
        return super().reducer_override(obj)

    def _reduce_tensor(self, tensor: Any, torch: Any) -> tuple[Any, ...]:
        flat = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
        flat = flat.as_strided((flat.numel(),), (1,))
        arguments = (
            pickle.PickleBuffer(flat.view(torch.uint8).numpy()),
            tensor.dtype,
            tuple(tensor.shape),
            type(tensor) is torch.nn.Parameter,
            tensor.requires_grad and tensor.is_leaf,
            self.keep_on_gpu and tensor.device.type != "cpu",
        )
        return _tensor, arguments, vars(tensor) or None, None, None, _set_attributes


def remember_sources(sources: Iterable[tuple[str, list[str]]]) -> None:
    """Let tracebacks, debuggers and `inspect` find the lines of cells that ran elsewhere."""
    for name, lines in sources:
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)


def _renamed(code: types.CodeType, filename: str) -> types.CodeType:
    inner = (_renamed(c, filename) if isinstance(c, types.CodeType) else c for c in code.co_consts)
    return code.replace(co_filename=filename, co_consts=tuple(inner))


def _is_dense(obj: Any, torch: Any) -> bool:
    return (
        type(obj) in (torch.Tensor, torch.nn.Parameter)
        and obj.layout == torch.strided
        and not (obj.is_meta or obj.is_quantized or obj.is_nested)
    )


def _tensor(
    data: Any, dtype: Any, shape: tuple[int, ...], parameter: bool, requires_grad: bool, gpu: bool
) -> Any:
    import torch

    view = memoryview(data)
    if view.nbytes == 0:
        tensor = torch.empty(shape, dtype=dtype)
    else:
        raw = torch.frombuffer(bytearray(view) if view.readonly else view, dtype=torch.uint8)
        if parameter or view.nbytes < _COPY_BELOW or raw.data_ptr() % 16:
            tensor = torch.empty(shape, dtype=dtype)
            tensor.view(-1).view(torch.uint8).copy_(raw)
        else:
            tensor = raw.view(dtype).view(shape).detach()
    if gpu:
        from nbdist import comm

        tensor = tensor.to(comm.world().device)
    if parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    vars(obj).update(attributes)
