"""Programs written for release 0.1 keep working.

``released_0.1.json`` lists that release's exported names, and the members of its classes that the
manual gave, with their arguments. It is never regenerated.
"""

import inspect
import json
import re
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest

import nbdist

RELEASED = json.loads(Path(__file__).with_name("released_0.1.json").read_text())
VARIABLES = [
    "NBDIST_CHECK_LAYOUTS",
    "NBDIST_SECRET",
    "NBDIST_SECRET_FILE",
    "NBDIST_SHM_LIMIT",
    "NBDIST_TRANSPORT",
]
SOURCE = "\n".join(path.read_text() for path in Path(nbdist.__file__).parent.rglob("*.py"))


def arguments(value):
    """Name, kind and default of each argument. Defaults that are objects count as equal."""
    if not getattr(value, "__module__", "").startswith("nbdist") or not callable(value):
        return None
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # an exception that takes its base's arguments
        return None
    return [[one.name, one.kind.name, default_of(one)] for one in parameters]


def default_of(parameter):
    if parameter.default is parameter.empty:
        return "required"
    plain = isinstance(parameter.default, int | float | str | tuple | None)
    return repr(parameter.default) if plain else "object"


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_name_takes_its_released_arguments(name):
    for package in "ps.transports", "planner", "traffic":
        import_module(f"nbdist.{package}")
    value, then = attrgetter(name.removeprefix("nbdist."))(nbdist), RELEASED[name]
    if then is None:
        return
    now = arguments(value)
    assert [one for one in then if one not in now] == []
    positional = [one for one in then if one[1].startswith("POSITIONAL")]
    assert now[: len(positional)] == positional
    added = [one for one in now if one not in then and not one[1].startswith("VAR")]
    assert [one for one in added if one[2] == "required"] == []


@pytest.mark.parametrize("variable", VARIABLES)
def test_a_released_environment_variable_is_still_read(variable):
    assert re.search(rf'"{variable}"', SOURCE)
