"""``distribute(..., resume=True)``, and what is kept when a worker dies.

Replacing a worker takes seconds, so each death here strikes several jobs at once.
"""

import contextlib
import os
import random
import shutil
import signal
import sys
import time
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import nbdist
from benchmarks import kills
from nbdist import Plan
from nbdist.job.resume.remnants import Remnants
from nbdist.ps.dense.servers import Servers
from nbdist.sharding import coordinator
from tests.job.resumed_runs import (
    Recommender,
    Setup,
    Training,
    check,
    dense,
    loss_of,
    optimize,
    schedule,
    unbroken,
)

ZERO = Plan(place={"hidden.weight": ("dp", None), "head.weight": (None, "dp")})
SERVED = Plan(place={"*": "ps"})
STAGED = Plan(mesh={"pp": 2}, stages=["head"])


def trainings():
    """They last from call to call on a worker, as a cell's variables do."""
    return vars(sys.modules["__main__"]).setdefault("trainings", {})


def resume_all(setups, steps=2):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Job '")
        trainings().update({name: Training(setup, name) for name, setup in setups.items()})
    return {name: trainings()[name].train(steps).result() for name in setups}


def kill(cluster, *workers):
    for worker in workers:
        os.kill(cluster.pids[worker], signal.SIGKILL)
    deadline = time.monotonic() + 60
    while set(cluster.dead) != set(workers):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def remnants(cluster):
    kept = cluster.call(lambda: sorted(nbdist.runtime.state(Remnants)), on="*")
    return {name for names in kept.values() for name in names}


def test_running_the_cell_again_goes_on_under_any_plan(cluster):
    setup = Setup(table=True, optimizers=2)

    def run():
        plans = [None, ZERO, Plan(place={"gain": "trainer1"}, run={"head": "ps0"}), SERVED, ZERO]
        for number, plan in enumerate(plans):
            training = Training(replace(setup, plan=plan), late=number % 2)
            assert training.first == 2 * number
            training.train(2)
            training.schedulers = None  # the next run of a cell rebinds them before distribute()
        Training(setup).schedulers = None
        return Training(setup).train(1).result()

    result = cluster.call(run)["trainer0"]
    assert result[0] == 11
    check(result, setup)
    assert not remnants(cluster)


def test_the_same_model_gets_its_state_in_a_new_optimizer(cluster):
    def run():
        training = Training(Setup(ZERO)).train(2)
        training.optimizers = optimize(training.model, training.setup)
        training.schedulers = schedule(training.optimizers)
        training.job = nbdist.distribute(training.model, training.optimizers, SERVED, resume=True)
        return training.train(2).result()

    result = cluster.call(run)["trainer0"]
    assert result[0] == 4
    check(result, Setup())


def test_what_does_not_fit_is_refused_and_the_job_goes_on(cluster, tmp_path):
    def run():
        device = nbdist.comm.world().device
        training = Training(Setup(SERVED)).train(2)
        training.job.save(tmp_path)
        wider = Recommender(False)
        wider.head = nn.Linear(7, 5, dtype=torch.float64)
        optimizer = torch.optim.Adagrad(wider.to(device).parameters())
        with pytest.raises(nbdist.ResumeError, match=r"no head.weight, head.bias.*other param"):
            nbdist.distribute(wider, optimizer, resume=True)
        with pytest.raises(nbdist.ResumeError, match="was Adagrad, not Adagrad and AdamW"):
            Training(Setup(optimizers=2))
        with pytest.raises(ValueError, match=r"job\.load"):
            Training(Setup(), resume="folder")
        training.train(1)
        training = Training(Setup())
        assert training.job.autosave(tmp_path, 100) is None  # which would go back to step 2
        result, head = training.train(1).result(), wider.head.weight.detach().cpu().clone()
        with warnings.catch_warnings(record=True) as told:
            job = nbdist.distribute(wider, optimizer, ZERO, resume="partial")
        assert dist.get_rank() or "not as it was" in str(told[0].message)
        state = job.state_dict()
        assert state["hidden.weight"].equal(result[1]["hidden.weight"]) and job.step == 4
        assert state["head.weight"].equal(head)
        wider(torch.arange(5, device=device)).sum().backward()
        optimizer.step()
        assert Training(Setup(), resume=False).first == 0
        return result

    check(cluster.call(run)["trainer0"], Setup())


