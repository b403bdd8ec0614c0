"""Loops over keys and rows in host memory, compiled by Numba. They release the GIL.

Loading them takes most of a second, and the first time on a machine several, so a job without
tables never does.
"""

from typing import Any

from nbdist import comm

EMPTY, REMOVED = -1, -2
"""What a bucket of the hash index holds in place of a row's place."""


def __getattr__(name: str) -> Any:
    if name.startswith("_") or name == "loops":
        raise AttributeError(name)
    with comm.shield():  # A compiler that is stopped halfway does not recover.
        from nbdist.ps.tables.kernels import loops

    return globals().setdefault(name, getattr(loops, name))
