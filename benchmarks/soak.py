"""Exceptions and interrupts at random moments in training, through a real kernel.

Stock DDP, FSDP2 and an nbdist job with all three placements train in turns. After each failure, a
collective must give the right sum, and the trainers must agree on weights and steps. The
descriptors and threads of the kernel and the workers must not grow.

One case can't be undone: an exception in the middle of a stock optimizer's step on FSDP2 shards, of
which no other trainer has a copy. It must be announced, and is counted; that model is built anew.

    python -m benchmarks.soak [FAILURES [SEED]]
"""

import random
import sys
import time

import psutil

from benchmarks.report import Row, show
from tests.support.kernel import Cell, Kernel

SET_UP = """%%distributed
import signal
from torch.distributed.fsdp import fully_shard

def build(kind):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(3)))
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp2":
        fully_shard(model[0]); fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    if kind == "job":
        plan = nbdist.Plan(place={"0.weight": ("dp", None), "1.weight": "ps0/cpu"})
        nbdist.distribute(model, optimizer, plan)
    return model, optimizer

trainings = {kind: build(kind) for kind in ("ddp", "fsdp2", "job")}

def train(kind, steps):
    model, optimizer = trainings[kind]
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 16) + rank).square().mean().backward()
        optimizer.step()

def fault(*_):
    signal.setitimer(signal.ITIMER_REAL, 0.05)  # again, in case a destructor swallows this one
    raise RuntimeError("injected fault")

def check(kind, number):
    total = torch.tensor([number + 1000.0 * rank])
    dist.all_reduce(total)
    assert total.item() == 2 * number + 1000, f"wrong sum {total}"
    for steps in (0, 1):
        train(kind, steps)
        model, optimizer = trainings[kind]
        weights = [getattr(p, "full_tensor", p.detach)() for p in model.parameters()]
        bias = list(model.parameters())[-1]
        own = [w.tolist() for w in weights], float(optimizer.state[bias]["step"])
        everyones = [None, None]
        dist.all_gather_object(everyones, own)
        assert everyones[0] == everyones[1], "the trainers disagree"

signal.signal(signal.SIGALRM, fault)
for kind in trainings:
    train(kind, 2)
"""
EXCEPTION = """%%distributed
try:
    if rank == {rank}:
        signal.setitimer(signal.ITIMER_REAL, {delay})
    train({kind!r}, 10**9)
finally:
    signal.setitimer(signal.ITIMER_REAL, 0)
"""
TORN = "optimizer.step() failed"
KINDS = ("ddp", "fsdp2", "job")


def _fail_once(kernel: Kernel, kind: str, rng: random.Random) -> tuple[float, Cell]:
    """Make training fail; returns the seconds from that to the cell's end, and the cell."""
    delay = rng.uniform(0.001, 0.08)
    if rng.random() < 0.5:
        rank, start = rng.randrange(2), time.perf_counter() + delay
        cell = kernel.fail(EXCEPTION.format(rank=rank, delay=delay, kind=kind), timeout=60)
        assert cell.error.startswith(f"WorkerError: trainer{rank} raised"), cell.error
        assert "injected fault" in cell.error, cell.error
    else:
        cell = kernel.send(f"%%distributed\nprint('training')\ntrain({kind!r}, 10**9)")
        kernel.until(lambda: "training" in cell.text)
        time.sleep(delay)
        start = time.perf_counter()
        kernel.interrupt()
        assert kernel.finish(cell, timeout=60).reply["ename"] == "KeyboardInterrupt", cell.error
    return time.perf_counter() - start, cell


def soak(failures: int = 200, seed: int = 0) -> list[Row]:
    """A hang or a wrong result raises."""
    rng, times, usage, torn = random.Random(seed), [], [], 0
    with Kernel() as kernel:
        kernel.run("%dist_init -n 2 --ps 1 --device cpu")
        kernel.run(SET_UP)
        pids = kernel.value("nbdist.current().pids").values()
        processes = [psutil.Process(pid) for pid in (kernel.pid, *pids)]
        for number in range(failures):
            kind = KINDS[number % 3]
            seconds, cell = _fail_once(kernel, kind, rng)
            times.append(seconds)
            if kind == "fsdp2" and cell.reply["ename"] == "WorkerError" and TORN in cell.text:
                torn += 1
                kernel.run("%%distributed\ntrainings['fsdp2'] = build('fsdp2'); train('fsdp2', 1)")
            verdict = kernel.finish(kernel.send(f"%%distributed\ncheck({kind!r}, {number})"))
            assert verdict.error is None, f"{verdict.error}\nafter\n{cell.text}{cell.error}"
            if number % 3 == 2:
                usage.append([sum(p.num_fds() for p in processes)])
                usage[-1].append(sum(p.num_threads() for p in processes))
    # Connections are made lazily and threads end late, so compare the lows of two stretches.
    early, late = usage[1 : len(usage) // 4 + 2], usage[-(len(usage) // 4 + 1) :]
    growth = [min(u[i] for u in late) - min(u[i] for u in early) for i in (0, 1)]
    return [
        Row(f"Slowest of {failures} recoveries", max(times), None, "s", target="< 2 s"),
        Row("Descriptors gained over them", growth[0], None, "", target="0"),
        Row("Threads gained over them", growth[1], None, "", target="0"),
        Row("Exceptions inside a step on FSDP2 shards, announced", torn, None, ""),
    ]


def measure() -> list[Row]:
    return soak()


if __name__ == "__main__":
    show(soak(*map(int, sys.argv[1:])))
