"""nbdist's own groups on GPUs, and what aborts and recoveries do to NCCL."""

import os
import signal
import time

import pytest
import torch

import nbdist
from tests.gpu.test_gpu_recovery import SUM
from tests.scripts.launching import torchrun
from tests.simulated_gpus.activity import needs_simulator

START = """
import os, time
from unittest import mock
from nbdist import comm
from nbdist.comm import communicator
g, x = comm.group(range(world_size)), torch.ones(4, device=device)
g.all_reduce(torch.ones(1, device=device), None).wait()
torch.cuda.synchronize()
nccls = lambda: [backend for one in communicator.every() for backend in one.nccl]
"""
OWN_SUM = """
total = torch.ones(1, device=device)
g.all_reduce(total, None).wait()
assert total.item() == world_size
"""


@pytest.fixture
def nccl(real_gpus):
    if not real_gpus.gather("nbdist.comm.world().nccl")["trainer0"]:
        pytest.skip("These trainers don't use NCCL.")
    real_gpus.run(START)
    yield real_gpus
    real_gpus.run(START + SUM + OWN_SUM)


def values(cluster, expression):
    return list(cluster.gather(expression).values())


@pytest.mark.parametrize("launch", ["main", "side"])
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_uneven_collectives_are_right_across_streams(real_gpus, launch, step):
    real_gpus.run(f"""
g, n = nbdist.comm.group(range(world_size)), world_size
main, side = torch.cuda.current_stream(), torch.cuda.Stream()
sizes = [3 * i for i in range(n)]
def on_gpu(values):
    return torch.zeros({step} * len(values), device=device)[::{step}].copy_(values)
ramp = torch.arange(float(sum(sizes)))
own = ramp.split(sizes)[rank]
summed, copied, whole = (on_gpu(ramp * (rank + 1)) for _ in range(3))
gathered, passed, piece, mine = on_gpu(0 * ramp), on_gpu(0 * ramp), on_gpu(0 * own), on_gpu(own)
side.wait_stream(main)
with torch.cuda.stream({launch}):
    works = [
        g.all_reduce(summed, None),
        g.broadcast(copied, 1, None),
        g.all_gather(gathered, mine, sizes, None),
        g.reduce_scatter(piece, whole, sizes, None),
        g.exchange({{(rank + 1) % n: whole}}, {{(rank - 1) % n: passed}}, None),
    ]
with torch.cuda.stream(main if {launch} is side else side):
    for work in works:
        work.wait()
    found = [one.tolist() for one in (summed, copied, gathered, piece, passed)]
total = n * (n + 1) / 2
expected = [ramp * total, ramp * 2, ramp, own * total, ramp * ((rank - 1) % n + 1)]
assert found == [one.tolist() for one in expected], found
torch.cuda.synchronize()
""")


def test_one_abort_ends_several_stuck_communicators(nccl, capfd):
    code = """
other = dist.new_group()
if rank == 1:
    raise ValueError("only here")
g.all_reduce(torch.ones(4, device=device), None)
dist.all_reduce(torch.ones(4, device=device), group=other, async_op=True)
dist.all_reduce(x)
x.sum().item()
"""
    with pytest.raises(nbdist.WorkerError, match="only here"):
        nccl.run(code)
    nccl.wait(60)
    assert "NCCL has not stopped" not in capfd.readouterr().out
    nccl.run("dist.all_reduce(y := torch.ones(1, device=device), group=other); y.item()")
    nccl.run("dist.destroy_process_group(other)")


def test_an_abort_ends_in_time_though_calls_into_nccl_raise_or_hang(nccl):
    nccl.run("""
import threading
from nbdist.comm import nccl_abort
release = threading.Event()
raising, hanging, last = mock.Mock(), mock.Mock(), mock.Mock()
raising.abort.side_effect, hanging.abort.side_effect = RuntimeError, release.wait
with mock.patch.object(nccl_abort, "_ABORT_SECONDS", 0.5):
    nccl_abort.abort_together([raising, hanging, last])
release.set()
last.abort.assert_called_once()
""")


