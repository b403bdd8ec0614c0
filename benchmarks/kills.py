"""A trainer is killed at a random moment of training. The resumed run must equal an unbroken one.

Each round trains under one of the plans below, kills any trainer, restarts it, runs the cell again
with ``resume=True``, and trains on. Weights, buffers, table rows, optimizer state and rates are
then compared with plain PyTorch's, in float64. A difference, a warning or a hang raises.

    python -m benchmarks.kills [KILLS [SEED [TRAINERS]]]
"""

import os
import random
import signal
import statistics
import sys
import time

import nbdist
from benchmarks.report import Row, show
from nbdist import Plan
from tests.job.resumed_runs import Setup, check

SPREAD = {"hidden.weight": "ps0", "head.*": "ps1", "gain": "ps0"}
SETUPS = [
    Setup(),
    Setup(Plan(place={"*": "ps"}), table=True),
    Setup(optimizers=2, clip=True),
    Setup(Plan(place=SPREAD)),
    Setup(Plan(place={"hidden.weight": "ps1"}, run={"head": "ps0"}), table=True, optimizers=2),
    Setup(Plan(place=SPREAD), table=True, clip=True),
]
BUILD = """
import warnings
from tests.job.resumed_runs import Training
with warnings.catch_warnings():
    warnings.filterwarnings("error", "Job 'model'")
    training = Training(setup, resume={})
"""


def kill_once(cluster: nbdist.Cluster, setup: Setup, rng: random.Random) -> float:
    """Returns the seconds that resuming took, once the trainer had been replaced."""
    victim = rng.choice(cluster.trainers)
    cluster.push(setup=setup)
    cluster.run(f"nbdist.job.close_all(){BUILD.format(rng.random() < 0.5)}training.train(2)")
    run = cluster.run("training.train(10**9)", background=True)
    while (seen := cluster.job_info().step) < 4:
        assert not run.done, run.error
    time.sleep(rng.uniform(0, 0.03))
    os.kill(cluster.pids[victim], signal.SIGKILL)
    try:
        run.wait(120)
    except nbdist.WorkerError as error:
        assert (error.kind, error.worker) == ("Died", victim), error
    assert cluster.restart() == (victim,)
    cluster.push(setup=setup)
    started = time.perf_counter()
    cluster.run(BUILD.format(True))
    seconds = time.perf_counter() - started
    cluster.run("training.train(3)")
    first, result = cluster.pull("training.first, training.result()")
    what = f"{victim} was killed at step {first} of {setup}"
    assert first >= seen - 1, f"{what}, but step {seen} had been reached"
    check(result, setup, len(cluster.trainers), what)
    return seconds


def soak(kills: int = 50, seed: int = 0, trainers: int = 2) -> list[Row]:
    rng, times = random.Random(seed), []
    with nbdist.Cluster(trainers, 2, device="cpu", namespace={}) as cluster:
        for number in range(kills):
            times.append(kill_once(cluster, SETUPS[(seed + number) % len(SETUPS)], rng))
            print(f"{number + 1} of {kills} resumed runs are right", file=sys.stderr, flush=True)
    return [
        Row("Kills after which the run equals an unbroken one", len(times), None, "", "", "all"),
        Row("Median time of the cell that resumes", statistics.median(times), None, "s"),
    ]


def measure() -> list[Row]:
    return soak()


if __name__ == "__main__":
    show(soak(*map(int, sys.argv[1:])))
