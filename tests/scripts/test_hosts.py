"""A notebook's cluster on several hosts."""

import contextlib
import gc
import json
import os
import re
import signal
import sys
import time

import psutil
import pytest
import zmq

import nbdist
from nbdist.cluster.hosts import protocol
from nbdist.cluster.hosts.agent import local_assignment
from nbdist.cluster.hosts.protocol import Address
from nbdist.rpc import zmq_auth
from tests.scripts.launching import TORCHRUN, finish, start
from tests.scripts.network import ADDRESSES, private_network
from tests.support.kernel import Kernel

SECRET = "a secret for the tests only"
AGENT = [sys.executable, "-m", "nbdist.worker"]

BUILD = """%%distributed
from tests.job.plans import PLANS
from tests.job.twins import Twins
twins = Twins(PLANS["mixed"])
twins.train(2)
"""
LOOP = """%%distributed --background
while twins.job.version < 2:
    twins.train(1)
twins.train(2)
twins.check()
"""
EDIT = """
editor = nbdist.PlacementEditor()
editor.place("fc1.weight", "ps0/cpu")
editor.apply()
%dist_wait
"""
FAIL = """%%distributed
if rank == 1:
    raise ValueError("only here")
dist.all_reduce(torch.ones(1))
"""
SUM = "%%distributed\ntotal = torch.tensor([rank + 1.0])\ndist.all_reduce(total)\nassert total == 3"


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_two_hosts_train_take_an_edit_recover_and_report_a_cut_link(tmp_path):
    env = {"NBDIST_SECRET": SECRET, "TMPDIR": str(tmp_path)}
    with private_network() as network, contextlib.ExitStack() as stack:

        def join(host, command, **changes):
            agent = start([*network.on(host), *command], tmp_path, **env | changes)
            stack.callback(lambda: agent.poll() is None and (agent.terminate(), finish(agent)))
            return agent

        kernel = stack.enter_context(Kernel(env=env, prefix=network.on("notebook")))
        init = f"%dist_init -n 2 --ps 1 --device cpu --hosts 2 --listen {ADDRESSES['notebook']}"
        said = kernel.run(init).text
        line = re.search(r"torchrun (.*-m nbdist\.worker .*)", said)[1].split()
        assert line[-1] in kernel.run(init).text

        status, output = finish(join("b", [*AGENT, line[-1]], NBDIST_SECRET="not " + SECRET))
        assert status == 1 and "another secret" in output
        a = join("a", [*TORCHRUN, *line, "--index", 0])
        b = join("b", [*AGENT, line[-1], "--index", 1])
        kernel.run(BUILD)
        kernel.run("c = nbdist.current()")
        assert kernel.value("c.gather('nbdist.comm.world().address', on='*')") == {
            "trainer0": ADDRESSES["a"], "trainer1": ADDRESSES["b"], "ps0": ADDRESSES["b"]
        }  # fmt: skip
        workers = [psutil.Process(pid) for pid in kernel.value("c.pids").values()]
        processes = [*workers, *psutil.Process(a.pid).children(), psutil.Process(a.pid)]
        assert all(SECRET not in " ".join(p.cmdline()) + said for p in processes)

        kernel.run(LOOP)
        kernel.run(EDIT)
        assert kernel.value("c.plan().place['fc1.weight']") == "ps0/cpu"
        assert kernel.value("c.traffic().total(src=0, dst='ps0', tensor='fc1.weight')") > 0
        assert any("image/png" in shown for shown in kernel.run("c.traffic().plot()").displays)
        assert "only here" in kernel.fail(FAIL).error
        kernel.run(SUM)
        kernel.run("%%distributed\ntwins.train(2)\ntwins.check()")

        blocked = kernel.send("%%distributed\nprint('in')\nwhile True: twins.train(1)")
        kernel.until(lambda: "in" in blocked.text)
        network.set_link("b", "down")
        cut = time.monotonic()
        error = kernel.finish(blocked).error
        print(f"The cut was reported after {time.monotonic() - cut:.1f} s.")
        assert f"({ADDRESSES['b']}), which can't be reached" in error
        status, output = finish(b)
        assert status == 1 and "cut off" in output and all(map(is_gone, workers[1:]))

        network.set_link("b", "up")
        b = join("b", [*AGENT, line[-1]])
        kernel.run("%dist_restart")
        kernel.run(SUM)
        assert kernel.value("c.gather('\"twins\" in dir()')") == {
            "trainer0": True,
            "trainer1": False,
        }

        os.kill(kernel.pid, signal.SIGKILL)
        assert "is gone" in finish(a)[1] and "is gone" in finish(b)[1]
        assert is_gone(workers[0]) and not list(tmp_path.glob("nbdist-*"))


