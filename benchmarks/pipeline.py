"""A step over 2 stages with 8 microbatches, beside `ScheduleGPipe` on the same global batch.

Under nbdist the model is unmodified, and each trainer passes its own rows to it. For
`ScheduleGPipe` it is cut by hand at the same block, and the loss is moved out of it.
"""

import gc
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import nbdist
from benchmarks import racing
from benchmarks.racing import Race, Training, rows_of
from benchmarks.report import Row, show
from benchmarks.workloads import Block, Workload

MICROBATCHES = 8
VOCABULARY = 256


def cross_entropy(logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1).flatten())


class Decoder(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return cross_entropy(self.head(self.blocks(self.embed(ids))), ids)


@dataclass(frozen=True)
class Decoding(Workload):
    width: int
    depth: int = 4

    def __str__(self) -> str:
        return f"width {self.width}"

    def build(self) -> nn.Module:
        return Decoder(self.width, self.depth)

    def batch(self, length: int, generator: torch.Generator) -> torch.Tensor:
        return torch.randint(VOCABULARY, (2 * self.rows, length), generator=generator)

    def loss(self, model: nn.Module, x: torch.Tensor) -> torch.Tensor:
        return model(x)


class Pipelining(Training):
    def __init__(self, workload: Decoding, kind: str, *rest: Any) -> None:
        super().__init__(workload, kind, *rest)
        model, cut, self.schedule = self.model, workload.depth // 2, None
        if kind == "stages":
            plan = nbdist.Plan({"pp": 2}, stages=[f"blocks.{cut}"], microbatches=MICROBATCHES)
            nbdist.distribute(model, self.optimizer, plan)
            return
        halves = (model.embed, model.blocks[:cut]), (model.blocks[cut:], model.head)
        self.model = nn.Sequential(*halves[dist.get_rank()])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4)
        stage = PipelineStage(self.model, dist.get_rank(), 2, next(model.parameters()).device)
        self.schedule = ScheduleGPipe(stage, MICROBATCHES, cross_entropy)

    def batch(self, length: int) -> torch.Tensor:
        if self.schedule is None:
            return super().batch(length)
        return self.workload.batch(length, self.generator).to(self.device)

    def step(self, x: torch.Tensor) -> float:
        """Only the last stage has the peer's loss. The race compares the mean over processes."""
        if self.schedule is None:
            return super().step(x)
        losses: list[torch.Tensor] = []
        if dist.get_rank() == 0:
            self.schedule.step(x)
        else:
            self.schedule.step(target=x, losses=losses, return_outputs=False)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return 2 * torch.stack(losses).mean().item() if losses else 0.0


def _megabytes() -> tuple[float, float]:
    """Of all tensors that this trainer has between steps, and of the whole model with AdamW."""
    gc.collect()
    tensors = [one for one in gc.get_objects() if type(one) in (torch.Tensor, nn.Parameter)]
    storages = {id(storage): storage for storage in (one.untyped_storage() for one in tensors)}
    whole = sum(3 * one.numel() * one.element_size() for one in Training.current.model.parameters())
    return sum(one.nbytes() for one in storages.values()) / 1e6, whole / 1e6


RACES = (  # the workload, rounds, and steps in a round
    (Decoding(rows=4, length=16, width=64), 9, 2),
    (Decoding(rows=8, length=64, width=256), 6, 1),
)


def measure() -> list[Row]:
    rows = []
    with racing.contestants() as sides:
        contestants = sides("stages", "ScheduleGPipe")
        for workload, rounds, steps in RACES:
            timings = Race(workload, contestants, Pipelining).steady(rounds, steps)
            rows += [
                replace(row, target="<= 1.1")
                for row in rows_of(f"Step over 2 stages, {workload}", timings, None)
            ]
        held, whole = max(contestants[racing.BACKENDS[0]].call(_megabytes))
        name = f"Parameters and optimizer state on the fuller of 2 stages, {workload}"
        rows.append(Row(name, held, whole, "MB", "the whole model", "<= 0.55"))
    return rows


if __name__ == "__main__":
    show(measure())
