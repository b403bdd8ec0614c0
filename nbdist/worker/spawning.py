"""Letting code from cells reach processes that are spawned, such as a DataLoader's."""

import multiprocessing
import sys
import types
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any

from nbdist.rpc.serializer import Packed, Packer


def install(folder: str) -> None:
    """Pickle cells' classes and functions by value for a new process, which can't import them."""
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign,assignment]
    # Sockets for passing descriptors go where they are removed even if this process is killed.
    multiprocessing.current_process()._config["tempdir"] = folder  # type: ignore[attr-defined]


class _ByValue(Packer):
    def __init__(self) -> None:
        super().__init__()
        self.classes: list[type] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj.__module__ == "__main__":
            self.classes.append(obj)
        return super().reducer_override(obj)


def _reduce(pickler: ForkingPickler, obj: Any) -> Any:
    if (
        isinstance(obj, type | types.FunctionType)
        and obj.__module__ == "__main__"
        and get_spawning_popen() is not None
    ):
        packer = _ByValue()
        packer.dump(obj)
        packed = packer.pack(list(packer.classes))
        return _adopt, (bytes(packed.stream), [bytes(buffer) for buffer in packed.buffers])
    return NotImplemented


def _adopt(stream: bytes, buffers: list[bytes]) -> Any:
    unpickler = Packed(stream, list(map(bytearray, buffers))).unpickler()
    obj = unpickler.load()
    for cls in unpickler.load():  # instances go back to the parent by the name of their class
        setattr(sys.modules["__main__"], cls.__name__, cls)
    return obj
