"""A job seen from the notebook: edits in mid-run, failures and the stop button."""

import random
import time

import pytest
import torch

import nbdist
from tests.job.plans import PLANS
from tests.job.twins import Net

START = """
import time
from tests.job.twins import Net, Twins, adamw, loss_of, ordinary_step
twins = Twins(plan)
model, job = twins.ours.model, twins.job
"""
# Catch the DDP twin up by itself, from the steps that the job says it took.
COMPARE = """
for number in range(job.step):
    reference = twins.reference
    loss_of(reference.call, number).backward()
    reference.optimizer.step()
    reference.optimizer.zero_grad()
twins.both(lambda side: dict(side.model.named_parameters()))
twins.both(lambda side: side.optimizer.state_dict()["state"])
"""
LOOP = """
while job.step < last:
    loss = loss_of(model, job.step)
    loss.backward()
    twins.ours.optimizer.step()
    twins.ours.optimizer.zero_grad()
    job.log(loss=loss)
    time.sleep(0.002)
"""


def start(cluster, plan, last):
    cluster.push(plan=plan, last=last)
    cluster.run(START)


def test_edits_and_pulls_while_a_loop_runs(cluster):
    start(cluster, None, 10**9)
    run = cluster.run(LOOP, background=True)
    since = []
    for name in "sharded", "served", "mixed":
        cluster.apply(PLANS[name])
        assert cluster.plan() == PLANS[name]
        since.append(cluster.job_info().since_step)
        assert type(cluster.pull("model")) is Net
    with pytest.raises(nbdist.PlanError, match="ps4"):
        cluster.apply(nbdist.Plan(place={"gain": "ps4"}))
    assert not run.done and since[0] < since[1] < since[2]
    cluster.push(last=0)
    run.wait(60)
    cluster.run(COMPARE)
    pulled, expected = cluster.pull("model"), cluster.pull("twins.reference.model")
    torch.testing.assert_close(dict(pulled.named_parameters()), dict(expected.named_parameters()))
    steps, losses = cluster.logs()["loss"]
    assert len(losses) == steps[-1] == cluster.job_info().step


def test_a_loop_that_never_steps_takes_an_edit(cluster):
    start(cluster, PLANS["sharded"], 1)
    code = "with torch.no_grad():\n    while last:\n        loss_of(model, 0)"
    run = cluster.run(code, background=True)
    cluster.apply(PLANS["mixed"])
    assert not run.done
    cluster.push(last=0)
    run.wait(60)
    assert cluster.plan() == PLANS["mixed"]


@pytest.mark.parametrize("name", ["replicated", "mixed"])
def test_no_update_is_half_applied_by_the_stop_button(cluster, name):
    start(cluster, PLANS[name], 10**9)
    rng = random.Random(0)
    for _ in range(5):
        run = cluster.run(LOOP, background=True)
        time.sleep(rng.uniform(0.05, 0.15))
        run.interrupt()
        run.wait(60)
    assert len(set(cluster.gather("job.step").values())) == 1
    cluster.run(COMPARE)


FAULTS = {
    "forward": "model.fc1.register_forward_hook(fail)",
    "backward": "model.fc1.weight.register_hook(fail)",
    "before the step": "twins.ours.optimizer.register_step_pre_hook(fail)",
}


@pytest.mark.parametrize("hook", FAULTS.values(), ids=FAULTS)
def test_training_goes_on_after_one_trainer_raises(cluster, hook):
    start(cluster, PLANS["mixed"], 5)
    cluster.run(
        f"def fail(*args):\n    if rank == 1 and job.step == 2:\n        1 / 0\nhandle = {hook}"
    )
    with pytest.raises(nbdist.WorkerError, match="ZeroDivisionError"):
        cluster.run(LOOP)
    cluster.run("handle.remove()" + LOOP + COMPARE)


LOSE_THE_VOTE = """
from nbdist.sharding import coordinator
together = coordinator.together
def stopped(what, note=None):
    notes = together(what, note)
    if what.startswith(vote):
        coordinator.together = together
        raise RuntimeError("stopped after voting")
    return notes
if rank == 1:
    coordinator.together = stopped
"""


@pytest.mark.parametrize(
    "vote, cell",
    [("optimizer.step", LOOP), ("a change of plan", "job.apply(None)" + LOOP)],
    ids=["step", "move"],
)
def test_a_trainer_stopped_in_a_vote_that_passed_catches_up(cluster, vote, cell):
    start(cluster, PLANS["mixed"], 3)
    cluster.push(vote=vote)
    cluster.run(LOSE_THE_VOTE)
    with pytest.raises(nbdist.WorkerError, match="stopped after voting"):
        cluster.run(cell)
    moments = cluster.gather("job.step, job.version")
    assert moments["trainer0"] == moments["trainer1"]
    cluster.run(LOOP + COMPARE)


TEAR_THE_STEP = """
import sys
def trace(frame, event, _):
    if frame.f_code.co_name == place and "param" in frame.f_locals:  # resumed, after the update
        return lambda *_: 1 / 0
sys.settrace(trace if rank == 1 else None)
"""


@pytest.mark.parametrize("place", ["suspended", "exposed"])
def test_an_exception_while_placeholders_are_put_back(cluster, place):
    start(cluster, PLANS["mixed"], 1)
    cluster.push(place=place)
    with pytest.raises(nbdist.WorkerError, match="ZeroDivisionError"):
        cluster.run(LOOP + "last = 2" + TEAR_THE_STEP + LOOP)
    cluster.run("last = 4" + LOOP + COMPARE)


def test_a_move_that_fails_midway_leaves_the_old_plan(cluster):
    start(cluster, PLANS["sharded"], 2)
    cluster.push(mixed=PLANS["mixed"])
    cluster.run(LOOP)
    cluster.run(
        "stage = job.mesh_store.stage\n"
        "def failing(moves, resolved):\n"
        "    for move in moves:\n"
        "        if rank == 1 and move.slot.name == 'norm.weight':\n"
        "            raise MemoryError\n"
        "        stage([move], resolved)\n"
        "job.mesh_store.stage = failing"
    )
    with pytest.raises(nbdist.WorkerError, match="MemoryError"):
        cluster.run("job.apply(mixed)")
    assert cluster.plan() == PLANS["sharded"]
    cluster.run("last = 4" + LOOP + COMPARE)


def test_a_scheduler_that_missed_a_step_does_not_split_the_replicas(cluster):
    start(cluster, PLANS["mixed"], 3)
    cluster.run("twins.ours.optimizer.param_groups[0]['lr'] *= 1 + rank" + LOOP + COMPARE)
