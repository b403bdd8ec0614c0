"""One model with a dynamic table on servers, a tensor-parallel body and a remote module.

It is edited live, interrupted, saved, restored under another plan and exported. Plain PyTorch, in
this process, says where its weights must end up.
"""

import pytest
import torch

from tests.scripts.launching import torchrun
from tests.support.kernel import Kernel

DEFINITIONS = """
import time
import torch
from torch import nn
import nbdist

IDS = 20

class Net(nn.Module):
    def __init__(self, table, head):
        super().__init__()
        self.table, self.head = table, head
        self.fc1, self.fc2 = nn.Linear(4, 7), nn.Linear(7, 4)

    def forward(self, ids):
        x = self.table(ids).mean(1)
        return self.head(x + self.fc2(self.fc1(x).tanh()))

def first_rows():
    return torch.linspace(-1, 1, 4 * IDS).double().view(IDS, 4).sin()

def loss_of(model, step, rank):
    generator = torch.Generator().manual_seed(2 * step + rank)
    ids = torch.randint(IDS, (3 + rank, 2), generator=generator)
    return (model(ids) - ids.double().cos()).square().mean()

def start(plan):
    torch.manual_seed(0)
    model = Net(nbdist.DynamicEmbedding(4), nbdist.RemoteModule("ps1", nn.Linear, (4, 2))).double()
    model.table.upsert(torch.arange(IDS), first_rows())
    optimizer = torch.optim.Adagrad(model.parameters(), 0.05, initial_accumulator_value=0.1)
    return model, optimizer, nbdist.distribute(model, optimizer, plan)

def train(model, optimizer, job, last):
    while job.step < last:
        loss_of(model, job.step, rank).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.01)
"""
FIRST = """%%distributed --background
model, optimizer, job = start(nbdist.Plan(mesh={"tp": 2}, place={"fc1.weight": ("tp", None)}))
train(model, optimizer, job, 10**9)
"""
EDITS = """
c = nbdist.current()
while not c.jobs():
    time.sleep(0.05)
c.apply(nbdist.Plan(place={"fc1.weight": ("dp", None), "table": "ps0"}, run={"head": "trainer1"}))
c.apply(nbdist.Plan(mesh={"tp": 2}, place={"fc2.weight": (None, "tp"), "fc2.bias": "ps"}))
c.gather("job.step")
%dist_interrupt
%dist_save run
last = c.job_info().step + 4
"""
RESTORED = """%%distributed
model, optimizer, job = start(nbdist.Plan(mesh={"tp": 2}, place={"fc1.weight": ("tp", None)}))
job.load("run")
assert job.step == last - 4 > 0
train(model, optimizer, job, last)
state = {name: value for name, value in job.state_dict().items() if "table" not in name}
state["table.weight"] = model.table.eval()(torch.arange(IDS)).detach()
if rank == 0:
    torch.save(state, "result.pt")
"""


def reference(steps):
    names = {}
    exec(DEFINITIONS, names)
    torch.manual_seed(0)
    table = torch.nn.Embedding.from_pretrained(names["first_rows"](), freeze=False)
    model = names["Net"](table, torch.nn.Linear(4, 2)).double()
    optimizer = torch.optim.Adagrad(model.parameters(), 0.05, initial_accumulator_value=0.1)
    for step in range(steps):
        (sum(names["loss_of"](model, step, rank) for rank in (0, 1)) / 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.slow
def test_edited_interrupted_saved_restored_and_exported(tmp_path):
    result = tmp_path / "result.pt"
    with Kernel(cwd=tmp_path) as kernel:
        kernel.run("%dist_init -n 2 --ps 2 --device cpu")
        for cell in DEFINITIONS, FIRST, EDITS, RESTORED, "%dist_export train.py":
            kernel.run(cell)
        expected = reference(kernel.value("last"))
        kernel.run("%dist_shutdown")
    torch.testing.assert_close(torch.load(result), expected, rtol=0, atol=1e-7)

    result.unlink()
    status, output = torchrun(tmp_path / "train.py", 4)
    assert status == 0, output
    torch.testing.assert_close(torch.load(result), expected, rtol=0, atol=1e-7)
