"""Steps whose blocks Inductor has compiled, beside FSDP2's and `parallelize_module`'s.

Both sides call ``block.compile()`` on each block, and use one backend: gloo, or NCCL on GPUs. Most
of a run is compiling, which is not timed.
"""

from benchmarks import racing
from benchmarks.racing import Race, Side
from benchmarks.report import Row, show
from benchmarks.workloads import Blocks

PAIRS = ("ZeRO-3", "FSDP2", "bfloat16"), ("tensor parallel", "parallelize_module", None)
WORKLOAD = Blocks(rows=4, length=128, width=256, depth=4)


def measure(workload: Blocks = WORKLOAD, rounds: int = 15) -> list[Row]:
    rows, backend = [], racing.BACKENDS[-1]
    with racing.trainers(backend) as ours, racing.plain_processes() as theirs:
        for kind, peer, dtype in PAIRS:
            calls = {kind: ours, peer: theirs}
            sides = {name: Side(call, name, backend, True, dtype) for name, call in calls.items()}
            timings = Race(workload, sides).steady(rounds, 2)
            work = f"Compiled step, {kind}, {dtype or 'float32'}, {workload}, {backend}"
            rows.append(Row(work, timings[kind].wall, timings[peer].wall, "ms", peer, "<= 1"))
    return rows


if __name__ == "__main__":
    show(measure())