def test_a_scaler_and_a_step_that_is_half_made_are_taken_over(cluster):
    """As in a GAN, each optimizer has a backward of its own."""

    def build():
        model = Recommender(False).to(nbdist.comm.world().device)
        optimizers = optimize(model, Setup(optimizers=2))
        return model, optimizers, nbdist.distribute(model, optimizers, ZERO, resume=True)

    def train(model, optimizers):
        for optimizer in optimizers:
            model.zero_grad()
            loss_of(model.eval(), 0, 0).backward()
            optimizer.step()

    def run():
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        model, optimizers, _ = build()
        train(model, [*optimizers, optimizers[0]])
        scaler = torch.amp.GradScaler("cpu")
        with warnings.catch_warnings(record=True) as told:
            model, optimizers, job = build()
        assert dist.get_rank() or "Adagrad had made its update" in str(told[0].message)
        train(model, optimizers)
        return job.step, scaler.get_scale(), job.state_dict()

    model = Recommender(False)
    train(model, 2 * optimize(model, Setup(optimizers=2)))
    expected = 2, 4.0, model.state_dict()
    torch.testing.assert_close(cluster.call(run)["trainer0"], expected, rtol=0, atol=1e-7)


def test_a_forward_that_no_step_followed_leaves_no_trace_in_the_buffers(cluster):
    def fail():
        for name, resume in ("expected", True), ("unexpected", False):
            trainings()[name] = Training(Setup(), name, resume).train(2)
            trainings()[name].backward()
        raise ZeroDivisionError

    with pytest.raises(nbdist.WorkerError, match="ZeroDivisionError"):
        cluster.call(fail)
    setups = dict.fromkeys(["expected", "unexpected"], Setup())
    for name, result in cluster.call(resume_all, setups)["trainer0"].items():
        assert result[0] == 4
        check(result, Setup(), what=name)


class Cut(BaseException):
    """Where a trainer's loop stops for one job."""


@contextlib.contextmanager
def cut_in_vote(number, after):
    """Leave the ``number``th vote from here, before or ``after`` the others have had this one's."""
    together, votes = coordinator.together, iter(range(10))

    def vote(what, note=None):
        due = next(votes) == number
        notes = together(what, note) if after or not due else None
        if due:
            raise Cut
        return notes

    with mock.patch.object(coordinator, "together", vote), contextlib.suppress(Cut):
        yield


