"""How a worker on another host reaches the notebook."""

import os
import sys
import threading
from datetime import timedelta

import torch.distributed as dist
import zmq

from nbdist.rpc import zmq_auth
from nbdist.worker.messages import Settings


def connect(settings: Settings, socket: "zmq.Socket[bytes]") -> dist.Store:
    """Secure the link's socket, and return the cluster's store."""
    assert settings.store is not None
    zmq_auth.prove(socket, settings.secret.encode())
    socket.ipv6 = "[" in settings.endpoint
    socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 30  # firewalls drop quiet connections
    events = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    threading.Thread(target=_exit_on, args=(events,), name="nbdist-cut", daemon=True).start()
    return dist.TCPStore(*settings.store, is_master=False, timeout=timedelta(minutes=5))


def _exit_on(events: "zmq.Socket[bytes]") -> None:
    """ZeroMQ would connect again, but messages may have been lost, and a cell would never end."""
    events.recv_multipart()
    print("The connection to the notebook was closed.", file=sys.stderr, flush=True)
    os._exit(1)
