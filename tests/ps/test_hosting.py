"""Hosted objects, over each transport."""

import os
import threading
import time
import warnings
from pathlib import Path

import pytest
import torch

import nbdist
from nbdist import comm, ps
from nbdist.plan import Device
from nbdist.ps import server
from nbdist.ps.transports.shared import shared_copy
from tests.ps.support import using

PS0 = Device("ps0")


class Box:
    def __init__(self):
        self.log, self.never = [], threading.Condition()
        self.value, self.loan = shared_copy(torch.zeros(1 << 17))

    def echo(self, value):
        return value

    def append(self, item):
        self.log.append((ps.caller(), item))

    def mine(self):
        return [item for caller, item in self.log if caller == ps.caller()]

    def fail(self):
        raise KeyError("no such row")

    def block(self):
        with self.never:
            ps.wait_for(self.never, lambda: False)

    def bump(self):
        self.value.add_(1)
        return self.loan


@pytest.fixture(params=["shm", "tcp", "p2p"])
def linked(cluster, request):
    with using(cluster, request.param):
        yield cluster


def echo_everything(worker):
    torch.manual_seed(0)
    dense = [
        torch.randn(300, 400).t(),
        torch.randn(3).bfloat16(),
        torch.empty(0, 4),
        torch.tensor(7),
        torch.randn(1 << 16, dtype=torch.complex64).conj(),
        torch.rand(5) > 0.5,
        torch.ones(1).expand(1 << 16),
    ]
    box = ps.host(Device(worker), "echo", Box)
    message = {"dense": dense, "sparse": torch.eye(3).to_sparse(1), "other": (Path("a"), ..., 1.5)}
    kept = [box.call("echo", message).result() for _ in range(3)]
    box.call("echo", [torch.zeros_like(tensor) for tensor in dense]).result()
    for back in kept:
        torch.testing.assert_close(back["dense"], dense, rtol=0, atol=0)
        assert back["sparse"].is_sparse and torch.equal(back["sparse"].to_dense(), torch.eye(3))
        assert back["other"] == message["other"]
    assert box.call("echo", torch.empty(0)).result().shape == (0,)
    box.close()


@pytest.mark.parametrize("worker", ["ps0", "trainer1"])
def test_messages_arrive_as_sent(linked, worker):
    linked.call(echo_everything, worker)


def test_errors_come_back_with_their_traceback(linked):
    def fail():
        box = ps.host(PS0, "errors", Box)
        with pytest.raises(ps.RemoteError, match=r"(?s)KeyError on ps0.*in fail"):
            box.call("fail").result()
        box.post("fail")
        with pytest.raises(ps.RemoteError, match="no such row"):
            box.sync().result()
        assert box.call("echo", 1).result() == 1
        box.close()

    linked.call(fail)


def test_recovery_releases_callers_and_loses_no_post(linked):
    def stop_halfway():
        box = ps.host(PS0, "order", Box)
        box.post("append", torch.tensor(1))
        if comm.world().rank == 1:
            time.sleep(0.2)
            raise ValueError("stop")
        try:
            box.call("block").result()
        finally:
            box.post("append", torch.tensor(2))

    def carry_on():
        box = ps.host(PS0, "order", Box)
        box.post("append", torch.tensor(3))
        found = [int(item) for item in box.call("mine").result()]
        for handle in [one for one in box._connection.handles if one.key == box.key]:
            handle.close()
        box.sync().result()
        return found

    with pytest.raises(nbdist.WorkerError, match="stop"):
        linked.call(stop_halfway)
    assert linked.call(carry_on) == {"trainer0": [1, 2, 3], "trainer1": [1, 3]}
    assert linked.call(lambda: "order" in server.hosted(), on="ps0") == {"ps0": False}


def test_tags_are_metered(linked):
    def send():
        box = ps.host(PS0, "meter", Box)
        tags = ps.Tag("gradient", "backward", "w"), ps.Tag("parameter", "forward", "w")
        box.call("echo", torch.ones(10), sent=tags[0], received=tags[1]).result()
        box.close()

    linked.reset_traffic()
    linked.call(send)
    traffic = linked.traffic()
    assert traffic.total(kind="gradient", src="trainer1", dst="ps0") == 40
    assert traffic.total(kind="parameter", src="ps0") == 80


def test_a_write_to_a_loan_reaches_nobody_and_does_not_last(cluster):
    def borrow():
        box = ps.host(PS0, "loan", Box)
        first = box.call("bump").result()
        first.numpy()[5000] = -7
        second = box.call("bump").result()
        box.close()
        return first.data_ptr() == second.data_ptr(), second.unique().tolist()

    assert cluster.call(borrow, on=0) == {"trainer0": (True, [2.0])}


def test_a_write_to_a_loan_does_not_last_in_a_steady_loop(cluster):
    def borrow():
        box, seen = ps.host(PS0, "steady loan", Box), []
        for number in range(30):
            loan = box.call("bump").result().numpy()
            seen.append(float(loan[5000]))
            if number % 4 == 3:
                loan[5000] = -7
        box.close()
        return seen

    assert cluster.call(borrow, on=0) == {"trainer0": list(range(1, 31))}


def test_without_shared_memory_it_falls_back_and_says_so(cluster):
    def squeezed():
        os.environ["NBDIST_SHM_LIMIT"] = "1000"
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                echo_everything("ps0")
        finally:
            del os.environ["NBDIST_SHM_LIMIT"]
        return [str(warning.message) for warning in caught]

    (messages,) = cluster.call(squeezed, on=0).values()
    assert sum("not enough shared memory" in message for message in messages) == 1


def test_buffers_are_reused_and_then_unmapped(cluster):
    def mapped():
        return Path("/proc/self/maps").read_text().count("memfd:nbdist")

    def churn():
        box = ps.host(PS0, "churn", Box)
        before = mapped()
        for _ in range(200):
            box.call("echo", torch.ones(1 << 16)).result()
        during = mapped()
        box.close()
        box.sync().result()
        return before, during, mapped()

    ((before, during, after),) = cluster.call(churn, on=0).values()
    assert 0 < during <= before + 6
    assert after < during
