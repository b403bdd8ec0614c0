"""What nbdist adds to the host's work: a deep, narrow Llama beside one plain process.

Each of 2 trainers has 8 tokens, and so has the one process. On GPUs this work is what can keep a
device waiting. CPU time, which leaves out waiting, is the steadier figure on a busy machine.
"""

from benchmarks.racing import BACKENDS, Race, Side, plain_processes, trainers
from benchmarks.report import Row, show
from benchmarks.workloads import TinyLlama

TARGETS = {"tensor parallel": "<= 2.2", "ZeRO-3": "<= 1.6"}


def measure() -> list[Row]:
    rows, peer = [], ("ms", "one process")
    with trainers(BACKENDS[0]) as ours, plain_processes(1) as alone:
        for kind, target in TARGETS.items():
            sides = {kind: Side(ours, kind, BACKENDS[0]), "alone": Side(alone, "plain", None)}
            own, plain = Race(TinyLlama(1, 8), sides).steady(rounds=20, steps=2).values()
            rows.append(Row(f"Step, {kind}, 32-layer Llama", own.wall, plain.wall, *peer, target))
            rows.append(Row("Its CPU time on one trainer", own.cpu, plain.cpu, *peer))
    return rows


if __name__ == "__main__":
    show(measure())
