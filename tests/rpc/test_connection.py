"""A listener admits only peers that know the secret, and each of their messages only once."""

import os
import queue
import socket

import pytest

from nbdist.rpc.connection import Listener, dial
from nbdist.rpc.framing import IncomingFrame, OutgoingFrame


@pytest.fixture
def admitted():
    return queue.Queue()


@pytest.fixture
def folder(tmp_path):
    (deep := tmp_path / ("deep" * 40)).mkdir()  # too long for a socket's address
    return deep


@pytest.fixture
def listener(admitted, folder):
    one = Listener("127.0.0.1", b"key", lambda *arrival: admitted.put(arrival), folder)
    yield one
    one.close()


def is_turned_away(sock):
    sock.settimeout(60)
    with sock:
        try:
            return sock.recv(1) == b""
        except ConnectionResetError:
            return True


def recorded_hello(card):
    """The bytes with which a genuine peer would dial ``card``."""
    with socket.create_server(("127.0.0.1", 0)) as recorder:
        dial({**card, "port": recorder.getsockname()[1]}, b"key", "hello").close()
        with recorder.accept()[0] as sock, sock.makefile("rb") as file:
            return file.read()


@pytest.mark.parametrize("local", [False, True])
def test_the_wrong_key_is_refused(listener, admitted, folder, local):
    near = dial(listener.card, b"guess", "hello", folder if local else None)
    assert is_turned_away(near.socket)
    assert admitted.empty()


def test_an_old_card_is_refused(listener, admitted):
    card = listener.card
    listener.renew()
    assert is_turned_away(dial(card, b"key", "hello").socket)
    assert admitted.empty()


def test_a_repeated_hello_is_refused(listener, admitted):
    hello, address = recorded_hello(listener.card), ("127.0.0.1", listener.card["port"])
    with socket.create_connection(address) as first:
        first.sendall(hello)
        admitted.get(timeout=60)[0].close()
    second = socket.create_connection(address)
    second.sendall(hello)
    assert is_turned_away(second)
    assert admitted.empty()


def test_a_listener_without_the_key_is_not_believed(listener):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        near = dial({**listener.card, "port": mock.getsockname()[1]}, b"key", "hello")
        with mock.accept()[0] as sock, near.socket:
            sock.recv(32, socket.MSG_WAITALL)
            sock.sendall(sock.recv(4096))  # the dialler's own signed frame
            with pytest.raises(PermissionError, match="secret"):
                near.receive()


@pytest.mark.parametrize("fault", ["repeated", "changed"])
def test_a_frame_that_was_tampered_with_is_refused(listener, admitted, fault):
    near = dial(listener.card, b"key", "hello")
    far, _ = admitted.get(timeout=60)
    near.send("commit")
    if fault == "repeated":
        frame = far.socket.recv(4096, socket.MSG_PEEK)
        assert far.receive() == ("commit", [])
    else:
        frame = far.socket.recv(4096).replace(b"commit", b"cancel")
    near.socket.sendall(frame)
    with near.socket, far.socket, pytest.raises(PermissionError, match="changed"):
        far.receive()


def test_a_unix_socket_passes_descriptors(listener, admitted, folder):
    near = dial(listener.card, b"key", ("hello", 1), folder)
    far, hello = admitted.get(timeout=60)
    assert hello == ("hello", 1)
    with near.socket, far.socket, open(__file__) as file:
        near.send("file", [file.fileno()])
        message, [fd] = far.receive()
        assert message == "file" and os.path.sameopenfile(fd, file.fileno())
        os.close(fd)


@pytest.mark.parametrize("size", [0, 5, 3 << 20])
@pytest.mark.parametrize("given", [False, True])
def test_frames_resume_on_sockets_that_do_not_block(size, given):
    near, far = socket.socketpair()
    near.setblocking(False)
    far.setblocking(False)
    data, seen = os.urandom(size), []
    outgoing = OutgoingFrame(b"tag", data)
    body = memoryview(bytearray(size)) if given else None
    incoming = IncomingFrame(lambda tag, length: seen.append((tag.rstrip(b"\0"), length)), body)
    with near, far:
        sent = False
        while not incoming.read(far):
            sent = sent or outgoing.write(near)
    assert seen == [(b"tag", size)] and bytes(incoming.body) == data
