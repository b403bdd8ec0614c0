import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="forks its workers")
@pytest.mark.slow
def test_twenty_kills_in_saving_lose_nothing(tmp_path):
    command = [sys.executable, "-m", "tests.checkpoint.killer", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) >= 3, "too few kills left a save half written"
