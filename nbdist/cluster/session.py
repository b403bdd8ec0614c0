"""The cluster that the magics use."""

from typing import TYPE_CHECKING

from nbdist.cluster.errors import ClusterError

if TYPE_CHECKING:
    from nbdist.cluster.core import Cluster

_current: "Cluster | None" = None


def current() -> "Cluster":
    """The cluster that ``%dist_init`` started."""
    if (cluster := running()) is None:
        raise ClusterError("No cluster is running. Start one with %dist_init.")
    return cluster


def running() -> "Cluster | None":
    return None if _current is None or _current.closed else _current


def make_current(cluster: "Cluster") -> None:
    global _current
    _current = cluster
