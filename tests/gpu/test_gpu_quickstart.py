"""The quickstart, with its live move, runs on GPUs and prints what it prints on the CPU."""

import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
# The notebook itself passes on any device, so this goes in before it shuts its cluster down.
USED_THE_GPUS = """
assert all(cluster.gather("model.fc1.weight.is_cuda and loss.is_cuda").values())
if {count} > 1:
    assert cluster.devices["trainer0"] != cluster.devices["trainer1"]
    assert all(cluster.gather("'nccl' in dist.get_backend()").values())
"""


@pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA GPU.")
def test_the_quickstart_trains_on_the_gpus(tmp_path):
    notebook = nbformat.read(NOTEBOOKS / "01-quickstart.ipynb", as_version=4)
    shutdown = next(i for i, cell in enumerate(notebook.cells) if "%dist_shutdown" in cell.source)
    check = USED_THE_GPUS.format(count=torch.cuda.device_count())
    notebook.cells.insert(shutdown, nbformat.v4.new_code_cell(check))
    nbformat.write(notebook, copy := tmp_path / "quickstart.ipynb")
    nbval = ["--nbval", "--nbval-current-env", "--nbval-sanitize-with", NOTEBOOKS / "sanitize.cfg"]
    command = [sys.executable, "-m", "pytest", "-q", *nbval, copy]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
