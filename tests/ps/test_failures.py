"""What is left on the servers after an exception, an interrupt or a death."""

import os
import random
import signal
import time

import pytest
import torch
from torch import nn

import nbdist
from nbdist import Plan
from nbdist.ps import server
from tests.ps.support import using

SETUP = """
model = torch.nn.ParameterList(torch.zeros(size, 100).double() for size in (3, 900, 1, 400))
optimizer = torch.optim.SGD(model.parameters(), 1.0)
job = nbdist.distribute(model, optimizer, nbdist.Plan(place={"*": "ps", "2": "trainer1"}))
def step():
    optimizer.zero_grad()
    (-sum(p.sum() for p in model)).backward()
    optimizer.step()
"""
VALUES = "torch.cat(list(job.state_dict().values())).unique().tolist(), job.step"


@pytest.mark.parametrize("transport", ["shm", "tcp", "p2p"])
def test_an_interrupted_update_is_on_all_blocks_or_on_none(cluster, transport):
    rng = random.Random(0)
    with using(cluster, transport):
        cluster.run(SETUP + "step()")
    for _ in range(5):
        run = cluster.run("while True: step()", background=True)
        time.sleep(0.03 + rng.random() / 20)
        run.interrupt()
        run.wait()
        (values, steps), other = cluster.gather(VALUES).values()
        assert values == [steps] and other == (values, steps)


def test_pushes_that_were_not_committed_are_discarded(cluster):
    cluster.run(SETUP)
    with pytest.raises(nbdist.WorkerError, match="ZeroDivisionError"):
        cluster.run("(-sum(p.sum() for p in model)).backward(); 1 / rank; optimizer.step()")
    cluster.run("(-sum(p.sum() for p in model)).backward(); optimizer.step()")
    assert cluster.gather(VALUES)["trainer0"] == ([1.0], 1)


class Fussy(torch.optim.SGD):
    def step(self):
        if nbdist.comm.world().name == "ps0":
            raise ArithmeticError("not today")
        return super().step()


def test_an_optimizer_that_raises_on_a_server_fails_the_cell(cluster):
    def run():
        model = nn.Linear(2, 2)
        optimizer = Fussy(model.parameters(), 0.1)
        nbdist.distribute(model, optimizer, Plan(place={"weight": "ps"}))
        model(torch.ones(2)).sum().backward()
        optimizer.step()

    with pytest.raises(nbdist.WorkerError, match=r"(?s)on ps0: not today.*block of weight"):
        cluster.call(run)


def test_a_device_that_the_server_lacks_is_refused_and_nothing_changes(cluster):
    cluster.run(SETUP + "step()")
    with pytest.raises(nbdist.PlanError, match="cuda"):
        cluster.apply(Plan(place={"0": "trainer0", "1": "ps0/cuda:63"}))
    cluster.run("step()")
    assert cluster.gather(VALUES)["trainer1"] == ([2.0], 2)


def test_running_the_cell_again_frees_the_old_blocks(cluster):
    def blocks():
        block_servers = [one for key, one in server.hosted().items() if key.endswith("/blocks")]
        return [
            sorted(block.name for block in block_server.blocks.values())
            for block_server in block_servers
        ]

    for _ in range(2):
        cluster.run(SETUP + "step()")
    assert cluster.call(blocks, on="ps0") == {"ps0": [["0", "1", "3"]]}


@pytest.mark.parametrize("transport", ["shm", "tcp", "p2p"])
def test_a_lost_connection_names_the_server_and_its_tensors(cluster, transport):
    def cut():
        for entry in list(server._server().objects.values()):
            for session in list(entry.users):
                session.pipe.link.close()

    with using(cluster, transport):
        cluster.run(SETUP + "step()")
    cluster.call(cut, on="ps0")
    with pytest.raises(nbdist.WorkerError, match=r"ps0 has died.*0, 1, 3 of job 'model'"):
        cluster.run("step()")


def test_a_dead_server_is_named_with_its_tensors(cluster):
    cluster.run(SETUP + "step()")
    run = cluster.run("while True: step()", background=True)
    os.kill(cluster.pids["ps0"], signal.SIGKILL)
    with pytest.raises(nbdist.WorkerError, match=r"(?s)ps0.*0, 1, 3 of job"):
        run.wait(30)
    cluster.restart()
    with pytest.raises(nbdist.WorkerError, match="ps0 died, and it held 0, 1, 3"):
        cluster.run("step()")
    cluster.run(SETUP + "step()")
    assert cluster.gather(VALUES)["trainer0"] == ([1.0], 1)
