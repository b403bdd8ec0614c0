"""Scripts written for torchrun run in cells as they are, and can be run again."""

import pytest
import torch

COMMON = """%%distributed
import os
import torch.nn as nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
inputs, targets = torch.randn(8, 4), torch.randn(8, 2)
"""
LOOP = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    nn.functional.mse_loss(model(inputs[rows]), targets[rows]).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
SCRIPTS = {
    "ddp": f"""
dist.init_process_group("gloo")
rows = slice(int(os.environ["RANK"]), None, dist.get_world_size())
model = nn.parallel.DistributedDataParallel(model)
{LOOP}
dist.destroy_process_group()
""",
    "fsdp2": f"""
from torch.distributed.fsdp import fully_shard
dist.init_process_group("gloo", rank=rank, world_size=world_size)
rows = slice(rank, None, world_size)
fully_shard(model[0]); fully_shard(model)
{LOOP}
with torch.no_grad(): model(inputs)
dist.destroy_process_group()
""",
    "parallelize_module": f"""
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
mesh, rows = init_device_mesh("cpu", (2,)), slice(None)
parallelize_module(model, mesh, {{"0": ColwiseParallel(), "2": RowwiseParallel()}})
{LOOP}
""",
    "accelerate": """
from accelerate import Accelerator
accelerator = Accelerator(cpu=True)
assert accelerator.num_processes == 2
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, targets), batch_size=4)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for _ in range(3):
    for x, y in loader:
        accelerator.backward(nn.functional.mse_loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
accelerator.end_training()
""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_trains_as_one_process_would(kernel, name):
    reference = {"torch": torch, "rows": slice(None)}
    exec(COMMON.partition("\n")[2] + LOOP, reference)
    for _ in range(2):
        kernel.run(COMMON + SCRIPTS[name])
        outputs = kernel.value("c.pull('model')(c.pull('inputs')).tolist()")
        torch.testing.assert_close(torch.tensor(outputs), reference["model"](reference["inputs"]))