def die_in_many_places(setups, victim):
    """Each job is left as a death at one moment of its fourth step would leave it."""
    dies, commit = dist.get_rank() == victim, Servers.commit
    trainings().update({name: Training(one, name).train(3) for name, one in setups.items()})

    def to_ps0_alone(self, step, options, due):
        commit(self, step, options, [one for one in due if one[0].block.device.worker == "ps0"])

    with mock.patch.object(Servers, "commit", to_ps0_alone if dies else commit):
        trainings()["between servers"].train(1)
    trainings()["after backward"].backward()
    with cut_in_vote(0, after=False):
        trainings()["before the vote"].train(1)
    with contextlib.nullcontext() if dies else cut_in_vote(0, after=True):
        trainings()["table ahead"].train(1)
    with cut_in_vote(1, after=False):
        trainings()["between optimizers"].train(1)
    last = trainings()["inside the update"]
    if dies:
        last.backward()
        sys.modules["torch.optim.adagrad"].adagrad = lambda *_, **__: os._exit(9)
        last.optimizers[0].step()
    last.train(2)


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_trainers_death_costs_only_its_shards(cluster, victim, tmp_path):
    survivor = f"trainer{1 - victim}"
    spread = Plan(place={"hidden.weight": "ps0", "head.*": survivor})
    steps = {
        "between servers": (Setup(spread), 4),
        "after backward": (Setup(Plan(run={"head": "ps0"}), clip=True), 3),
        "before the vote": (Setup(spread, table=True, optimizers=2), 3),
        "table ahead": (Setup(SERVED, table=True), 4),
        "between optimizers": (Setup(SERVED, table=True, optimizers=2), 4),
        "inside the update": (Setup(), 4),
    }
    setups = {name: setup for name, (setup, _) in steps.items()}
    sharded = {"sharded": Setup(ZERO), "staged": Setup(STAGED)}
    with pytest.raises(nbdist.WorkerError, match=f"trainer{victim} died") as death:
        cluster.call(die_in_many_places, setups | sharded, victim)
    assert "'table ahead' are kept, as of step 4" in str(death.value)
    assert "it held hidden.weight, head.weight of job 'sharded'" in str(death.value)

    model = cluster.pull("trainings['table ahead'].model", on=survivor)
    expected = unbroken(setups["table ahead"], 4)[1]
    torch.testing.assert_close(dense(model.state_dict()), expected, rtol=0, atol=1e-7)
    cluster.save(tmp_path, "between optimizers")
    with pytest.raises(nbdist.WorkerError, match=r"hidden\.weight is lost"):
        cluster.pull("trainings['sharded'].model", on=survivor)
    with pytest.raises(nbdist.WorkerError, match="needs all of job 'sharded'"):
        cluster.save(tmp_path, "sharded")
    with pytest.raises(nbdist.WorkerError, match=r"has ended.*resume=True"):
        cluster.run("trainings['after backward'].train(1)", on=survivor)

    cluster.restart()
    expected = unbroken(Setup(), 3)[1]
    stages = {"embed.weight", "hidden.weight", "norm.weight", "norm.bias"}, {"head.weight"}
    for name, lost in ("sharded", {"hidden.weight", "head.weight"}), ("staged", stages[victim]):
        kept = cluster.pull(f"trainings[{name!r}].job.state_dict()", on=survivor)
        assert lost.isdisjoint(kept) and kept.keys() >= stages[1 - victim] - lost
        torch.testing.assert_close(kept, {key: expected[key] for key in kept}, rtol=0, atol=1e-7)
    with pytest.raises(nbdist.WorkerError, match=r"ResumeError.*hidden\.weight, head\.weight"):
        cluster.call(resume_all, sharded)
    for name, result in cluster.call(resume_all, setups)["trainer0"].items():
        assert result[0] == steps[name][1] + 2, name
        check(result, setups[name], what=name)

    def take_the_rest_and_load():
        rest = Training(Setup(), "sharded", "partial").job.state_dict()
        loaded = Training(setups["between optimizers"], "staged", resume=False)
        loaded.job.load(tmp_path)
        return rest, loaded.result()

    rest, loaded = cluster.call(take_the_rest_and_load)["trainer0"]
    fresh = {key: unbroken(Setup(), 0)[1][key] for key in ("hidden.weight", "head.weight")}
    torch.testing.assert_close(rest, expected | fresh, rtol=0, atol=1e-7)
    check(loaded, setups["between optimizers"])
    assert loaded[0] == 4 and not remnants(cluster)


@pytest.mark.slow
def test_a_servers_death_costs_only_its_blocks(cluster, tmp_path):
    served = Setup(Plan(place={"hidden.weight": "ps0", "head.weight": ("dp", None)}))
    cluster.call(resume_all, {"model": Setup(ZERO), "served": served}, 3)
    kill(cluster, "ps0")
    expected = unbroken(Setup(), 3)[1]
    pulled = cluster.pull("trainings['model'].model")
    torch.testing.assert_close(dict(pulled.state_dict()), expected, rtol=0, atol=1e-7)
    cluster.save(tmp_path)
    check(cluster.call(lambda: trainings()["model"].train(1).result())["trainer0"], Setup())
    kept = cluster.pull("trainings['served'].job.state_dict()")
    del expected["hidden.weight"]
    torch.testing.assert_close(kept, expected, rtol=0, atol=1e-7)
    cluster.restart()
    with pytest.raises(nbdist.WorkerError, match=r"ps0 died, and it held hidden\.weight of"):
        cluster.call(resume_all, {"served": served})
    assert cluster.call(lambda: trainings()["model"].job.load(tmp_path).step)["trainer0"] == 3


