"""After a failure on GPUs, variables survive and the next collective is correct."""

import os
import signal
import time

import pytest

import nbdist

BUILD = """
from tests.gpu.test_gpu_equivalence import plan_named
from tests.job.twins import Twins, loss_of
twins = Twins(plan_named({!r}))
twins.train(2)
"""
GO_ON = "twins.train(2)\ntwins.check()"
SUM = """
total = torch.tensor([rank + 1.0], device=device)
dist.all_reduce(total)
assert total.item() == world_size * (world_size + 1) / 2
"""


@pytest.mark.parametrize("group", ["None", "dist.new_group()"])
def test_a_peer_raises_instead_of_joining_a_collective(gpus, group):
    """A new group has no communicator yet, and the wait for one must end too."""
    code = f"""
group, x = {group}, torch.ones(1, device=device)
if rank == 1:
    raise ValueError("only here")
dist.all_reduce(x, group=group)
x.item()
"""
    with pytest.raises(nbdist.WorkerError, match="only here"):
        gpus.run(code)
    gpus.run(SUM)


def test_a_missing_call_is_a_deadlock_and_not_a_hang(gpus):
    with pytest.raises(nbdist.WorkerError, match="Deadlock"):
        gpus.run("x = torch.ones(1, device=device)\nif rank == 0: dist.all_reduce(x); x.item()")
    gpus.run(SUM)


@pytest.mark.parametrize("name", ["replicated", "sharded", "mixed"])
def test_a_job_goes_on_after_one_trainer_raises_before_backward(gpus, name):
    gpus.run(BUILD.format(name))
    code = """
twins.ours.model.eval()  # batch statistics must stay equal to the twin's
loss = loss_of(twins.ours.call, 99)
if rank == 1:
    raise ValueError("only here")
loss.backward()
twins.ours.optimizer.step()
"""
    with pytest.raises(nbdist.WorkerError, match="only here"):
        gpus.run(code)
    gpus.run("twins.ours.model.train()\n" + GO_ON)


def test_interrupts_leave_the_replicas_equal(gpus):
    gpus.run(
        "model = torch.nn.Linear(1024, 1024).to(device)\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.01)\n"
        "job = nbdist.distribute(model, optimizer)"
    )
    loop = """
while True:
    optimizer.zero_grad()
    model(torch.randn(256, 1024, device=device)).square().mean().backward()
    optimizer.step()
"""
    for _ in range(5):
        start, run = gpus.job_info().step, gpus.run(loop, background=True)
        while gpus.job_info().step < start + 3 and not run.done:
            time.sleep(0.02)
        run.interrupt()
        assert run.interrupted
        first, *others = gpus.gather("model.weight.data").values()
        assert first.isfinite().all() and all(first.equal(other) for other in others)


def test_running_out_of_memory_in_a_cell_frees_what_it_took(real_gpus):
    real_gpus.run(BUILD.format("sharded"))
    before = real_gpus.gather("torch.cuda.memory_allocated()")["trainer1"]
    code = """
def grow():
    held = torch.empty(2**28, dtype=torch.uint8, device=device)
    torch.empty(2**50, dtype=torch.uint8, device=device)
if rank == 1:
    grow()
twins.train(1)
"""
    with pytest.raises(nbdist.WorkerError, match="OutOfMemoryError"):
        real_gpus.run(code)
    real_gpus.run(GO_ON)
    assert real_gpus.gather("torch.cuda.memory_allocated()")["trainer1"] < before + 2**27


def test_running_out_of_memory_in_a_move_keeps_the_old_plan(real_gpus):
    real_gpus.run("""
model = torch.nn.Linear(8192, 8192).to(device)
job = nbdist.distribute(model, None, nbdist.Plan(place={"weight": "ps0/cpu"}))
total = job.state_dict()["weight"].sum()
""")
    # The fetched weight is kept until its cell ends, so the limit is set in another.
    real_gpus.run("""
torch.cuda.empty_cache()
if rank == 1:
    room = torch.cuda.memory_reserved() + 2**26
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
""")
    try:
        with pytest.raises(nbdist.WorkerError, match="OutOfMemoryError"):
            real_gpus.apply(None)
    finally:
        real_gpus.run("torch.cuda.set_per_process_memory_fraction(1.0)")
    assert real_gpus.plan().place == {"weight": "ps0/cpu"}
    real_gpus.apply(None)
    real_gpus.run("assert job.state_dict()['weight'].sum() == total")


def test_a_killed_trainer_is_replaced(gpus):
    run = gpus.run(f"while True: exec({SUM!r})", background=True)
    time.sleep(0.5)
    os.kill(gpus.pids["trainer1"], signal.SIGKILL)
    with pytest.raises(nbdist.WorkerError, match="trainer1 died"):
        run.wait(120)
    assert gpus.restart() == ("trainer1",)
    gpus.run("torch.backends.cudnn.allow_tf32 = False\n" + SUM)
    gpus.run(BUILD.format("mixed") + GO_ON)
