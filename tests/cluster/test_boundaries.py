"""Requests that run inside a training loop."""

import time

import pytest
import torch

import nbdist

LOOP = """
import time
from nbdist.runtime import boundary
weight = torch.nn.Parameter(torch.zeros(1))
optimizer = torch.optim.SGD([weight], lr=1.0)
stop = False
while not stop:
    weight.grad = torch.full((1,), -0.5)
    dist.all_reduce(weight.grad)
    time.sleep(0.002 * rank)
    optimizer.step()
    {extra}
"""


def refuse():
    raise nbdist.PlanError("no such tensor")


def test_all_trainers_are_read_at_the_same_step(cluster):
    run = cluster.run(LOOP.format(extra=""), background=True)
    seen = [set(cluster.gather("weight.item()").values()) for _ in range(20)]
    assert all(len(values) == 1 for values in seen)
    assert len(set.union(*seen)) == 20
    cluster.push(stop=True)
    assert run.wait(60).done


def test_trainers_whose_step_counts_differ_by_one_are_read_together(cluster):
    alone = "if rank: torch.optim.SGD([torch.zeros(1)]).step()"
    run = cluster.run(alone + LOOP.format(extra=""), background=True)
    for _ in range(2):
        assert len(set(cluster.gather("weight.item()", timeout=20).values())) == 1
    cluster.push(stop=True)
    assert run.wait(60).done


def test_a_failed_request_leaves_the_loop_running(cluster):
    run = cluster.run(LOOP.format(extra=""), background=True)
    with pytest.raises(nbdist.WorkerError, match="ZeroDivisionError") as caught:
        cluster.gather("1 / (1 - rank)")
    assert caught.value.worker == "trainer1"
    with pytest.raises(nbdist.PlanError, match=r"^no such tensor$"):
        cluster.at_boundary(f"{__name__}:refuse")
    with pytest.raises(nbdist.WorkerError, match="ZeroDivisionError"):
        cluster.gather("1 / 0 if rank else dist.barrier()")
    cluster.push(stop=True)
    run.wait(60)
    assert len(set(cluster.gather("weight.item()").values())) == 1


def test_an_interrupt_lets_the_iteration_finish_everywhere(cluster):
    run = cluster.run("done = 0" + LOOP.format(extra="done += 1"), background=True)
    cluster.gather("done")
    run.interrupt()
    assert run.wait().interrupted
    ((steps, done),) = set(cluster.gather("weight.item(), done").values())
    assert steps == done


def test_a_loop_that_never_steps_pauses_at_a_forward(cluster):
    cluster.run(
        "from nbdist.runtime import boundary\nforwards = 0\n"
        "while True: forwards += 1; boundary.reached(stepped=False); dist.barrier()",
        background=True,
    )
    assert len(set(cluster.gather("forwards").values())) == 1


def test_one_trainers_evaluation_does_not_confuse_the_count(cluster):
    evaluate = "for _ in range(50 * (rank == 0)): boundary.reached(stepped=False); time.sleep(0.01)"
    cluster.run(LOOP.format(extra=evaluate), background=True)
    for _ in range(3):
        assert len(set(cluster.gather("weight.item()").values())) == 1


def test_trainers_out_of_lockstep_pause_at_their_own_boundaries(cluster):
    cluster.run(
        "import time\nfrom nbdist.runtime import boundary\nn = 0\n"
        "while True: n += 1; boundary.reached(lockstep=False); time.sleep(0.001 + 0.1 * rank)",
        background=True,
    )
    while cluster.pull("n") < 30:
        time.sleep(0.01)
    counts = cluster.gather("n")
    assert counts["trainer0"] > counts["trainer1"]


