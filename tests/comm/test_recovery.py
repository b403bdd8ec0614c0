import os
import random
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from nbdist import comm
from tests.comm import models
from tests.comm.crew import Crew, Failed
from tests.comm.models import rank_sum
from tests.support.cases import mostly_slow


def test_an_exception_releases_the_peers_and_subgroups_keep_working(crew):
    def work():
        models.kept["pair"] = dist.new_group([0, 2])
        if dist.get_rank() == 2:
            raise ValueError("mine")
        rank_sum(models.kept["pair"] if dist.get_rank() == 0 else None)

    assert [one.type for one in crew.attempt(work)] == ["Aborted", "Aborted", "ValueError"]
    assert crew.run(rank_sum) == [111] * 3
    assert crew.run(lambda: rank_sum(models.kept["pair"]), on=["trainer0", "trainer2"]) == [101] * 2


def test_groups_can_be_made_after_a_failure_in_making_one(crew):
    def work():
        if dist.get_rank() == 1:
            raise ValueError("mine")
        dist.new_group()

    assert [one.type for one in crew.attempt(work)] == ["Aborted", "ValueError", "Aborted"]
    assert crew.run(lambda: rank_sum(dist.new_group())) == [111] * 3


KINDS = ["ddp", "ddp-unused", "ddp-static", "ddp-hook", "fsdp", "tp"]


@pytest.mark.parametrize("kind", mostly_slow(KINDS, lambda kind: "-" not in kind))
def test_training_goes_on_as_if_nothing_had_failed(crew, kind):
    crew.run(models.build, kind)
    taken = 0
    for place in ("backward", "step", "forward", "scheduler", "backward"):
        results = crew.attempt(models.train, kind, [taken], place)
        assert results[1].text == place
        [taken] = set(crew.run(models.steps_taken, kind))
    crew.run(models.train, kind, range(taken, taken + 3))
    for weights in crew.run(models.weights, kind):
        torch.testing.assert_close(weights, models.reference(kind, range(taken + 3), 3))


def resources():
    return psutil.Process().num_fds(), psutil.Process().num_threads()


def test_random_interrupts_leave_models_whole_and_leak_nothing(crew):
    def loop(kind):
        if kind == "large":  # so that interrupts fall in the middle of messages
            while True:
                dist.all_reduce(torch.ones(2_000_000))
                comm.group([0, 1, 2]).all_reduce(torch.ones(500_000), None).wait()
        models.train(kind, range(models.steps_taken(kind), 10**9))

    draw, used = random.Random(0), []
    for kind in ("ddp", "fsdp"):
        crew.run(models.build, kind)
    for kind in ["ddp", "fsdp", "large"] * int(os.environ.get("NBDIST_SOAK", 4)):
        crew.begin(loop, kind)
        time.sleep(draw.uniform(0.05, 0.15))
        crew.interrupt()
        assert {one.type for one in crew.results()} <= {"KeyboardInterrupt", "Aborted"}
        crew.recover()
        assert crew.run(rank_sum) == [111] * 3
        used.append(crew.run(resources))
    for kind in ("ddp", "fsdp"):
        [taken] = set(crew.run(models.steps_taken, kind))
        crew.run(models.train, kind, range(taken, taken + 2))
        first, *others = crew.run(models.weights, kind)
        assert all(torch.equal(first, other) for other in others)
    # A leak adds to every round of three recoveries. Helper threads come and go by one or two.
    lows = torch.tensor(used).flatten(1).unflatten(0, (-1, 3)).amin(1)
    assert lows.diff(dim=0).amin(0).max() <= 0, lows


def test_a_shield_defers_the_stop_button(crew):
    def work():
        with comm.shield(), comm.shield():
            models.kept["inside"] = True
            while not comm.aborted():
                time.sleep(0.01)
            models.kept["inside"] = False
        time.sleep(60)

    crew.begin(work)
    crew.await_flag("inside")
    crew.interrupt()
    assert {one.type for one in crew.results()} == {"KeyboardInterrupt"}
    crew.recover()
    assert crew.run(lambda: models.kept.pop("inside")) == [False] * 3


def test_the_stop_button_works_after_a_caught_error_in_a_step(crew):
    def work():
        parameter = torch.nn.Parameter(torch.ones(1))
        parameter.grad = torch.ones(1).to_sparse()
        with pytest.raises(RuntimeError, match="sparse"):
            torch.optim.Adam([parameter]).step()
        models.kept["caught"] = True
        time.sleep(600)

    crew.begin(work)
    crew.await_flag("caught")
    crew.interrupt()
    assert {one.type for one in crew.results()} == {"KeyboardInterrupt"}
    crew.recover()


def test_callbacks_run_on_abort_and_on_recovery(crew):
    def block():
        released = threading.Event()
        models.kept["cancel"] = [
            comm.on_abort(released.set),
            comm.on_recovery(lambda replaced: models.kept.update(seen=(replaced, rank_sum()))),
        ]
        models.kept["blocked"] = True
        return released.wait(60)

    crew.begin(block)
    crew.await_flag("blocked")
    crew.abort()
    assert crew.results() == [True] * 3
    crew.recover()
    crew.run(lambda: [cancel() for cancel in models.kept["cancel"]])
    assert crew.run(lambda: models.kept.pop("seen")) == [(frozenset(), 111)] * 3


@pytest.mark.slow
def test_a_replacement_joins_the_survivors(tmp_path, crew):
    crew = Crew(2, 0, tmp_path)
    try:
        crew.run(lambda: models.kept.update(both=dist.new_group()))
        crew.begin(rank_sum, on=["trainer0"])
        crew.processes["trainer1"].kill()
        crew.processes["trainer1"].join()
        [failure] = crew.results(["trainer0"])
        assert isinstance(failure, Failed) and failure.type == "Aborted"
        crew.abort()
        crew.epoch += 1
        crew.spawn("trainer1", crew.epoch)
        crew.recover(["trainer1"])
        assert crew.run(rank_sum) == [11] * 2
        assert crew.run(lambda: rank_sum(dist.new_group())) == [11] * 2
        assert crew.run(lambda: os.environ["LOCAL_RANK"]) == ["0", "1"]
        [failure] = crew.attempt(lambda: rank_sum(models.kept["both"]), on=["trainer0"])
        assert "trainer1 does not have this process group" in failure.text
    finally:
        crew.close()
