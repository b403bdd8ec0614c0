"""Starting, coexisting, and leaving nothing behind."""

import ipaddress
import os
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.kernel import Kernel

LITTER = """%%distributed
import subprocess
from multiprocessing import shared_memory
shared = shared_memory.SharedMemory(create=True, size=4096)
child = subprocess.Popen(["sleep", "600"])
daemon = int(subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True))
"""


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    "ending", ["shutdown", "kill", pytest.param("restart", marks=pytest.mark.slow)]
)
def test_nothing_is_left(ending, tmp_path):
    with Kernel(env={"TMPDIR": str(tmp_path)}) as kernel:
        kernel.run("%dist_init -n 1 --device cpu\nc = nbdist.current()")
        kernel.run(LITTER)
        folder = Path(kernel.value("c.log_path()")).parent
        daemon, memory = kernel.value("c.pull('daemon, shared.name')")
        processes = psutil.Process(kernel.pid).children(recursive=True)
        assert daemon in [process.pid for process in processes]
        paths = [folder, Path("/dev/shm", memory)]
        assert all(path.exists() for path in paths)
        # A loop in C that holds the GIL: the worker can do nothing for itself.
        kernel.run("%%distributed --background\nsum(iter(int, 1))")

        if ending == "shutdown":
            kernel.run("%dist_shutdown")
            assert "%dist_init" in kernel.fail("c.run('1')").error
        elif ending == "kill":
            os.killpg(kernel.pid, signal.SIGKILL)
        else:
            kernel.manager.restart_kernel()
        deadline = time.monotonic() + (0 if ending == "shutdown" else 30)
        while any(map(is_running, processes)) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert [process for process in processes if is_running(process)] == []
        assert [path for path in paths if path.exists()] == []
        assert list(tmp_path.iterdir()) == []


def test_start_up_failures_give_their_cause(tmp_path):
    with Kernel(cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}) as kernel:
        for arguments, cause in [
            ("-n 0", "at least 1"),
            ("--ps -1", "at least 0"),
            ("-n 100000", "GiB of memory"),
            ("-g 0", "There is no GPU 0"),
            ("--device cuda", "no CUDA GPU"),
        ]:
            assert cause in kernel.fail(f"%dist_init {arguments}").error
        (tmp_path / "torch.py").write_text("raise ImportError('libcudart is missing')")
        kernel.run(f"import sys; sys.path.insert(0, '{tmp_path}')")
        error = kernel.fail("%%distributed\npass").error  # it starts a default cluster
        assert "failed to start" in error
        assert "ImportError: libcudart is missing" in error
        assert psutil.Process(kernel.pid).children() == []
        assert "No cluster" in kernel.run("%dist_status").text
        assert kernel.value("'torch' in sys.modules") is False


def test_two_clusters_coexist(kernel, cluster):
    kernel.run("%%distributed --background\nwhile True: dist.barrier()")
    cluster.run("t = torch.tensor([rank + 1]); dist.all_reduce(t)")
    assert cluster.pull("t.item()") == 3
    assert kernel.value("[run.done for run in c.running]") == [False]


def test_only_this_user_on_this_host_can_reach_a_worker(kernel):
    kernel.run("%%distributed\ndist.barrier(dist.new_group())")
    notebook = psutil.Process(kernel.pid)
    sockets = [s for p in notebook.children(recursive=True) for s in p.net_connections("inet")]
    listening = [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN]
    assert listening  # gloo's
    assert all(ipaddress.ip_address(address).is_loopback for address in listening)
    folder = Path(kernel.value("c.log_path()")).parent
    assert stat.S_ISSOCK((folder / "link").stat().st_mode)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_requests_do_not_import_torch_into_the_notebook():
    script = """
import sys, nbdist
with nbdist.Cluster(1, device="cpu") as cluster:
    cluster.run("x = 1")
    cluster.status(), cluster.jobs(), cluster.traffic(), cluster.synchronize(), cluster.gather("x")
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