def test_a_timeout_names_who_was_waited_for_and_changes_nothing(cluster):
    run = cluster.run("import time\nif rank == 1: time.sleep(600)", background=True)
    with pytest.raises(TimeoutError, match=r"trainer(0-)?1 reached no step boundary"):
        cluster.gather("globals().update(touched=True)", timeout=0.3)
    with pytest.raises(TimeoutError):
        run.wait(0.01)
    assert cluster.ask("os:getpid", on="*") == cluster.pids
    assert cluster.ask(lambda: __import__("os").getpid(), on="*") == cluster.pids
    run.interrupt()
    assert not any(cluster.gather("'touched' in globals()").values())


def test_a_request_that_waits_sees_the_cell_fail_and_still_runs(cluster):
    run = cluster.run(
        "import time; kept = 1; time.sleep(0.2); assert rank; dist.barrier()", None, True
    )
    assert cluster.gather("kept") == {"trainer0": 1, "trainer1": 1}
    with pytest.raises(nbdist.WorkerError, match="AssertionError"):
        run.wait()


def test_tensors_of_every_kind_make_the_round_trip(cluster):
    base = torch.arange(12.0).view(3, 4)
    values = [
        base.t(), base[1, 2], base[:0], base.bfloat16(), base > 3, base.cfloat().conj(),
        base.to_sparse(), torch.nn.Parameter(base), base.clone().requires_grad_(),
        base[:1].expand(5, 4), torch.ones(5 * 2**20),
    ]  # fmt: skip
    cluster.push(values=values)
    for sent, back in zip(values, cluster.pull("values"), strict=True):
        torch.testing.assert_close(back, sent, rtol=0, atol=0)
        assert (type(back), back.requires_grad) == (type(sent), sent.requires_grad)


def test_the_history_holds_the_cells_that_succeeded_with_their_needs(kernel):
    kernel.run("WIDTH = 2\ndef widen(): return WIDTH\nunrelated = 0")
    for _ in range(2):
        kernel.run("%%distributed\nwide = widen()")
    kernel.fail("%%distributed\n1 / 0")
    last = kernel.value("[(e.code, list(e.needs)) for e in c.journal.entries if e.succeeded][-1]")
    assert last == ("wide = widen()\n", ["WIDTH", "widen"])


WATCHED = """
import threading
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(20)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
job, stop, weight = None, False, model[0].weight
stepped = threading.Event()

def stopped():
    # Threads hear of `stop` at different steps, and a job needs the same number of each.
    votes = torch.tensor(int(stop))
    if job is not None:
        dist.all_reduce(votes)
    return votes > 0

def train():
    while not stopped():
        model(torch.ones(8)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        stepped.set()
"""


@pytest.mark.parametrize(
    "start",
    [
        "train()",
        "job = nbdist.distribute(model, optimizer); train()",
        "thread = threading.Thread(target=train); thread.start(); stepped.wait()",
        "job = nbdist.distribute(model, optimizer)\n"
        "thread = threading.Thread(target=train); thread.start(); stepped.wait()",
    ],
    ids=["plain", "job", "thread", "job-thread"],
)
def test_watching_a_trainer_does_not_race_with_zero_grad(cluster, start):
    def memory():
        return cluster.ask("nbdist.runtime.memory:measure", on=0)["trainer0"]

    cluster.run(WATCHED + "import gc; gc.collect();")
    before = memory().get(("cpu", "parameter"), 0)
    run = cluster.run(start, background=True)
    cluster.gather("stop")
    seen = [memory() for _ in range(100)]
    assert cluster.complete(line := "weight.grad.ab", len(line))[1] == []
    assert cluster.complete(line := "weight.data.ab", len(line))[1] == []
    assert ".grad" in cluster.complete(line := "weight.gr", len(line))[1]
    assert ".Linear" in cluster.complete(line := "torch.nn.Lin", len(line))[1]
    cluster.push(stop=True)
    run.wait(60)
    cluster.run("if 'thread' in dir(): thread.join(); del thread\ndel model, optimizer")
    assert {one.get(("cpu", "parameter"), 0) - before for one in seen} == {20 * 8 * 8 * 4}
    assert ".abs" in cluster.complete(line := "weight.data.ab", len(line))[1]
