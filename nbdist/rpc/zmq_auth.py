"""CurveZMQ between hosts. Both ends' keys come from one secret, so each proves that it knows it."""

import hmac
import threading

import zmq
from zmq.utils import z85

from nbdist.runtime import network

_ZAP = "inproc://zeromq.zap.01"


def _keys(secret: bytes, role: str) -> tuple[bytes, bytes]:
    """The public and the private key."""
    if not zmq.has("curve"):
        raise ValueError("This pyzmq was built without encryption. Install its wheel from PyPI.")
    private = z85.encode(network.derive(secret, f"curve {role}"))
    return zmq.curve_public(private), private


def prove(socket: "zmq.Socket[bytes]", secret: bytes) -> None:
    """Prepare a socket that will connect to an `Authenticator`."""
    socket.curve_serverkey = _keys(secret, "notebook")[0]
    socket.curve_publickey, socket.curve_secretkey = _keys(secret, "host")


class Authenticator:
    """Lets only those who know ``secret`` connect to a socket. Make it before binding that.

    A context can have only one.
    """

    def __init__(self, socket: "zmq.Socket[bytes]", secret: bytes) -> None:
        self._allowed = z85.decode(_keys(secret, "host")[0])
        socket.curve_publickey, socket.curve_secretkey = _keys(secret, "notebook")
        socket.curve_server, socket.zap_domain = True, b"nbdist"
        self._requests = socket.context.socket(zmq.REP)
        self._requests.bind(_ZAP)
        self._open = True
        self._thread = threading.Thread(target=self._judge, name="nbdist-zmq-auth", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._open = False
        self._thread.join()
        self._requests.close(linger=0)

    def _judge(self) -> None:
        """Answer ZeroMQ's authentication requests (its RFC 27)."""
        while self._open:
            if self._requests.poll(200):
                version, number, _, _, _, mechanism, *keys = self._requests.recv_multipart()
                known = mechanism == b"CURVE" and hmac.compare_digest(keys[0], self._allowed)
                verdict = b"200" if known else b"400"
                self._requests.send_multipart([version, number, verdict, b"", b"", b""])
