import gc
import os
import random
import signal
import threading
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from nbdist import comm
from nbdist.comm import communicator
from nbdist.comm.checker import CollectiveChecker
from nbdist.runtime import threads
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


def test_nobody_waits_for_a_call_that_was_announced_and_never_launched(crew):
    def work():
        if dist.get_rank() == 1:
            with mock.patch.object(CollectiveChecker, "read", side_effect=ValueError("a signal")):
                rank_sum()
        rank_sum()

    def still_closing():
        closers = [one for one in threading.enumerate() if one.name == "nbdist-close"]
        return not threads.join(closers, 4)  # waiting for that call would take 10 seconds

    assert [one.type for one in crew.attempt(work)] == ["Aborted", "ValueError", "Aborted"]
    assert crew.run(still_closing) == [False] * 3
    assert crew.run(rank_sum) == [111] * 3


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


def gloos():
    return [one.backends["cpu"] for one in communicator.every()]


def kept_backends():
    before = models.kept.pop("backends")
    return [any(one is other for other in gloos()) for one in before]


def own_sum():
    total = torch.tensor([10.0 ** dist.get_rank()])
    comm.group([0, 1, 2]).all_reduce(total, None).wait()
    return total.item()


def test_an_error_with_nothing_in_flight_rebuilds_no_group(each_crew):
    def work(size):
        models.kept["backends"] = gloos()
        dist.all_reduce(torch.ones(size))  # the calls of an earlier epoch must not be compared
        if dist.get_rank() < 2:
            dist.send(torch.ones(1), 0) if dist.get_rank() else dist.recv(torch.ones(1), 1)
        own_sum()
        comm.group([0, 1, 2]).share(b"", "all have finished")
        raise NameError("mine")

    for size in 1, 2, 3:
        results = each_crew.attempt(work, size)
        assert "NameError" in [result.type for result in results], str(results)
        assert all(kept and all(kept) for kept in each_crew.run(kept_backends))
    assert each_crew.run(rank_sum) == each_crew.run(own_sum) == [111] * 3


def test_only_the_group_with_a_call_in_flight_is_rebuilt(each_crew):
    def work():
        models.kept["backends"] = gloos()
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1), async_op=True)
        comm.group([0, 1, 2]).share(b"", "it is in flight")
        raise NameError("mine")

    each_crew.attempt(work)
    assert [kept.count(False) for kept in each_crew.run(kept_backends)] == [1] * 3
    assert each_crew.run(rank_sum) == [111] * 3


def resources():
    """Descriptors and threads, once the threads that close and free the old groups have ended."""
    deadline, transient = time.monotonic() + 30, ("nbdist-close", "nbdist-free", "nbdist-wait")
    while any(thread.name in transient for thread in threading.enumerate()):
        assert time.monotonic() < deadline, threading.enumerate()
        time.sleep(0.01)
    gc.collect()  # as a worker does: tracebacks hold the old groups in cycles
    time.sleep(0.02)  # Python counts a thread as ended just before the system does
    return psutil.Process().num_fds(), psutil.Process().num_threads()


@pytest.mark.parametrize("backend", ["channel", pytest.param("gloo", marks=pytest.mark.slow)])
def test_random_interrupts_leave_models_whole_and_leak_nothing(crews, crew, backend):
    def loop(kind):
        if kind == "large":  # so that interrupts fall in the middle of messages
            while True:
                dist.all_reduce(torch.ones(2_000_000))
                comm.group([0, 1, 2]).all_reduce(torch.ones(500_000), None).wait()
        models.train(kind, range(models.steps_taken(kind), 10**9))

    draw, used, crew = random.Random(0), [], crews(backend)
    for kind in ("ddp", "fsdp"):
        crew.run(models.build, kind)
    # A group's first substitute comes on top of the closed original, which models still hold.
    crew.run(lambda: [setattr(one, "failed", True) for one in communicator.every()])
    crew.recover()
    baseline = torch.tensor(crew.run(resources))
    for kind in ["ddp", "fsdp", "large"] * int(os.environ.get("NBDIST_SOAK", 4)):
        crew.begin(loop, kind)
        time.sleep(draw.uniform(0.05, 0.15))
        crew.interrupt()
        assert {one.type for one in crew.results()} <= {"KeyboardInterrupt", "Aborted"}
        crew.recover()
        assert crew.run(rank_sum) == crew.run(own_sum) == [111] * 3
        crew.recover()  # what a repair connects depends on where the interrupt fell
        used.append(crew.run(resources))
    for kind in ("ddp", "fsdp"):
        [taken] = set(crew.run(models.steps_taken, kind))
        crew.run(models.train, kind, range(taken, taken + 2))
        first, *others = crew.run(models.weights, kind)
        assert all(torch.equal(first, other) for other in others)
    assert (torch.tensor(used) <= baseline).all(), (baseline, used)


def test_an_interrupt_while_a_channels_thread_starts_leaks_no_thread(crew):
    def work():
        def start(thread, start=threading.Thread.start):
            start(thread)
            signal.raise_signal(signal.SIGINT)

        with mock.patch.object(threading.Thread, "start", start):
            comm.group([0, 1, 2], "starting").all_reduce(torch.ones(500_000), None)

    def channel_threads():
        return [thread.name for thread in threading.enumerate()].count("nbdist-comm")

    assert [one.type for one in crew.attempt(work, on=["trainer0"])] == ["KeyboardInterrupt"]
    crew.recover()
    assert crew.run(channel_threads) == [0] * 3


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
        while True:  # a signal just before a sleep does not end it
            time.sleep(0.01)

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