def test_a_host_sync_behind_a_lone_collective_is_a_deadlock_in_a_loop(nccl):
    code = """
model = torch.nn.Linear(4, 4).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
job = nbdist.distribute(model, optimizer)
for step in range(5):
    model(torch.ones(4, device=device)).sum().backward()
    optimizer.step()
    if rank == 0 and step == 2:
        dist.all_reduce(x); x[0].item()
"""
    with pytest.raises(nbdist.WorkerError, match=r"Deadlock[\s\S]*trainer0 waits in all_reduce"):
        nccl.run(code)


def test_host_work_beside_an_asynchronous_collective_is_no_deadlock(nccl):
    nccl.run("""
if rank == 0:
    work = dist.all_reduce(x, async_op=True)
    time.sleep(2)
g.share(b"", "the host's work")
if rank:
    work = dist.all_reduce(x, async_op=True)
work.wait()
assert x[0].item() == world_size
""")


def test_an_error_with_nothing_in_flight_rebuilds_no_communicator(nccl):
    nccl.run("before = nccls()")
    with pytest.raises(nbdist.WorkerError, match="NameError"):
        nccl.run(SUM + OWN_SUM + "g.share(b'', 'all have finished')\nmisspelt")
    nccl.run("assert len(before) >= 2 and list(map(id, before)) == list(map(id, nccls()))")
    nccl.run("del before")


@needs_simulator
def test_groups_and_sends_share_one_non_blocking_communicator(nccl):
    nccl.run("""
from tests.simulated_gpus.activity import recording, so_far
with recording() as did:
    comm.group(range(world_size), "another").all_reduce(x, None).wait()
    peers = [i for i in range(world_size) if i != rank]
    inbox = {i: torch.empty_like(x) for i in peers}
    comm.group(range(world_size), "a third").exchange(dict.fromkeys(peers, x), inbox, None).wait()
assert not did.communicators and len({one.communicator for one in did.collectives}) == 1
assert not any(one.blocking for one in so_far().communicators)
""")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("g.all_reduce(x[: 4 - rank % 2], None)", "of 3 float32"),
        ("comm.group(range(world_size), f'g{rank % 2}').all_reduce(x, None)", "on 'g1'"),
        ("g.exchange({rank ^ 1: x}, {rank ^ 1: x[: 4 - rank % 2].clone()}, None)", "expects 12"),
    ],
)
def test_nbdists_own_calls_are_compared(nccl, call, words):
    with pytest.raises(nbdist.WorkerError, match=f"Mismatch.*{words}"):
        nccl.run(f"{call}.wait(); torch.cuda.synchronize()")


def test_the_default_groups_backend_is_called_nccl(nccl):
    nccl.run("assert dist.get_backend() == 'nccl'\ndist.all_reduce(torch.ones(1))")


def test_a_shield_on_autograds_thread_holds_an_abort_back(nccl):
    nccl.run("""
import threading
def hook(gradient):
    with comm.shield():
        aborter.start()
        time.sleep(0.2)
        seen.append((threading.current_thread() is threading.main_thread(), comm.aborted()))
seen, aborter = [], threading.Thread(target=comm.abort, args=[30])
y = x.clone().requires_grad_()
y.register_hook(hook)
y.sum().backward()
aborter.join()
""")
    with pytest.raises(nbdist.WorkerError, match="Aborted"):
        nccl.run(OWN_SUM)
    assert set(values(nccl, "seen[0]")) == {(False, False)}


@pytest.mark.parametrize(
    "launch", ["g.all_reduce(buffer, None)", "dist.all_reduce(buffer, async_op=True)"]
)
def test_a_buffer_is_freed_while_the_gpu_is_still_behind(nccl, launch):
    nccl.run(f"""
if rank:
    g.share(b"", "trainer0 has measured")
before = torch.cuda.memory_allocated()
buffer = torch.ones(2**20, device=device)
{launch}.wait()
del buffer
grown = torch.cuda.memory_allocated() - before
if rank == 0:
    g.share(b"", "trainer0 has measured")
torch.cuda.synchronize()
""")
    assert values(nccl, "grown")[0] < 2**20


