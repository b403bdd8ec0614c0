"""Asks the processor for rows ahead of their use, so that their cache misses overlap."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

_ROWS_AHEAD = 8
_CACHE_LINE = 64


@intrinsic
def _prefetch(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        read, keep_close, data = word(0), word(3), word(1)
        builder.call(hint, [builder.inttoptr(args[0], pointer), read, keep_close, data])

    return types.void(types.int64), emit


@njit(inline="always")
def look_ahead(rows: Any, places: Any, i: int) -> None:
    """For a loop that is about to use ``rows[places[i]]``."""
    if i + _ROWS_AHEAD < len(places):
        start = np.int64(rows.ctypes.data) + places[i + _ROWS_AHEAD] * rows.strides[0]
        for offset in range(0, rows.strides[0], _CACHE_LINE):
            _prefetch(start + offset)  # type: ignore[call-arg]
