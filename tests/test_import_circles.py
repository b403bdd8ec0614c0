"""scripts/import-circles fires on a planted circle. CI runs it on nbdist."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "scripts" / "import-circles"
CLOSINGS = {
    "plain": "from planted import m0",
    "relative": "from . import m0",
    "type-only": "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import planted.m0",
    "in a function": "def late():\n    from planted.m0 import anything",
}


def run_on_circle(folder, size, closing):
    package = folder / "planted"
    package.mkdir()
    (package / "__init__.py").touch()
    for number, text in enumerate([*(f"import planted.m{n}" for n in range(1, size)), closing]):
        (package / f"m{number}.py").write_text(text)
    return subprocess.run([sys.executable, SCRIPT, package], capture_output=True, text=True)


@pytest.mark.parametrize("closing", CLOSINGS.values(), ids=CLOSINGS)
def test_a_circle_of_four_fails(tmp_path, closing):
    result = run_on_circle(tmp_path, 4, closing)
    assert result.returncode == 1
    assert "A circle of 4 modules" in result.stdout
    assert "planted.m3 -> planted.m0" in result.stdout


def test_a_circle_of_three_passes(tmp_path):
    assert run_on_circle(tmp_path, 3, CLOSINGS["plain"]).returncode == 0
