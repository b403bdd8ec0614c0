"""Saves that the loop does not ask for itself."""

import os
import signal
import time

import pytest
import torch
from torch import nn

import nbdist
from tests.checkpoint.jobs import Run

SETUP = """
from tests.checkpoint.jobs import *
run = Run(nbdist.Plan(place={"wide.*": "ps", "mlp.0.weight": ("dp", None)}))
scheduler = run.scheduler
"""


def uninterrupted(start, stop):
    return pytest.approx(Run(plan=False).train(0, stop)[start:], abs=1e-9)


def mean_of(cluster, expression):
    return (
        torch.tensor(list(cluster.gather(expression).values()), dtype=torch.float64)
        .mean(0)
        .tolist()
    )


def wait_for_step(cluster, step):
    deadline = time.monotonic() + 60
    while cluster.job_info().step < step:
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
def test_rerunning_the_cell_after_a_death_resumes(cluster, tmp_path):
    cell = SETUP + f"run.job.autosave({str(tmp_path)!r}, 4, run.extra)\nstart = run.job.step\n"
    cluster.run(cell + "run.train(start, 10)")
    os.kill(cluster.pids["ps0"], signal.SIGKILL)
    deadline = time.monotonic() + 60
    while not cluster.dead and time.monotonic() < deadline:
        time.sleep(0.02)
    cluster.restart()
    cluster.run(cell + "losses = run.train(start, 12)")
    assert set(cluster.gather("start").values()) == {8}
    assert mean_of(cluster, "losses") == uninterrupted(8, 12)
    cluster.run(cell)  # The save at the loop's last step was committed when the cell ended.
    assert set(cluster.gather("start, scheduler.last_epoch").values()) == {(12, 12)}


def test_the_notebook_saves_during_training(cluster, tmp_path):
    cluster.run(SETUP)
    running = cluster.run("run.train(0, 10**6)", background=True)
    wait_for_step(cluster, 1)
    with pytest.raises(Exception, match="no variable named 'sheduler'"):
        cluster.save(tmp_path, extra=["sheduler"])
    cluster.save(tmp_path, extra=["scheduler"])
    assert not running.done
    running.interrupt()
    running.wait(60)
    cluster.run(SETUP + f"step = run.job.load({str(tmp_path)!r}, run.extra).step")
    step = cluster.gather("step")["trainer0"]
    assert cluster.gather("scheduler.last_epoch")["trainer1"] == step > 0
    assert mean_of(cluster, "run.train(step, step + 3)") == uninterrupted(step, step + 3)


class Counter(nn.Module):
    """Each step of any trainer adds 1 to every element."""

    def __init__(self):
        super().__init__()
        self.dense = nn.Parameter(torch.zeros(6, 4))
        self.table = nbdist.DynamicEmbedding(1, init_std=0)

    def forward(self):
        return -self.dense.sum() - self.table(torch.arange(12)).sum()

    def counts(self):
        return set(self.dense.flatten().tolist() + self.table.export()[1].flatten().tolist())


COUNTING = """
from tests.checkpoint.test_background_saves import Counter
model = Counter()
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
plan = nbdist.Plan(place={"*": "ps"}, ps_mode="async", ps_min_block=4)
job = nbdist.distribute(model, optimizer, plan)
def count(steps):
    for _ in range(steps):
        model().backward(); optimizer.step(); optimizer.zero_grad()
"""


def test_an_async_save_holds_whole_updates_only(clusters, tmp_path):
    cluster = clusters(4, 3)
    cluster.run(COUNTING)
    running = cluster.run("count(10**6)", background=True)
    for index in range(3):
        wait_for_step(cluster, cluster.job_info().step + 2)
        cluster.save(tmp_path / str(index))
    running.interrupt()
    running.wait(60)
    for index in range(3):
        cluster.run(f"job.load({str(tmp_path / str(index))!r})")
        steps = sum(cluster.gather("job.step").values())
        assert cluster.gather("model.counts()")["trainer2"] == {steps} != {0}
    cluster.run("count(2); dist.barrier(); job.apply(job.plan)")
    assert cluster.gather("model.counts()")["trainer2"] == {steps + 8}


def test_async_trainers_need_not_reach_a_periodic_save(cluster, tmp_path):
    cluster.run(COUNTING + f"job.autosave({str(tmp_path)!r}, 5); count(2 if rank else 7)")
    cluster.run(COUNTING + f"job.load({str(tmp_path)!r})")
    for step, counts in cluster.gather("job.step, model.counts()").values():
        assert step == 5 and counts <= {5, 6, 7}
    cluster.run(
        f"count(rank); job.autosave({str(tmp_path)!r}, 4, resume=False)\n"
        "job.apply(plan.replace(ps_mode='sync')); count(4)"
    )
    cluster.run(f"job.load({str(tmp_path)!r})")
    assert cluster.gather("job.step") == {"trainer0": 8, "trainer1": 9}
