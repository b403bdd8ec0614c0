"""Three network namespaces on a bridge of their own, which nothing else can reach."""

import contextlib
import os
import subprocess

import pytest

ADDRESSES = {"notebook": "10.77.0.1", "a": "10.77.0.2", "b": "10.77.0.3"}


class Network:
    def __init__(self):
        self._prefix = f"nbdist-test-{os.getpid()}"

    def ip(self, host, command):
        run = ["ip", "-n", f"{self._prefix}-{host}", *command.split()]
        subprocess.run(run, check=True, capture_output=True)

    def on(self, host):
        """What to put before a command."""
        return ["ip", "netns", "exec", f"{self._prefix}-{host}"]

    def set_link(self, host, state):
        """Pull a host's cable at the far end, so that it only notices silence."""
        self.ip("notebook", f"link set to-{host} {'master hub' if state == 'up' else 'nomaster'}")

    def build(self, stack):
        for host in ADDRESSES:
            name = f"{self._prefix}-{host}"
            subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
            stack.callback(subprocess.run, ["ip", "netns", "del", name])
            self.ip(host, "link set lo up")
        self.ip("notebook", "link add hub type bridge")
        for host in "a", "b":
            there = f"{self._prefix}-{host}"
            self.ip("notebook", f"link add to-{host} type veth peer name eth0 netns {there}")
            self.ip("notebook", f"link set to-{host} master hub up")
        for host, address in ADDRESSES.items():
            device = "hub" if host == "notebook" else "eth0"
            self.ip(host, f"address add {address}/24 dev {device}")
            self.ip(host, f"link set {device} up")


@contextlib.contextmanager
def private_network():
    with contextlib.ExitStack() as stack:
        network = Network()
        try:
            network.build(stack)
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", b"").decode().strip() or error
            pytest.skip(f"Network namespaces can't be made here: {reason}")
        yield network
