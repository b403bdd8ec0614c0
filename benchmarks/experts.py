"""A step of a Mixtral on 2 trainers with its experts split, beside the same under ZeRO-3.

The experts outweigh the activations, so ZeRO-3 moves more by gathering them than their tokens are.
"""

import torch
from torch import nn

import nbdist
from benchmarks import racing
from benchmarks.racing import Race, Side, Training
from benchmarks.report import Row, show
from benchmarks.workloads import Workload


class SmallMixtral(Workload):
    """Two layers of 8 experts, of which each token takes 2. They hold 96% of its 13M weights."""

    def build(self) -> nn.Module:
        from transformers import MixtralConfig, MixtralForCausalLM

        sizes = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 256}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = MixtralConfig(num_hidden_layers=2, output_router_logits=True, **sizes, **heads)
        return MixtralForCausalLM(config)

    def batch(self, length: int, generator: torch.Generator) -> torch.Tensor:
        return torch.randint(256, (2 * self.rows, length), generator=generator)


def _received_in_a_step(length: int) -> int:
    nbdist.comm.meter.reset()
    Training.current.step(Training.current.batch(length))
    return int(nbdist.comm.meter.report().table.rows["bytes"].sum())


def measure(backends: tuple[str, ...] = racing.BACKENDS) -> list[Row]:
    workload, rows = SmallMixtral(rows=2, length=128), []
    for backend in backends:
        with racing.trainers(backend) as ours, racing.trainers(backend) as theirs:
            kinds = {"expert parallel": ours, "ZeRO-3": theirs}
            sides = {kind: Side(call, kind, backend) for kind, call in kinds.items()}
            times = [timing.wall for timing in Race(workload, sides).steady(9, 1).values()]
            sizes = [sum(call(_received_in_a_step, workload.length)) for call in (ours, theirs)]
        rows.append(Row(f"Expert-parallel step, {backend}", *times, "ms", "ZeRO-3", "< 1"))
    return [*rows, Row("Its traffic", *(n / (1 << 20) for n in sizes), "MiB", "ZeRO-3", "< 1")]


if __name__ == "__main__":
    show(measure())
