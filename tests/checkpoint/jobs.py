"""A model with one of everything that a checkpoint holds, and a loop that can be resumed."""

import torch
import torch.distributed as dist
from torch import nn, optim

import nbdist

SPREAD = nbdist.Plan(
    mesh={"dp": 2, "tp": 2},
    place={
        "mlp.0.weight": ("tp", None),
        "words.weight": ("dp", None),
        "wide.weight": "ps",
        "wide.bias": "ps1",
    },
    ps_min_block=4,
)


class Net(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.users = nbdist.DynamicEmbedding(4, init_std=1.0, max_rows=30, evict="lfu")
        self.words = nn.Embedding(5, 4)
        self.mlp = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 7))
        self.wide = nn.Linear(7, 4)
        self.head = nn.Linear(4, 5, bias=False)
        self.head.weight = self.words.weight
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("shift", torch.randn(4))

    def forward(self, ids):
        x = self.users(ids) + self.words(ids % 5) + self.shift
        return self.head(self.wide(self.mlp(x))) * self.gain


class Run:
    """The same global batches for any number of trainers, or with ``plan=False`` for none."""

    def __init__(self, plan=None, seed=0, width=6, optimizer=optim.AdamW):
        torch.manual_seed(seed)
        self.model = model = Net(width).double()
        vectors = [p for p in model.parameters() if p.ndim < 2]
        matrices = [p for p in model.parameters() if p.ndim == 2]
        self.optimizer = optimizer([{"params": vectors, "lr": 0.05}, {"params": matrices}], lr=0.02)
        self.scheduler = optim.lr_scheduler.StepLR(self.optimizer, 2, 0.7)
        self.extra = {"scheduler": self.scheduler}
        self.job = None if plan is False else nbdist.distribute(model, self.optimizer, plan)
        self.part = (0, 1) if plan is False else (dist.get_rank(), dist.get_world_size())

    def train(self, start, stop):
        rank, trainers = self.part
        losses = []
        for step in range(start, stop):
            ids = torch.randint(-25, 25, (12,), generator=torch.Generator().manual_seed(step))
            ids = ids.chunk(trainers)[rank]
            loss = nn.functional.cross_entropy(self.model(ids), ids.abs() % 5)
            loss.backward()
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def state(self):
        """Everything, whole. A table's clock moves on at each load, so it is left out."""
        model = {name: value.clone() for name, value in self.model.state_dict().items()}
        model["users.progress"] = model["users.progress"][:2]
        optimizer = self.optimizer.state_dict()
        rates = [group["lr"] for group in optimizer["param_groups"]]
        moments = {i: {k: v.clone() for k, v in s.items()} for i, s in optimizer["state"].items()}
        if dist.is_initialized():
            dist.barrier()  # or a faster trainer's next batch adds rows to what this one reads
        return model, moments, rates, self.scheduler.last_epoch
