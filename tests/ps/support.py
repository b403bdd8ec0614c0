"""What the server tests share."""

import os
from contextlib import contextmanager


@contextmanager
def using(cluster, transport):
    """Objects hosted inside are reached over ``transport``."""
    cluster.call(lambda: os.environ.update(NBDIST_TRANSPORT=transport))
    try:
        yield
    finally:
        cluster.call(lambda: os.environ.pop("NBDIST_TRANSPORT", None))
