"""``--must-run`` fails a stage of CI in which a named path only skips."""

import shutil
import subprocess
import sys
from pathlib import Path


def test_a_path_that_only_skips_fails(tmp_path):
    def pytest(*arguments):
        command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    shutil.copy(Path(__file__).parents[1] / "conftest.py", tmp_path)
    (tmp_path / "test_runs.py").write_text("def test(): pass")
    (tmp_path / "test_skips.py").write_text("import pytest\ndef test(): pytest.skip()")
    assert pytest("test_runs.py", "test_skips.py").returncode == 0
    assert pytest("--must-run", "test_runs.py").returncode == 0
    result = pytest("--must-run", "test_runs.py", "test_skips.py")
    assert result.returncode == 1
    assert "No test passed in test_skips.py" in result.stdout
