"""Workers on other hosts. An agent on each one starts them, and they connect to the notebook."""

from nbdist.cluster.hosts.launcher import HostLauncher

__all__ = ["HostLauncher"]