@pytest.fixture
def waiting(monkeypatch):
    """A cluster on loopback that no host has joined yet."""
    monkeypatch.setenv("NBDIST_SECRET", SECRET)
    with nbdist.Cluster(3, 1, hosts=2, listen="127.0.0.1", namespace={}) as cluster:
        yield cluster


@contextlib.contextmanager
def mock_host(cluster, secure=lambda socket: zmq_auth.prove(socket, SECRET.encode()), **changes):
    """Ask to join, and give the answer: None if the connection is closed instead."""
    hello = {
        "versions": protocol.versions(), "index": None, "name": "mock", "folder": "/nowhere",
        "gpus": 0, "memory": 2**40, **changes,
    }  # fmt: skip
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        secure(socket)
        with socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as closed:
            socket.connect(f"tcp://{cluster.join_command.split()[-1]}")
            with contextlib.suppress(zmq.Again):
                socket.send_json(["join", hello], zmq.DONTWAIT)
            ready = zmq.select([socket, closed], [], [], 60)[0]
            assert ready
            yield json.loads(socket.recv()) if socket in ready else None


def test_a_host_needs_the_secret_and_not_just_the_notebooks_public_key(waiting):
    def with_other_keys(socket):
        zmq_auth.prove(socket, SECRET.encode())
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()

    for secure in with_other_keys, lambda socket: None:
        with mock_host(waiting, secure) as answer:
            assert answer is None
    assert set(waiting.hosts.values()) == {None}


@pytest.mark.parametrize("package", ["nbdist", "torch", "Python"])
def test_other_versions_are_refused(waiting, package):
    with mock_host(waiting, versions=protocol.versions() | {package: "0.0"}) as (kind, body):
        assert kind == "refused" and f"has {package} 0.0" in body["reason"]


def test_each_host_deals_out_its_own_gpus(waiting):
    with mock_host(waiting, gpus=1, index=1) as (_, last), mock_host(waiting, gpus=4) as (_, first):
        assert (first["workers"], last["workers"]) == (
            ["trainer0", "trainer1"],
            ["trainer2", "ps0"],
        )
        assert list(waiting.devices.values()) == ["cuda:0", "cuda:1", "cuda:0", "cpu"]
        with mock_host(waiting) as (kind, body):
            assert kind == "refused" and "no free place" in body["reason"]
    local = local_assignment(["trainer4", "trainer5", "ps1"], ["cuda:2", "cuda:3", "cpu"], 4)
    env = local.environment("trainer1", {}, 8)
    assert (env["LOCAL_RANK"], env["CUDA_VISIBLE_DEVICES"]) == ("1", "2,3,0,1")


def test_every_worker_gets_one_host_and_every_host_a_worker():
    for trainers in range(1, 9):
        for servers in range(5):
            for hosts in range(1, trainers + servers + 1):
                dealt = protocol.deal(trainers, servers, hosts)
                names = [name for own in dealt for name in own]
                assert all(dealt) and len(set(names)) == len(names) == trainers + servers
                assert [n for n in names if n[0] == "t"] == [f"trainer{i}" for i in range(trainers)]


def open_sockets():
    return {one for one in gc.get_objects() if type(one) is zmq.Socket and not one.closed}


def test_mistakes_start_nothing(waiting):
    taken, before = waiting.join_command.split()[-1], open_sockets()
    for arguments, message in [
        ({"hosts": 2}, "number of trainers"),
        ({"workers": 2, "hosts": 3}, "idle"),
        ({"workers": 2, "listen": "127.0.0.1"}, "Add --hosts"),
        ({"workers": 2, "hosts": 2, "listen": "a b; c"}, "not an address"),
        ({"workers": 2, "hosts": 2, "listen": taken}, "can't listen"),
    ]:
        with pytest.raises(ValueError, match=message):
            nbdist.Cluster(**arguments)
    assert open_sockets() <= before
    assert str(Address.parse("[::1]:80")) == "[::1]:80"
