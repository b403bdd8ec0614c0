"""Putting the plan in force into a script whose cells were written with another."""

import ast
import re
from dataclasses import dataclass

from nbdist.cluster.export import cells
from nbdist.cluster.export.statements import called
from nbdist.plan import JobInfo, Plan

# What starts a job, and where its plan is among the positional arguments.
_STARTERS = {"distribute": 2, "distribute_trainer": 1, "LightningStrategy": 0}


@dataclass
class Section:
    """One cell of the script."""

    title: str
    definitions: list[str]
    code: str


def install(job: JobInfo, sections: list[Section], distributors: set[str]) -> str | None:
    """Have the script run ``job`` under its current plan. Returns a note if that is not possible.

    ``distributors`` are the names of the functions that call ``distribute``.
    """
    if job.version <= 1:  # never edited: the cells say it already
        return None
    variable = "PLAN" if job.name == "model" else "PLAN_" + re.sub(r"\W", "_", job.name).upper()
    definition = f"# The plan in force when this was exported\n{variable} = {source(job.plan)}"
    apply = f"nbdist.job.apply_plan({job.name!r}, {variable})"
    for section in reversed(sections):
        tree = ast.parse(section.code)
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        if any(map(_is_job_edit, calls)):
            section.code += f"\n{apply}"
            section.definitions.append(definition)
            return None
        direct = [call for call in _outermost_calls(tree) if _job_name(call) == job.name]
        if direct and (changed := _with_plan(section.code, direct[-1], variable)):
            section.code = changed
        elif any(_job_name(c) in (job.name, ...) or called(c) in distributors for c in calls):
            section.code += f"\n{apply}"
        else:
            continue
        section.definitions.append(definition)
        return None
    return f"No cell here starts job {job.name!r}, so its plan is not used: {job.plan!r}"


def starts_job(code: str) -> bool:
    return any(f"{starter}(" in code for starter in _STARTERS)


def source(plan: Plan) -> str:
    """The plan as code, with one pin to a line."""
    call = ast.parse(repr(plan), mode="eval").body
    assert isinstance(call, ast.Call)
    lines = []
    for keyword in call.keywords:
        value = keyword.value
        if isinstance(value, ast.Dict) and keyword.arg != "mesh":
            pairs = zip(value.keys, value.values, strict=True)
            pins = [f"        {_text(plan, key)}: {_text(plan, pin)}," for key, pin in pairs if key]
            lines += [f"    {keyword.arg}={{", *pins, "    },"]
        else:
            lines.append(f"    {keyword.arg}={_text(plan, value)},")
    return "\n".join(["nbdist.Plan(", *lines, ")"]) if lines else "nbdist.Plan()"


def _text(plan: Plan, node: ast.expr) -> str:
    return repr(plan).encode()[node.col_offset : node.end_col_offset].decode()


def _is_job_edit(call: ast.Call) -> bool:
    return bool(re.fullmatch(r"\w*job\w*\.apply|[\w.]*apply_plan", ast.unparse(call.func)))


def _outermost_calls(tree: ast.Module) -> list[ast.Call]:
    values = [node.value for node in tree.body if isinstance(node, ast.Assign | ast.Expr)]
    calls = [value for value in values if isinstance(value, ast.Call)]
    # A strategy is usually made in the arguments of Lightning's Trainer.
    inner = (node for value in values for node in ast.walk(value) if isinstance(node, ast.Call))
    return calls + [call for call in inner if called(call) == "LightningStrategy"]


def _job_name(call: ast.Call) -> object:
    """The job that a call starts: None if it starts none, and ``...`` if that is not plain."""
    if called(call) not in _STARTERS:
        return None
    given = [*call.args[3:4], *(k.value for k in call.keywords if k.arg in ("name", None))]
    if not given:
        return "model"
    return given[0].value if isinstance(given[0], ast.Constant) else ...


def _with_plan(code: str, call: ast.Call, variable: str) -> str | None:
    if any(isinstance(argument, ast.Starred) for argument in call.args):
        return None
    at = _STARTERS[called(call)]
    for old in [*call.args[at : at + 1], *(k.value for k in call.keywords if k.arg == "plan")]:
        return cells.replace(code, old, variable)
    arguments = [*map(ast.unparse, [*call.args, *call.keywords]), f"plan={variable}"]
    return cells.replace(code, call, f"{ast.unparse(call.func)}({', '.join(arguments)})")
