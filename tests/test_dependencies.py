"""What nbdist imports is declared, so that it does not rest on what another package brings."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]


def canonical(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_every_imported_package_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    optional = [one for name in extras.keys() - {"dev"} for one in extras[name]]
    declared = set(map(canonical, [*project["dependencies"], *optional]))
    imported = {
        name.partition(".")[0]
        for path in ROOT.glob("nbdist/**/*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in (
            [a.name for a in node.names] if isinstance(node, ast.Import) else [node.module]
        )
    } - {"nbdist", *sys.stdlib_module_names}
    homes = packages_distributions()
    assert "torch" in imported
    assert [
        m for m in sorted(imported) if not declared & {*map(canonical, homes.get(m, [m]))}
    ] == []
