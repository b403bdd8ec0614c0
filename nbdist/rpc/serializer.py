"""The serializer of objects that hold tensors: code goes by value, and tensors beside the pickle.

A `Packer` gives the tensors as buffers of bytes, uncopied. `split` gives the tensors themselves,
for a caller that has its own way to send them, or needs them in an autograd graph.
"""

import io
import linecache
import marshal
import pickle
import sys
import types
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbdist.rpc.definitions import Arrival, DefinitionPickler, DefinitionUnpickler

# A received tensor below this size gets memory of its own, which is aligned and can be resized.
_COPY_BELOW = 16 * 2**20
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, tuple, list, dict})


@dataclass(frozen=True)
class Packed:
    """Pickled values. They stay opaque on the way, so that the receiver chooses when to load."""

    stream: Any
    buffers: list[Any]

    @property
    def nbytes(self) -> int:
        return sum(memoryview(part).nbytes for part in (self.stream, *self.buffers))

    def unpickler(self, arrival: Arrival = "message") -> pickle.Unpickler:
        """Each ``load()`` gives the next value."""
        return DefinitionUnpickler(io.BytesIO(self.stream), arrival, buffers=self.buffers)

    def load(self, arrival: Arrival = "message") -> Any:
        return self.unpickler(arrival).load()


class Packer(DefinitionPickler):
    """Pickles values one after another; an object that several of them hold stays one object.

    A GPU tensor arrives on the receiver's own device if ``keep_on_gpu``, and otherwise on the CPU.
    With ``in_band``, buffers are copied into the pickle.
    """

    keep_on_gpu = False

    def __init__(self, in_band: bool = False) -> None:
        self._file = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []
        self.sources: dict[str, list[str]] = {}
        super().__init__(self._file, 5, None if in_band else self._buffers.append)

    @property
    def nbytes(self) -> int:
        return self._file.tell() + sum(buffer.raw().nbytes for buffer in self._buffers)

    def packed(self) -> Packed:
        return Packed(pickle.PickleBuffer(self._file.getvalue()), list(self._buffers))

    def pack(self, value: Any) -> Packed:
        self.dump(value)
        return self.packed()

    def dumps(self, value: Any) -> bytes:
        """The pickle alone, which is all there is with ``in_band``."""
        self.dump(value)
        return self._file.getvalue()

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
        # Only an object of torch's shows that it is loaded: another thread may be importing it.
        from_torch = type(obj).__module__ in ("torch", "torch.nn.parameter")
        if from_torch and _is_dense(obj, torch := sys.modules["torch"]):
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


def dumps(value: Any) -> bytes:
    return Packer(in_band=True).dumps(value)


def loads(data: bytes, arrival: Arrival = "message") -> Any:
    return DefinitionUnpickler(io.BytesIO(data), arrival).load()


def split(value: Any, emptied: Iterable[Any] = ()) -> tuple[bytes, list[Any]]:
    """The pickle of ``value`` without its tensors, and those, each once and as they are.

    The containers in ``emptied`` arrive empty.
    """
    splitter = ObjectSplitter(emptied)
    return splitter.dumps(value), splitter.tensors


def split_message(value: Any) -> tuple[bytes, list[Any]]:
    """Like `split`, but it takes tensors only out of tuples, lists and dicts, dense and detached.

    Other objects are pickled whole, so that they arrive as they were, in memory of their own.
    """
    splitter = _MessageSplitter(file := io.BytesIO())
    splitter.dump(value)
    return file.getvalue(), splitter.tensors


def join(stream: bytes, tensors: Sequence[Any]) -> Any:
    """The inverse of `split` and `split_message`."""
    return ObjectJoiner(stream, tensors).load()


class ObjectSplitter(Packer):
    """``shared`` has, by their ids, numbers for objects of which the receiver has a twin."""

    def __init__(self, emptied: Iterable[Any] = (), shared: Mapping[int, int] = {}) -> None:
        super().__init__(in_band=True)
        self.tensors: list[Any] = []
        self.seen: dict[int, Any] = {}
        """By their ids, the objects that went by value: not shared ones, or importable code."""
        self._numbers: dict[int, int] = {}
        self._emptied, self._tensor = set(map(id, emptied)), sys.modules["torch"].Tensor
        self._shared = shared

    def persistent_id(self, obj: Any) -> int | str | None:
        if id(obj) in self._shared:
            return str(self._shared[id(obj)])
        if not isinstance(obj, type | types.FunctionType):
            self.seen[id(obj)] = obj
        if not isinstance(obj, self._tensor):
            return None
        if self._numbers.setdefault(id(obj), len(self.tensors)) == len(self.tensors):
            self.tensors.append(obj)
        return self._numbers[id(obj)]

    def reducer_override(self, obj: Any) -> Any:
        reduced = (type(obj), ()) if id(obj) in self._emptied else super().reducer_override(obj)
        is_code = isinstance(obj, type | types.FunctionType)
        if is_code and reduced is not NotImplemented and obj.__module__ != "builtins":
            self.seen[id(obj)] = obj
        return reduced


class _MessageSplitter(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.tensors: list[Any] = []
        self._torch = sys.modules["torch"]

    def persistent_id(self, obj: Any) -> int | tuple[Any, ...] | bytes | None:
        """A dense tensor's number, a sparse one's parts, or another object's pickle."""
        if type(obj) in _PLAIN:
            return None
        torch = self._torch
        if isinstance(obj, torch.Tensor) and obj.layout is torch.strided:
            plain = type(obj) is torch.Tensor and not obj.requires_grad
            self.tensors.append(obj if plain else obj.detach())
            return len(self.tensors) - 1
        if isinstance(obj, torch.Tensor) and obj.is_sparse:
            obj = obj.detach().coalesce()
            return obj.indices(), obj.values(), tuple(obj.shape)
        packer = Packer(in_band=True)
        packer.keep_on_gpu = True
        return packer.dumps(obj)


class ObjectJoiner(DefinitionUnpickler):
    def __init__(
        self,
        stream: bytes,
        tensors: Sequence[Any],
        arrival: Arrival = "message",
        shared: Mapping[int, Any] = {},
    ) -> None:
        super().__init__(io.BytesIO(stream), arrival)
        self._tensors, self._shared = tensors, shared

    def persistent_load(self, pid: int | str | tuple[Any, ...] | bytes) -> Any:
        if isinstance(pid, int):
            return self._tensors[pid]
        if isinstance(pid, str):
            return self._shared[int(pid)]
        if isinstance(pid, bytes):
            return loads(pid, "visit")
        torch = sys.modules["torch"]
        return torch.sparse_coo_tensor(*pid, is_coalesced=True, check_invariants=False)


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
        from nbdist.runtime.membership import world

        tensor = tensor.to(world().device)
    if parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    vars(obj).update(attributes)
