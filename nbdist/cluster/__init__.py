"""The notebook's side: launching workers, running cells on them, and recovering from failures."""

from nbdist.cluster.core import Cluster
from nbdist.cluster.errors import BusyError, ClusterError, WorkerError
from nbdist.cluster.run import Run
from nbdist.cluster.session import current

__all__ = ["BusyError", "Cluster", "ClusterError", "Run", "WorkerError", "current"]
