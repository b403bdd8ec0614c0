"""A tensor-parallel step on 2 trainers, beside `parallelize_module` on the same global batch.

Two transformer blocks in Megatron's layout; a step is forward, backward and AdamW. Under nbdist
each trainer passes its own 4 rows. Under `parallelize_module` both pass all 8, as it requires, so
it is spared joining the batches. The two take turns, and each figure is a median.
"""

import copy
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import nbdist
from benchmarks.report import Row, show

BATCH, HEAD = 8, 16
SHAPES = ((64, 16, "<= 0.6"), (256, 128, "<= 0.95"))  # width, length, target
ROUNDS, STEPS = 6, 5


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.norm1(x)
        q, k, v = (f(h).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def parallelized(model: nn.Module, device: torch.device) -> nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    styles = {name: parallel.ColwiseParallel() for name in ("q", "k", "v", "up")}
    styles |= {name: parallel.RowwiseParallel() for name in ("o", "down")}
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for block in model:
        parallel.parallelize_module(block, mesh, styles)
    return model


def step(
    model: nn.Module, optimizer: torch.optim.Optimizer, x: torch.Tensor
) -> tuple[float, float]:
    start = time.perf_counter()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    value = loss.item()
    return (time.perf_counter() - start) * 1e3, value


def race(width: int, length: int) -> dict[str, list[float]]:
    """On the trainers: each side's milliseconds, at one length and then at a new one each step."""
    torch.manual_seed(0)
    device, rank = nbdist.comm.world().device, dist.get_rank()
    model = nn.Sequential(Block(width), Block(width)).to(device)
    peer = parallelized(copy.deepcopy(model), device)
    optimizers = [torch.optim.AdamW(m.parameters(), foreach=False) for m in (model, peer)]
    place = {"*.q.weight": ("tp", None), "*.up.weight": ("tp", None)}
    job = nbdist.distribute(model, optimizers[0], nbdist.Plan(mesh={"tp": 2}, place=place))

    def both(lengths: list[int]) -> list[float]:
        batches = [torch.randn(BATCH, n, width, device=device) for n in lengths]
        ours = [step(model, optimizers[0], x.chunk(2)[rank]) for x in batches]
        theirs = [step(peer, optimizers[1], x) for x in batches]
        loss = torch.tensor(ours[-1][1] / 2, device=device)
        dist.all_reduce(loss)
        assert abs(loss.item() / theirs[-1][1] - 1) < 1e-2, "the two must do the same work"
        return [statistics.median(taken for taken, _ in side) for side in (ours, theirs)]

    both([length] * 3)
    steady = [both([length] * STEPS) for _ in range(ROUNDS)]
    changing = both(list(range(length + 1, length + 1 + STEPS)))
    job.close()
    return {"steady": list(map(statistics.median, zip(*steady, strict=True))), "changing": changing}


def measure() -> list[Row]:
    rows = []
    with nbdist.Cluster(workers=2) as cluster:
        for width, length, target in SHAPES:
            times = cluster.call(race, width, length)["trainer0"]
            name = f"Tensor-parallel step, width {width}"
            peer = "ms", "`parallelize_module`"
            rows.append(Row(f"{name}, length {length}", *times["steady"], *peer, target))
            rows.append(Row(f"{name}, a length not seen before", *times["changing"], *peer))
    return rows


if __name__ == "__main__":
    show(measure())
