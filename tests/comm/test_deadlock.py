import time

import pytest
import torch
import torch.distributed as dist

from nbdist import comm
from nbdist.runtime.deadlock import Wait, WaitState, diagnose
from tests.comm import models
from tests.comm.models import rank_sum


def waits_for(peer, **details):
    return WaitState((Wait("recv", (peer,), **details),))


def verdict(states, idle=()):
    return diagnose(states, states, idle)


def test_a_running_peer_is_never_blamed():
    states = {"a": waits_for("b"), "b": waits_for("c"), "c": WaitState()}
    assert verdict(states) is None
    assert "c has finished" in verdict(states, idle={"c"})


def test_a_cycle_is_a_deadlock_only_if_it_lasts():
    states = {"a": waits_for("b"), "b": waits_for("a"), "c": WaitState()}
    assert "a waits in recv for b" in verdict(states)
    assert diagnose(states, states | {"b": waits_for("a", serial=2)}, ()) is None


def test_a_call_that_the_peer_has_made_will_complete():
    states = {"a": waits_for("b", stream="s", number=3), "b": WaitState(calls={"s": 3})}
    assert verdict(states, idle={"b"}) is None
    assert verdict(states | {"b": WaitState(calls={"s": 2})}, idle={"b"})


def test_servers_and_outstanding_calls_make_no_cycle():
    assert verdict({"a": waits_for("b", served=True), "b": WaitState()}, idle={"b"}) is None
    assert verdict({"a": waits_for("ps0")}) is None
    assert verdict({"a": waits_for("b", blocked=False), "b": waits_for("a")}) is None


def diagnosed(crew, work, idle=()):
    """Run ``work`` on the trainers that aren't idle, until there is a verdict; then recover."""
    running = [name for name in crew.trainers if name not in idle]
    crew.begin(work, on=running)
    before, deadline = {}, time.monotonic() + 60
    while time.monotonic() < deadline:
        after = crew.wait_states()
        settled = before == after and all(str(after[name]) for name in running)
        if settled and (found := diagnose(before, after, idle)):
            break
        before, found = after, None
        time.sleep(0.02)
    crew.abort()
    assert {one.type for one in crew.results(running)} == {"Aborted"}
    crew.recover()
    assert crew.run(rank_sum) == [111] * 3
    return found


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (lambda: dist.all_reduce(torch.ones(2)), "all_reduce(sum) of 2 float32"),
        (lambda: dist.barrier(), "barrier"),
        (lambda: dist.recv(torch.ones(2), 2), "recv of 2 float32"),
        (lambda: dist.new_group(), "new_group"),
        (lambda: comm.group([0, 1, 2]).share(b"", "the vote"), "the vote"),
    ],
)
def test_a_skipped_call_is_diagnosed_with_its_line(crew, work, words):
    found = diagnosed(crew, work, idle={"trainer2"})
    assert f"trainer0 waits in {words}" in found
    assert f"line {work.__code__.co_firstlineno}" in found
    assert "trainer2 has finished" in found


def test_a_skipped_call_of_nbdists_own_is_diagnosed(each_crew):
    def add():
        comm.group([0, 1, 2], "skipped").all_reduce(torch.ones(2), None).wait()

    def receive():
        comm.group([0, 1, 2], "skipped").exchange({}, {2: torch.ones(2)}, None).wait()

    for work, words in (add, "all_reduce(sum) of 2"), (receive, "a receive"):
        found = diagnosed(each_crew, work, idle={"trainer2"})
        assert f"trainer0 waits in {words}" in found and "trainer2 has finished" in found
        assert f"line {work.__code__.co_firstlineno + 1}" in found
        each_crew.run(add)


@pytest.mark.parametrize("kind", ["ddp-unused", "tp"])
def test_waits_that_happen_in_cpp_are_diagnosed(crew, kind):
    crew.run(models.build, kind)
    found = diagnosed(crew, lambda: models.train(kind, [0]), idle={"trainer2"})
    assert "waits in all_reduce" in found and ".backward()" in found


def test_calls_on_different_groups_make_a_cycle(crew):
    crew.run(lambda: models.kept.update(other=dist.new_group()))
    found = diagnosed(crew, lambda: rank_sum(models.kept["other"] if dist.get_rank() else None))
    assert "trainer0 waits in all_reduce(sum) of 1 float32 for trainer1, trainer2" in found


def test_a_slow_peer_is_no_deadlock(crew):
    def work():
        while dist.get_rank() == 2 and not models.kept.pop("go", False):
            time.sleep(0.01)
        return rank_sum()

    crew.begin(work)
    while not all(str(crew.wait_states()[name]) for name in ("trainer0", "trainer1")):
        time.sleep(0.01)
    assert diagnose(crew.wait_states(), crew.wait_states(), ()) is None
    crew.ask(lambda: models.kept.update(go=True), on=["trainer2"])
    assert crew.results() == [111] * 3


def uneven_all_to_all(odd):
    dist.all_to_all_single(torch.ones(3), torch.ones(3 + odd), None, [1 + odd, 1, 1])


def oversized_send(odd):
    if dist.get_rank() < 2:
        dist.send(torch.ones(9), 0) if odd else dist.recv(torch.ones(4), 1)


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (lambda odd: dist.all_reduce(torch.ones(4 + odd)), "of 5 float32"),
        (lambda odd: dist.all_reduce(torch.ones(4).int() if odd else torch.ones(4)), "int32"),
        (
            lambda odd: dist.all_reduce(
                torch.ones(4), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM
            ),
            "(max)",
        ),
        (lambda odd: dist.broadcast(torch.ones(4), odd), "broadcast from 1"),
        (lambda odd: dist.barrier() if odd else dist.all_reduce(torch.ones(4)), "barrier"),
        (uneven_all_to_all, "trainer1 sends 8 bytes, but trainer0 expects 4"),
        (oversized_send, "trainer1 sends 36 bytes, but trainer0 expects 16"),
    ],
)
def test_a_mismatch_raises_and_ends_no_process(crew, work, words):
    results = crew.attempt(lambda: work(int(dist.get_rank() == 1)))
    assert any(one and one.type == "Mismatch" and words in one.text for one in results), results
    assert crew.run(rank_sum) == [111] * 3


def test_catching_a_mismatch_gives_no_wrong_sum(crew):
    def work():
        with pytest.raises((comm.Mismatch, comm.Aborted)):
            dist.all_reduce(torch.ones(1 + dist.get_rank()))
        return rank_sum()

    assert {one.type for one in crew.attempt(work)} == {"Aborted"}


def test_a_send_to_nobody_is_refused_and_leaves_the_count_right(crew):
    def work():
        if dist.get_rank() == 0:
            with pytest.raises(ValueError, match="no rank 7"):
                dist.send(torch.ones(1), 7)
        return rank_sum()

    assert crew.run(work) == [111] * 3
