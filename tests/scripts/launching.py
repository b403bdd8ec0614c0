"""Run scripts under torchrun."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import nbdist

ROOT = str(Path(nbdist.__file__).parents[1])
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def environment(**more):
    return {**os.environ, "PYTHONPATH": ROOT, "OMP_NUM_THREADS": "1", **more}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def start(command, cwd=None, **env):
    return subprocess.Popen(
        [str(part) for part in command], cwd=cwd, env=environment(**env), text=True,
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip


def finish(process, timeout=170):
    """Its exit status and output. torchrun ends its workers when it is terminated."""
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        if process.poll() is None:
            process.terminate()
            print(process.communicate()[0])
    return process.returncode, output


def torchrun(script, processes, *arguments, **env):
    command = [*TORCHRUN, "--nproc-per-node", processes, "--master-port", free_port()]
    return finish(start([*command, script, *arguments], Path(script).parent, **env))
