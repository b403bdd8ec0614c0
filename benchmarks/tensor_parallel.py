"""A tensor-parallel step on 2 trainers, beside `parallelize_module` on the same global batch.

Both split each block in Megatron's layout, and keep the rest whole. Under nbdist each trainer
passes its own rows. Under `parallelize_module` both pass all, as it requires.
"""

from benchmarks import racing
from benchmarks.racing import Race, rows_of
from benchmarks.report import Row, show
from benchmarks.workloads import Blocks, DistilGPT2

RACES = (  # the workload, rounds, steps in a round, and the target on the channel
    (Blocks(rows=4, length=16, width=64), 15, 4, "<= 0.6"),
    (Blocks(rows=4, length=128, width=256), 9, 1, "<= 0.95"),
    (DistilGPT2(rows=1, length=64), 6, 1, "<= 1"),
)


def measure() -> list[Row]:
    rows = []
    with racing.contestants() as sides:
        for workload, rounds, steps, target in RACES:
            race = Race(workload, sides("tensor parallel", "parallelize_module"))
            name = f"Tensor-parallel step, {workload}"
            rows += rows_of(name, race.steady(rounds, steps), target)
            if isinstance(workload, Blocks):
                timings = race.run([[workload.length + more] for more in range(1, 7)])
                rows += rows_of(f"{name}, a length not seen before", timings, None)
    return rows


if __name__ == "__main__":
    show(measure())