@pytest.mark.slow
def test_shards_that_another_trainer_has_too_survive(clusters):
    cluster, place = clusters(4, 3), {"hidden.weight": ("fsdp", None), "head.weight": "ps"}
    hybrid = Setup(Plan(mesh={"dp": 2, "fsdp": 2}, data=("dp", "fsdp"), place=place), table=True)
    loose = {mode: Setup(Plan(place={"*": "ps"}, ps_mode=mode)) for mode in ("async", "geo")}
    cluster.call(resume_all, {"model": hybrid, **loose}, 3)
    before = cluster.call(lambda: {name: trainings()[name].result() for name in loose})["trainer0"]
    kill(cluster, "trainer1")
    cluster.restart()
    check(cluster.call(resume_all, {"model": hybrid})["trainer0"]["model"], hybrid, trainers=4)
    torch.testing.assert_close(cluster.call(resume_all, loose, 0)["trainer0"], before)


@pytest.mark.slow
def test_the_servers_keep_a_job_when_all_trainers_die(cluster):
    setup = Setup(SERVED, table=True)
    cluster.call(resume_all, {"model": setup}, 3)
    kill(cluster, *cluster.trainers)
    cluster.restart()
    with pytest.raises(nbdist.WorkerError, match=r"norm\.running_mean.* died with the trainers"):
        cluster.call(resume_all, {"model": setup})
    step, state, (moments, _) = cluster.call(lambda: Training(setup, resume="partial").result())[
        "trainer0"
    ]
    _, expected, (wanted, _) = unbroken(setup, 3)
    expected |= dict(Recommender(False).named_buffers())
    torch.testing.assert_close(
        (step, state, moments), (3, expected, wanted), rtol=0, atol=1e-7, check_device=False
    )
    assert not remnants(cluster)


@pytest.mark.slow
def test_trainers_that_are_killed_at_random_moments(cluster):
    rng = random.Random(1)
    for setup in Setup(optimizers=2, clip=True), Setup(SERVED, table=True):
        kills.kill_once(cluster, setup, rng)


def test_a_frozen_server_is_named_and_nothing_is_lost(cluster):
    cluster.call(resume_all, {"model": Setup(SERVED)})
    run = cluster.run("trainings['model'].train(10**9)", background=True)
    os.kill(cluster.pids["ps0"], signal.SIGSTOP)
    try:
        cluster.interrupt()
        assert run.interrupted
        with pytest.raises(nbdist.BusyError, match=r"ps0 does not answer.*--on ps0"):
            cluster.run("pass")
    finally:
        os.kill(cluster.pids["ps0"], signal.SIGCONT)
    cluster.wait(60)
    step, state, _ = cluster.call(lambda: trainings()["model"].result())["trainer0"]
    expected = unbroken(Setup(), step)[1]
    torch.testing.assert_close(state["head.weight"], expected["head.weight"], rtol=0, atol=1e-7)


def test_a_full_disk_is_named_and_nothing_is_lost(cluster):
    cluster.call(resume_all, {"model": Setup(ZERO)})
    with mock.patch("shutil.disk_usage", return_value=shutil.disk_usage("/")._replace(free=0)):
        with pytest.raises(nbdist.WorkerError, match="ZeroDivisionError"):
            cluster.run("1 / 0")
        with pytest.raises(nbdist.WorkerError, match=r"is full.*Free some space") as full:
            cluster.run("pass")
        assert "restart" not in str(full.value)
        with pytest.raises(nbdist.WorkerError, match="is full"):
            cluster.restart(on="trainer1")
    check(cluster.call(lambda: trainings()["model"].train(1).result())["trainer0"], Setup())
