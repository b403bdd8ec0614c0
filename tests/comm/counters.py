"""The operating system's own count of the bytes that each TCP connection has received."""

import contextlib
import socket
import struct

import psutil

_BYTES_RECEIVED = 128  # the offset of tcpi_bytes_received in Linux's struct tcp_info


def received():
    """By (local port, remote port)."""
    counts = {}
    for one in psutil.Process().net_connections("tcp4"):
        with contextlib.suppress(OSError):  # a group that was replaced closes in the background
            if one.raddr:
                with socket.fromfd(one.fd, socket.AF_INET, socket.SOCK_STREAM) as copy:
                    info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                (count,) = struct.unpack_from("Q", info, _BYTES_RECEIVED)
                counts[one.laddr.port, one.raddr.port] = count
    return counts


def between(before, after):
    """Bytes by (sender, receiver), from each worker's `received` at two moments."""
    owner = {ports: name for name, counts in after.items() for ports in counts}
    moved = {}
    for name, counts in after.items():
        for ports, count in counts.items():
            pair = owner.get(ports[::-1]), name
            moved[pair] = moved.get(pair, 0) + count - before[name].get(ports, 0)
    return moved
