"""The stop button at any call of a step leaves no trace in the steps that follow."""

import itertools
import sys
import time

import pytest
import torch
from torch import nn

import nbdist
from nbdist import Plan
from nbdist.worker.parts import this_worker
from tests.experts.mixtures import WIDTH, Mixture, by_expert

PLANS = {
    "replicated": Plan(),
    "sharded": Plan(place={"*.weight": ("dp", None)}),
    "served": Plan(place={"0.*": "ps", "1.weight": "trainer1"}),
    "split": Plan({"tp": 2}, place={"0.weight": ("tp", None)}),
    "staged": Plan({"pp": 2}, stages=["1"], microbatches=4),
    "remote": Plan(run={"1": "ps0"}),
    "experts": by_expert(),
}
kept = {}


def build(plan):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    if plan == PLANS["experts"]:
        model = nn.Sequential(nn.Linear(4, WIDTH), Mixture())
    model.double()
    return model, torch.optim.SGD(model.parameters(), 1e-3, momentum=0.5)


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(2, 4).double()).sin().mean().backward()
    optimizer.step()


def start(plan):
    kept["ours"], kept["plain"], kept["steps"] = build(plan), build(plan), 0
    kept["job"] = nbdist.distribute(*kept["ours"], plan)
    step(*kept["ours"])


def press_stop():
    """As `Tasks.interrupt` does, but without its lock, which this thread may hold."""
    tasks = this_worker().tasks
    tasks._stack[-1].interrupt_due = tasks._stack[-1].interrupted = True
    tasks.nudge()


def step_and_press_stop(when):
    """Trainer0 is interrupted at its call number ``when``, or in the function of that name."""
    calls = itertools.count()

    def trace(frame, event, _):
        if when in (next(calls), frame.f_code.co_name):
            sys.settrace(None)
            press_stop()

    sys.settrace(trace if torch.distributed.get_rank() == 0 else None)
    try:
        step(*kept["ours"])
    finally:
        sys.settrace(None)
    return next(calls)


def leave_no_grad_and_press_stop():
    class Mode(torch.no_grad):
        def __exit__(self, *exception):
            press_stop()
            super().__exit__(*exception)

    with Mode():
        pass
    time.sleep(60)


def error_after_one_more_step():
    step(*kept["ours"])
    while kept["steps"] < kept["job"].step:
        step(*kept["plain"])
        kept["steps"] += 1
    ours, plain = kept["job"].state_dict(), kept["plain"][0].state_dict()
    return max((ours[name] - plain[name]).abs().max().item() for name in plain)


def stop_and_check(cluster, when):
    """Returns whether the step was stopped."""
    try:
        cluster.call(step_and_press_stop, when)
    except nbdist.WorkerError as error:
        assert "KeyboardInterrupt" in str(error), when
        stopped = True
    else:
        stopped = False
    assert max(cluster.call(error_after_one_more_step).values()) < 1e-12, when
    return stopped


@pytest.mark.parametrize("plan", ["sharded", "served"])
def test_a_gradient_that_autograd_had_not_handed_over_is_dropped(cluster, plan):
    cluster.call(start, PLANS[plan])
    assert stop_and_check(cluster, "take_grad")


def test_a_mode_is_not_left_on(cluster):
    with pytest.raises(nbdist.WorkerError, match="KeyboardInterrupt"):
        cluster.call(leave_no_grad_and_press_stop, on=0)
    assert cluster.gather("torch.is_grad_enabled()")["trainer0"]


def raise_on_leaving_inference_mode():
    """As a signal handler of the user's may."""

    def trace(frame, event, _):
        if frame.f_code is torch.inference_mode.__exit__.__code__:
            raise TimeoutError

    with torch.no_grad(), torch.inference_mode(False):
        sys.settrace(trace)


def test_a_mode_that_an_exception_tore_is_not_put_back_later(cluster):
    with pytest.raises(nbdist.WorkerError, match="TimeoutError"):
        cluster.call(raise_on_leaving_inference_mode, on=0)
    with pytest.raises(nbdist.WorkerError, match="ZeroDivisionError"):
        cluster.run("1 / 0", on=0)  # the earlier traceback is let go
    cluster.run("import gc; gc.collect();")
    assert cluster.gather("torch.is_grad_enabled()")["trainer0"]


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("plan", PLANS)
def test_all_through_a_step(cluster, plan):
    cluster.call(start, PLANS[plan])
    calls = cluster.call(step_and_press_stop, None)["trainer0"]
    chosen = range(0, calls, max(1, calls // 100))
    assert sum(stop_and_check(cluster, when) for when in chosen) > len(chosen) / 2
