"""Parameter servers. Any worker can host objects, and any other can call them with tensors."""

from nbdist.ps.client import Handle, Reply, Tag, held_by, host
from nbdist.ps.errors import RemoteError, ServerError
from nbdist.ps.server import caller, start_server, wait_for

__all__ = [
    "Handle",
    "RemoteError",
    "Reply",
    "ServerError",
    "Tag",
    "caller",
    "held_by",
    "host",
    "start_server",
    "wait_for",
]
