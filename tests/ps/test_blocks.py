"""Blocks and the staleness bound on their own, with no cluster."""

import random
import threading
from functools import partial
from unittest import mock

import pytest
import torch

from nbdist.ps import staleness, unit
from nbdist.ps.dense.block import BlockOperation, HostedBlock
from nbdist.ps.dense.updaters import run_together
from nbdist.ps.optimizers import Recipe, hyperparameters

OPTIONS = {"lr": 1.0}, {}


def make(trainers=2, sync=True, cls=torch.optim.SGD):
    recipe = Recipe.of(cls([torch.zeros(1, requires_grad=True)], lr=1.0))
    return HostedBlock("w", 0, torch.zeros(3), trainers, sync, recipe, OPTIONS)


def send(block, rank, name, *args):
    if block.submit(rank, BlockOperation(name, args)):
        block.run()


def read(block, rank, name="pull"):
    """A list that holds the answer once there is one."""
    answers = []
    if block.submit(rank, BlockOperation(name, (), answers.append)):
        block.run()
    return answers


def step(block, rank, grad, number=0):
    send(block, rank, "push", torch.full((3,), grad))
    send(block, rank, "reduce", number, None)
    send(block, rank, "update", number, 1.0, OPTIONS)


def test_holding_back_one_blocks_gradient_does_not_delay_another():
    late, prompt = make(), make()
    for block in late, prompt:
        step(block, 0, 1.0)
    step(prompt, 1, 3.0)
    waiting = read(late, 0)
    assert read(prompt, 0)[0].tolist() == [-2.0] * 3
    assert not waiting
    step(late, 1, 5.0)
    assert waiting[0].tolist() == [-3.0] * 3


def test_a_slow_update_does_not_delay_another_block():
    entered, release = threading.Event(), threading.Event()

    class Stuck(torch.optim.SGD):
        def step(self):
            entered.set()
            assert release.wait(60)
            super().step()

    slow, quick = make(1, cls=Stuck), make(1)
    thread = threading.Thread(target=step, args=(slow, 0, 1.0))
    thread.start()
    assert entered.wait(60)
    waiting = read(slow, 0)
    step(quick, 0, 1.0)
    assert read(quick, 0) and not waiting
    release.set()
    thread.join()
    assert waiting[0].tolist() == [-1.0] * 3


@pytest.mark.parametrize(
    "optimize",
    [partial(torch.optim.SGD, momentum=0.9), torch.optim.AdamW, torch.optim.Adagrad],
)
def test_blocks_share_a_call_of_the_optimizer_and_keep_their_own_state(optimize):
    params = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in (2, 3, 4)]
    optimizer = optimize(params, lr=0.1)
    recipe, group = Recipe.of(optimizer), optimizer.param_groups[0]
    options = hyperparameters(group), {}
    blocks = [HostedBlock("w", 0, p.detach(), 1, True, recipe, options) for p in params]
    for number, used in enumerate([(0, 1, 2), (1, 2), (0, 1), (2,), (0, 1, 2)]):
        optimizer.zero_grad()
        group["lr"] *= 0.5
        options = hyperparameters(group), {}
        for param, block in ((params[i], blocks[i]) for i in used):
            param.grad = torch.randn_like(param)
            send(block, 0, "push", 2 * param.grad)
            send(block, 0, "reduce", number, None)
            assert block.submit(0, BlockOperation("update", (number, 0.5, options)))
        optimizer.step()
        with mock.patch.object(unit, "bare_step", side_effect=unit.bare_step) as stepping:
            run_together([blocks[i] for i in used])
        assert stepping.call_count == 1
    for param, block in zip(params, blocks, strict=True):
        torch.testing.assert_close(read(block, 0)[0], param.detach())
        torch.testing.assert_close(read(block, 0, "state")[0], optimizer.state[param])


def test_a_shared_call_that_fails_is_an_error_on_each_of_its_blocks():
    blocks, options = [make(1), make(1)], ({"lr": "fast"}, {})
    for block in blocks:
        send(block, 0, "push", torch.ones(3))
        send(block, 0, "reduce", 0, None)
        block.submit(0, BlockOperation("update", (0, 1.0, options)))
    run_together(blocks)
    for block in blocks:
        assert isinstance(read(block, 0)[0], TypeError)
        assert read(block, 0, "reset") == [None]
        step(block, 0, 1.0)
        assert read(block, 0)[0].tolist() == [-1.0] * 3


def test_recovery_drops_only_what_some_trainer_never_sent():
    block = make()
    step(block, 0, 1.0)
    step(block, 1, 1.0)
    send(block, 0, "push", torch.ones(3))
    send(block, 0, "reduce", 1, None)
    block.cancel_joint()
    assert read(block, 1, "reset") and read(block, 0, "reset")
    step(block, 0, 2.0, 1)
    step(block, 1, 2.0, 1)
    assert read(block, 0)[0].tolist() == [-3.0] * 3


def test_a_lone_write_is_its_writers_until_the_next_update():
    block = make()
    send(block, 0, "write", "value", torch.ones(3), None)
    assert (read(block, 0)[0].sum(), read(block, 1)[0].sum()) == (3, 0)
    step(block, 0, 0.5)
    step(block, 1, 0.5)
    assert "changed w in different ways" in str(read(block, 1)[0])
    assert read(block, 0, "reset") and read(block, 1, "reset")
    assert read(block, 1)[0].tolist() == [0.5] * 3


def test_a_late_trainers_copy_of_a_write_does_not_undo_async_progress():
    block = make(sync=False)
    send(block, 0, "write", "value", torch.ones(3), (0, 0, 1))
    step(block, 0, 0.25)
    send(block, 1, "write", "value", torch.ones(3), (0, 0, 1))
    assert read(block, 1)[0].tolist() == [0.75] * 3


def test_trainers_that_disagree_get_an_error_and_not_an_update():
    block = make()
    send(block, 0, "update", 0, 1.0, OPTIONS)
    send(block, 1, "reduce", 1, None)
    assert "disagree" in str(read(block, 0)[0])


@pytest.mark.parametrize("bound", [0, 1, 2, 5])
def test_the_staleness_bound_holds_and_starves_nobody(bound, monkeypatch):
    rng, door = random.Random(bound), staleness.StalenessBound(bound)
    turns, began, steps, worst = {}, {}, dict.fromkeys("abcd", 0), 0
    for _ in range(3000):
        name = rng.choices("abcd", [10, 10, 3, 1])[0]
        monkeypatch.setattr(staleness.server, "caller", lambda name=name: name)
        if name not in turns:
            turns[name] = door.enter()
        elif turns[name].done():
            worst = max(worst, sum(steps.values()) - began.pop(name))
            steps[name] += 1
            del turns[name]
            door.leave()
        for other in (other for other, turn in turns.items() if turn.done()):
            began.setdefault(other, sum(steps.values()))
    assert worst == bound
    assert min(steps.values()) > 20