def test_each_update_behind_an_aborted_reduction_is_told(nccl):
    code = """
spoiled = []
for step in range(4):
    if rank == 1 and step == 2:
        g.share(b"", "the others have queued all")
        raise ValueError("only here")
    g.all_reduce(x, None).wait()
    comm.protect(0.5, lambda step=step: spoiled.append(step))
g.share(b"", "the others have queued all")
torch.cuda.synchronize()
"""
    with pytest.raises(nbdist.WorkerError, match="only here"):
        nccl.run(code)
    nccl.wait(60)
    assert values(nccl, "spoiled")[:2] == [[2, 3], []]


def test_survivors_are_told_when_a_trainer_dies_after_the_vote(nccl, capfd):
    """The victim's GPU is held back, so it votes for a step whose reduction it never runs."""
    code = """
model = torch.nn.Linear(4, 4).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
job = nbdist.distribute(model, optimizer)
for step in range(3):
    loss = model(x).sum()
    if step == 2 and rank == 1:
        model.bias.register_hook(lambda _: torch.cuda._sleep(10**12))
    loss.backward()
    optimizer.step()
torch.cuda.synchronize()
"""
    run = nccl.run(code, background=True)
    while not run.done and not (nccl.jobs() and nccl.job_info().step == 3):
        time.sleep(0.05)
    time.sleep(0.3)
    os.kill(nccl.pids["trainer1"], signal.SIGKILL)
    with pytest.raises(nbdist.WorkerError, match="trainer1 died"):
        run.wait(120)
    nccl.wait(60)
    nccl.restart()
    nccl.run("torch.backends.cudnn.allow_tf32 = False")
    assert "its weights and optimizer state may be corrupt" in "".join(capfd.readouterr())
    with pytest.raises(nbdist.WorkerError, match=r"ResumeError.*may be corrupt"):
        nccl.run("nbdist.distribute(torch.nn.Linear(1, 1).to(device), None, resume=True)")


def test_a_device_side_assert_ends_no_process_and_frees_the_others(nccl):
    pids = dict(nccl.pids)
    code = """
comm.protect()
if rank == 1:
    torch._assert_async(torch.zeros((), device=device))
dist.all_reduce(x)
x.sum().item()
"""
    with pytest.raises(nbdist.WorkerError, match="CUDA error"):
        nccl.run(code)
    for switch in "RETHROW_CUDA_ERRORS", "ENABLE_MONITORING":
        assert set(values(nccl, f"os.environ['TORCH_NCCL_{switch}']")) == {"0"}
    assert nccl.pids == pids
    nccl.restart(on=1)
    nccl.run("torch.backends.cudnn.allow_tf32 = False")


needs_nccl = pytest.mark.skipif(not torch.distributed.is_nccl_available(), reason="No NCCL.")


@needs_nccl
def test_nccl_can_run_among_trainers_on_one_gpu(monkeypatch):
    monkeypatch.setenv("NBDIST_SHARED_GPU_NCCL", "1")
    with nbdist.Cluster(2, gpus=[0], namespace={}) as cluster:
        cluster.run(START + SUM + OWN_SUM + "assert g.backend_name(device) == 'nccl'")
        assert len(set(values(cluster, "os.environ['NCCL_HOSTID']"))) == 2


SCRIPT = """
import torch, nbdist
run = nbdist.init()
x = torch.ones(1, device=run.device)
everyone = nbdist.comm.group([0, 1])
everyone.all_reduce(x, None).wait()
if run.rank == 0:
    everyone.all_reduce(x, None).wait()
    x.item()
everyone.share(b"", "a vote")
"""


@needs_nccl
@pytest.mark.slow
def test_a_deadlock_on_the_gpu_ends_a_script(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    env = {"NBDIST_SHARED_GPU_NCCL": "1", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    status, output = torchrun(script, 2, **env)
    assert status != 0 and "trainer0 waits in all_reduce" in output, output
