"""The cluster that the magics use."""

from typing import TYPE_CHECKING

from nbdist import runtime
from nbdist.cluster.errors import ClusterError

if TYPE_CHECKING:
    from nbdist.cluster.core import Cluster


class _Magics:
    cluster: "Cluster | None" = None


def current() -> "Cluster":
    """The cluster that ``%dist_init`` started."""
    if (cluster := running()) is None:
        raise ClusterError("No cluster is running. Start one with %dist_init.")
    return cluster


def running() -> "Cluster | None":
    cluster = runtime.state(_Magics).cluster
    return None if cluster is None or cluster.closed else cluster


def make_current(cluster: "Cluster") -> None:
    runtime.state(_Magics).cluster = cluster
