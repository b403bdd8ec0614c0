"""What hosts need in order to find and trust each other: an address, and a shared secret."""

import contextlib
import hmac
import ipaddress
import os
import secrets
import socket
import tempfile
from pathlib import Path

import psutil

_SHORTEST_SECRET = 16
SHARING = (
    "Every host needs the same secret: share or copy ~/.nbdist/secret, name such a file in "
    "NBDIST_SECRET_FILE, or put its text in NBDIST_SECRET."
)


def secret_path() -> Path:
    return Path(os.environ.get("NBDIST_SECRET_FILE") or "~/.nbdist/secret").expanduser()


def read_secret(create: bool = False) -> bytes:
    """The user's secret, from ``NBDIST_SECRET`` or else from a file, which ``create`` may make."""
    source, secret = "NBDIST_SECRET", os.environ.get("NBDIST_SECRET", "").strip().encode()
    if not secret:
        path = secret_path()
        try:
            if create and not path.exists():
                _write_new_secret(path)
            source, secret = str(path), path.read_bytes().strip()
            exposed = path.stat().st_mode & 0o007
        except OSError as error:
            raise ValueError(f"{path} can't be used ({error.strerror}). {SHARING}") from None
        if exposed:
            raise ValueError(f"Other users can get at the secret. Run: chmod 600 {path}")
    if len(secret) < _SHORTEST_SECRET:
        raise ValueError(
            f"The secret in {source} has fewer than {_SHORTEST_SECRET} characters. "
            "`openssl rand -hex 32` makes a good one."
        )
    return secret


def derive(secret: bytes, purpose: str) -> bytes:
    """A key that serves one purpose, and gives away nothing about the secret."""
    return hmac.digest(secret, f"nbdist {purpose}".encode(), "sha256")


def _write_new_secret(path: Path) -> None:
    """Of several processes that do this at once, one wins, and none sees half a file."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(secrets.token_hex(32) + "\n")
        draft.flush()
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def own_address(toward: str) -> str:
    """This host's address on the interface in ``GLOO_SOCKET_IFNAME``, or on its way ``toward``."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        entries = psutil.net_if_addrs().get(interface, [])
        for family in socket.AF_INET, socket.AF_INET6:
            for entry in entries:
                if entry.family == family:
                    return entry.address
        raise ValueError(f"GLOO_SOCKET_IFNAME is {interface!r}, which has no address on this host.")
    found = socket.getaddrinfo(toward, 9, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # this only looks up the route; nothing is sent
        return probe.getsockname()[0]


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
