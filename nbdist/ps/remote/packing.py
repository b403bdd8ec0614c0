"""Take the tensors out of any object, so that they travel as tensors and keep their gradients."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
from torch import Tensor


def pack(value: Any, emptied: Sequence[Any] = ()) -> tuple[bytes, list[Tensor]]:
    """The rest of ``value``, pickled, and its distinct tensors. ``emptied`` arrive empty."""
    found: dict[int, tuple[int, Tensor]] = {}

    def number(one: Any) -> int | None:
        return found.setdefault(id(one), (len(found), one))[0] if isinstance(one, Tensor) else None

    file = io.BytesIO()
    _Pickler(file, number, set(map(id, emptied))).dump(value)
    return file.getvalue(), [tensor for _, tensor in found.values()]


def unpack(data: bytes, tensors: Sequence[Tensor]) -> Any:
    return _Unpickler(io.BytesIO(data), tensors).load()


class _Pickler(cloudpickle.Pickler):
    def __init__(
        self, file: io.BytesIO, number: Callable[[Any], int | None], emptied: set[int]
    ) -> None:
        self._number, self._emptied = number, emptied
        super().__init__(file)

    def persistent_id(self, value: Any) -> int | None:
        return self._number(value)

    def reducer_override(self, value: Any) -> Any:
        return (type(value), ()) if id(value) in self._emptied else super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        super().__init__(file)

    def persistent_load(self, number: int) -> Tensor:
        return self._tensors[number]
