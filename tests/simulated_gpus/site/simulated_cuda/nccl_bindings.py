"""What a build with NCCL adds to ``torch._C``."""

from datetime import timedelta

import _simulated_cuda as native
import torch


def install():
    c10d = torch._C._distributed_c10d
    native.bind_nccl(c10d)
    c10d._DEFAULT_PG_NCCL_TIMEOUT = timedelta(minutes=10)
    c10d.Logger.set_runtime_stats_and_log = lambda self: None  # DDP has no timer for this device
    torch._C._nccl_version = lambda: 2 << 32 | 28 << 16 | 9
    torch._C._nccl_version_suffix = lambda: b"simulated"
