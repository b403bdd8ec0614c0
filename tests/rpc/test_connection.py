"""A TCP link reads nothing from a peer without the key."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbdist.rpc.connection import Link, unix_address


@pytest.fixture
def ends():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        with near, listener.accept()[0] as far:
            yield near, far


def greet(ends, near_key, far_key):
    near, far = map(Link, ends)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(near.authenticate, near_key, False)
        far.authenticate(far_key, True)
    return near, far


def test_the_wrong_key_is_refused(ends):
    with pytest.raises(PermissionError, match="secret"):
        greet(ends, b"guess", b"key")


def test_a_repeated_frame_is_refused(ends):
    near, far = greet(ends, b"key", b"key")
    near.send("commit")
    frame = ends[1].recv(4096, socket.MSG_PEEK)
    assert far.receive() == ("commit", [])
    ends[0].sendall(frame)
    with pytest.raises(PermissionError, match="changed"):
        far.receive()


def test_a_socket_can_be_in_a_deep_folder(tmp_path):
    path = tmp_path / ("deep" * 40) / "a.sock"
    path.parent.mkdir()
    with socket.socket(socket.AF_UNIX) as listener, unix_address(path) as address:
        listener.bind(address)
    assert path.is_socket()
