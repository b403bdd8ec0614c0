"""The collectives, as rounds of messages between members. `traffic.links` counts their bytes.

Tensors here are flat, contiguous and on the CPU. Each element is reduced on one member and then
copied (two members add the same two numbers), so all members end with the same bits.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from nbdist.comm.channel import Round
from nbdist.traffic.links import tree_parent

Reduce = Callable[..., Tensor]
REDUCTIONS: dict[str, Reduce] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
# Reductions go in pieces of this size, which stay in the cache and bound the scratch memory.
SEGMENT_BYTES = 1 << 20
# Up to this many members send their share straight to each other.
_DIRECT_MEMBERS = 8

# Tensor.numpy() refuses bfloat16, and forbids resizing the storage ever after.
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200
_NOTHING = memoryview(bytearray())


def raw(tensor: Tensor) -> memoryview:
    """The tensor's bytes, for as long as the caller keeps the tensor."""
    size = tensor.nbytes
    return _memory_at(tensor.data_ptr(), size, _WRITABLE) if size else _NOTHING


class Scratch:
    """Two segments to receive into. A group runs one operation at a time, so all share them."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self._segments = torch.empty(2, SEGMENT_BYTES, dtype=torch.uint8, device="cpu")
        self.take = lru_cache(64)(self._take)  # a step asks for the same few views again and again

    def _take(self, index: int, count: int, dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):
            return self._segments[index, : count * dtype.itemsize].view(dtype)


def all_reduce(me: int, n: int, data: Tensor, reduce: Reduce, scratch: Scratch) -> Iterator[Round]:
    after, before = (me + 1) % n, (me - 1) % n
    if n == 2 and data.nbytes <= SEGMENT_BYTES:
        theirs = scratch.take(0, data.numel(), data.dtype)
        yield [(after, raw(data))], [(before, raw(theirs))]
        reduce(*((data, theirs) if me == 0 else (theirs, data)), out=data)
        return
    for window in data.split(n * (SEGMENT_BYTES // data.itemsize)):
        chunks = window.tensor_split(n)
        for hop in range(1, n):
            chunk = chunks[(me - hop - 1) % n]
            theirs = scratch.take(0, chunk.numel(), data.dtype)
            yield [(after, raw(chunks[(me - hop) % n]))], [(before, raw(theirs))]
            reduce(chunk, theirs, out=chunk)
        yield from _circulate(me, [raw(chunk) for chunk in chunks])


def all_gather(me: int, out: Tensor, own: Tensor, sizes: Sequence[int]) -> Iterator[Round]:
    whole, ends = raw(out), [0, *accumulate(size * out.itemsize for size in sizes)]
    pieces = [whole[ends[i] : ends[i + 1]] for i in range(len(sizes))]
    if own.nbytes and own.data_ptr() != out.data_ptr() + ends[me]:
        pieces[me][:] = raw(own)
    yield from _circulate(me, pieces)


def _circulate(me: int, pieces: Sequence[memoryview]) -> Iterator[Round]:
    n = len(pieces)
    for hop in range(n - 1):
        yield [((me + 1) % n, pieces[(me - hop) % n])], [((me - 1) % n, pieces[(me - hop - 1) % n])]


def reduce_scatter(
    me: int, own: Tensor, whole: Tensor, sizes: Sequence[int], scratch: Scratch
) -> Iterator[Round]:
    n, pieces, length = len(sizes), whole.split(list(sizes)), SEGMENT_BYTES // whole.itemsize
    for start in range(0, max(*sizes, 1), length):
        partial = pieces[(me - 1) % n][start : start + length]
        for hop in range(1, n):
            mine = pieces[(me - hop - 1) % n][start : start + length]
            theirs = scratch.take(hop % 2, mine.numel(), whole.dtype)
            yield [((me + 1) % n, raw(partial))], [((me - 1) % n, raw(theirs))]
            partial = own[start : start + length] if hop == n - 1 else theirs
            torch.add(theirs, mine, out=partial)


def broadcast(me: int, n: int, data: Tensor, root: int) -> Iterator[Round]:
    if me != root:
        yield [], [(tree_parent(me, n, root), raw(data))]
    if children := [i for i in range(n) if i != root and tree_parent(i, n, root) == me]:
        yield [(child, raw(data)) for child in children], []


def exchange(sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor]) -> Iterator[Round]:
    yield [(i, raw(t)) for i, t in sends.items()], [(i, raw(t)) for i, t in recvs.items()]


def share(me: int, n: int, data: bytes, result: list[bytes]) -> Iterator[Round]:
    if n <= _DIRECT_MEMBERS:
        inbox = [(i, bytearray()) for i in range(n) if i != me]
        yield [(i, data) for i, _ in inbox], inbox
        result.extend(bytes(message) for _, message in inbox)
        result.insert(me, data)
        return
    known = [data]  # from this member onwards; each round doubles it (Bruck's algorithm)
    while (reach := len(known)) < n:
        passed, message = known[: n - reach], bytearray()
        lengths = struct.Struct(f"<{len(passed)}Q")
        packed = b"".join([lengths.pack(*map(len, passed)), *passed])
        yield [((me - reach) % n, packed)], [((me + reach) % n, message)]
        ends = list(accumulate(lengths.unpack_from(message), initial=lengths.size))
        known += [bytes(message[ends[i] : ends[i + 1]]) for i in range(len(passed))]
    result.extend(known[(i - me) % n] for i in range(n))
