"""Stock DDP is noticed, through a private API, before it can fork a table."""

import subprocess
import sys

SCRIPT = """
import pytest, torch, torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from nbdist.ps.tables import DynamicEmbedding

dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
model = torch.nn.Sequential(DynamicEmbedding(2), torch.nn.Linear(2, 1))
ddp = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
with pytest.raises(RuntimeError, match="nbdist.distribute"):
    ddp(torch.tensor([1]))
assert model(torch.tensor([1])).shape == (1, 1)
"""


def test_stock_ddp_is_refused():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
