"""scripts/on-simulated-gpus, and what needs a process of its own."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "on-simulated-gpus"


def run(*arguments, **env):
    command = [SCRIPT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env)


@pytest.mark.parametrize("arguments", [[], [2], [0, "true"], [17, "true"], ["two", "true"]])
def test_bad_arguments_get_the_usage(arguments):
    done = run(*arguments)
    assert done.returncode == 2 and "from 1 to 16" in done.stderr


def test_a_python_without_torch_loads_nothing_and_leaves_nothing():
    code = """
import os, sys
print(os.environ["SIMULATED_GPUS_FOLDER"])
sys.exit(1 if "libtorch" in open("/proc/self/maps").read() else 7)
"""
    done = run(1, sys.executable, "-c", code)
    assert done.returncode == 7
    while os.path.exists(done.stdout.strip()):
        time.sleep(0.05)


def test_a_missing_compiler_is_named(tmp_path):
    command = ["env", "PATH=", f"XDG_CACHE_HOME={tmp_path}", sys.executable, "-c", "import torch"]
    assert "g++, which is not on the PATH" in run(1, *command).stderr


def test_a_cuda_build_of_torch_is_refused(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("import torch._C")
    (tmp_path / "torch" / "version.py").write_text("__version__, cuda = '2.13.0+cu130', '13.0'")
    done = run(1, sys.executable, "-c", "import torch", PYTHONPATH=str(tmp_path))
    assert "need a CPU build of torch" in done.stderr and "2.13.0+cu130" in done.stderr


def test_visible_devices_and_a_device_side_assert():
    code = """
import pytest, torch
assert [torch.cuda.get_device_properties(i).uuid.int for i in range(2)] == [2, 0]
assert torch.cuda.device_count() == 2
x = torch.ones((), device="cuda")
torch._assert_async(x)
event = torch.cuda.current_stream().record_event()
assert event.query()
torch._assert_async(x - 1)
for call in 2 * [event.query, event.synchronize, torch.cuda.synchronize, x.item, x.neg]:
    with pytest.raises(torch.AcceleratorError, match="device-side assert"):
        call()
"""
    done = run(3, "env", "CUDA_VISIBLE_DEVICES=2,0,5,1", sys.executable, "-c", code)
    assert done.returncode == 0, done.stderr


def test_torchrun_with_a_bound_nccl_group(tmp_path):
    (tmp_path / "main.py").write_text("""
import os, torch, torch.distributed as dist
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
mesh = dist.init_device_mesh("cuda", (1, 2))
for group in None, mesh.get_group(1), dist.new_group([0, 1]):
    x = torch.ones(1, device=device)
    dist.all_reduce(x, group=group)
    assert x.item() == 2 and dist.get_backend(group) == "nccl"
names = [None, None]
dist.all_gather_object(names, str(device))
assert names == ["cuda:0", "cuda:1"]
dist.barrier()
dist.destroy_process_group()
""")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    done = run(2, *torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", tmp_path / "main.py")
    assert done.returncode == 0, done.stderr
