"""Assembling the script, and writing it without losing anything."""

import ast
import os
import re
import shlex
import textwrap
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nbdist.cluster.devices import Assignment
from nbdist.cluster.errors import ClusterError
from nbdist.cluster.export import cells, plans, statements
from nbdist.cluster.export.definitions import Definitions
from nbdist.cluster.export.journal import Journal, JournalEntry
from nbdist.cluster.export.plans import Section
from nbdist.cluster.reads import reads_of_cell
from nbdist.cluster.screen import ipython
from nbdist.cluster.selectors import abbreviate
from nbdist.plan import JobInfo
from nbdist.runtime.boundary import Position

_SEAL = "\n# Written by nbdist, which replaces this file only while it is unedited: "
_SHOW = '''def _show(*values):
    """Print what the notebook displayed."""
    for value in values:
        if value is not None:
            print(f"[{worker_name}] {value!r}")'''


@dataclass(frozen=True)
class Export:
    """A script that has been written. ``notes`` say what it could not carry over."""

    path: Path
    command: str
    cells: int
    values: Path | None  # the folder of the values that could not be given as source
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        lines = [f"Wrote {self.path}, from {self.cells} cell(s). Run it with:", f"  {self.command}"]
        if self.values:
            lines.append(f"It reads values of the notebook from {self.values}; keep them together.")
        if self.notes:
            lines += ["Not carried over:", *(f"  - {note}" for note in self.notes)]
        return "\n".join(lines)


def export(
    journal: Journal, assignment: Assignment, jobs: Sequence[JobInfo] | None,
    path: str | os.PathLike[str], since: int = 0, force: bool = False,
) -> Export:  # fmt: skip
    """Write the script of the cells from ``In[since]`` on. ``jobs`` is None if they are lost."""
    path = Path(path).expanduser()
    _check_target(path, force)
    shell = ipython()
    in_notebook = shell is not None and shell.user_ns is journal.namespace
    definitions = Definitions(journal, statements.of_notebook(shell) if in_notebook else [])
    trainers = tuple(name for name in assignment.devices if name.startswith("trainer"))
    entries = []
    for entry in list(journal.entries):
        if entry.number >= since:  # pushes outlive a cell that is left out
            entries += [entry, *(push for _, push in entry.pushes if not entry.succeeded)]
    made = [_section(entry, trainers, definitions) for entry in entries]
    count = sum(bool(s and e.code and e.succeeded) for s, e in zip(made, entries, strict=True))
    if not count:
        raise ClusterError("No cell has succeeded on the trainers yet; there is nothing to export.")
    sections, notes = [section for section in made if section], definitions.notes
    distributors = _distributors(sections)
    notes += [note for job in jobs or () if (note := plans.install(job, sections, distributors))]
    if jobs is None:
        notes.append("Live edits of plans, if there were any: trainer0 no longer runs.")
    values = path.with_suffix(".values") if definitions.saved else None
    command = f"torchrun --standalone --nproc-per-node {len(assignment.devices)} "
    command += shlex.quote(str(path))
    text = _assemble(sections, assignment, command, values, notes)
    if values is not None:
        import torch

        values.mkdir(exist_ok=True)
        for file, value in definitions.saved.items():
            _write(values / file, partial(torch.save, value))
    _write(path, lambda draft: draft.write_bytes(_sealed(text).encode()))
    return Export(path, command, count, values, tuple(notes))


def _section(
    entry: JournalEntry, trainers: tuple[str, ...], definitions: Definitions
) -> Section | None:
    notes, title = definitions.notes, entry.title
    if servers := [name for name in entry.workers if name not in trainers]:
        notes.append(f"{title} on {abbreviate(servers)}: a script's servers run no cells.")
    if not (ranks := [trainers.index(name) for name in entry.workers if name in trainers]):
        return None
    if entry.outcome == "failed":
        notes.append(f"{title} failed, and is left out.")
        return None
    if entry.outcome != "succeeded":
        notes.append(f"{title} {entry.outcome}. Its code is there as a comment.")
        return Section(f"{title}, which {entry.outcome}", [], cells.comment(entry.code or ""))
    some = len(ranks) < len(trainers)
    if entry.code is None:
        if some:
            notes.append(f"{title} went to {abbreviate(entry.workers)}; here all trainers get it.")
        return Section(f"From {title}", definitions.before(entry), "")
    code, dropped = cells.as_python(entry.code)
    notes += [f"{title}: `{line}` works only in a notebook." for line in dropped]
    try:
        compile(re.sub(r"(?m)^from __future__ .*", "", code), title, "exec", dont_inherit=True)
    except SyntaxError as error:  # such as await outside a function
        notes.append(f"{title} can't run in a script ({error.msg}), and is there as a comment.")
        return Section(title, [], cells.comment(code))
    before, reads = definitions.before(entry), reads_of_cell(code)
    if not re.search(r"(?m)^\s*from \S+ import \*", "\n".join([*before, code])):
        for name in sorted(reads.surely - {"display"}):
            if definitions.lacks(name):
                notes.append(f"{title} reads `{name}`, which no cell of the script binds.")
    found = [statements.Statement(0, 0, *one) for one in statements.split(code)]
    definitions.bound(name for one in found for name in one.binds)
    definitions.bound(name for one in found for name in one.declared)
    code = cells.showing_result(code)
    code = "".join(_arrival(*push, definitions) for push in entry.pushes) + code
    if some and found:
        test = f"== {ranks[0]}" if len(ranks) == 1 else f"in {tuple(ranks)}"
        code = f"if rank {test}:\n{cells.indent(code)}"
    return Section(title, before, code)


def _arrival(at: Position, push: JournalEntry, definitions: Definitions) -> str:
    """Code that repeats a push at the boundary at which it reached a running cell."""
    if not (body := "\n".join(definitions.before(push))):
        return ""
    found = [statements.Statement(0, 0, *one) for one in statements.split(body)]
    names = ", ".join(sorted({name for one in found for name in one.binds}))
    when = f"steps={at.steps}" + f", forwards={at.forwards}" * bool(at.forwards)
    head = f"@script.after({when})  # when {push.title} came\ndef _push():\n"
    return head + cells.indent(f"global {names}\n{body}" if names else body) + "\n\n\n"


def _distributors(sections: list[Section]) -> set[str]:
    texts = [text for section in sections for text in [*section.definitions, section.code]]
    nodes = [node for text in texts for node in ast.parse(text).body]
    return {
        node.name
        for node in nodes
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and plans.starts_job(ast.unparse(node))
    }


def _assemble(
    sections: list[Section], assignment: Assignment, command: str, values: Path | None,
    notes: list[str],
) -> str:  # fmt: skip
    parts, has_job = [], False
    for section in sections:
        code = section.code
        has_job = has_job or plans.starts_job("".join([*section.definitions, code]))
        if has_job and section is not sections[-1] and _branches_on_rank(code):
            code += "\nnbdist.job.settle()  # wait for trainers that still read sharded parameters"
        if section.definitions or code:
            parts.append(f"# %% {section.title}\n{_join([*section.definitions, code])}")
    body = "\n\n\n".join(parts)
    futures = sorted(set(re.findall(r"(?m)^from __future__ .*", body)))
    body = re.sub(r"(?m)^from __future__ .*\n?", "", body)
    reads = reads_of_cell(body)
    used = reads.surely | reads.maybe
    head = ["Exported from a notebook. Run it with:", "", f"    {command}"]
    if notes:
        head += ["", "Not carried over:"]
        head += [textwrap.fill(f"- {note}", 96, subsequent_indent="  ") for note in notes]
    imports = [*futures, *["from pathlib import Path"] * bool(values)]
    start = [
        "\n".join([*imports, *[""] * bool(imports), "import torch"]),
        "import torch.distributed as dist\n\nimport nbdist\n",
        f"script = nbdist.init({_arguments(assignment)})",
        "rank, world_size = script.rank, script.world_size",
        "device, worker_name = script.device, script.worker_name",
    ]
    if values:
        start.append('VALUES = Path(__file__).with_suffix(".values")')
    if used & {"_show", "display"}:
        start.append(f"\n\n{_SHOW}")
        start += ["\n\ndisplay = _show"] * ("display" in used)
    opening = cells.comment("\n".join(head))
    return f"{opening}\n\n" + "\n".join(start) + f"\n\n\n{body}\n"


def _arguments(assignment: Assignment) -> str:
    def gpus(devices: tuple[str, ...]) -> list[int]:
        return list(dict.fromkeys(int(one[5:]) for one in devices if one != "cpu"))

    trainers, servers = gpus(assignment.trainers), gpus(assignment.servers)
    arguments = [f"ps={len(assignment.servers)}"]
    if not trainers and assignment.gpu_count:
        arguments.append('device="cpu"')
    elif trainers != [gpu for gpu in range(max(trainers, default=-1) + 1) if gpu not in servers]:
        arguments.append(f"gpus={trainers}")
    return ", ".join(arguments + [f"ps_gpus={servers}"] * bool(servers))


def _branches_on_rank(code: str) -> bool:
    tests = [node.test for node in ast.walk(ast.parse(code)) if isinstance(node, ast.If)]
    return any("rank" in ast.unparse(test) for test in tests)


def _join(texts: list[str]) -> str:
    """Two blank lines around a class or function, and one before the cell's own code."""
    joined, was_block = "", False
    for position, text in enumerate(texts, 1):
        if text:
            block = bool(re.match(r"(#.*\n)*(@|class |def )", text))
            gap = 3 if block or was_block else 2 if position == len(texts) else 1
            joined, was_block = joined + "\n" * gap * bool(joined) + text, block
    return joined


def _sealed(text: str) -> str:
    return f"{text}{_SEAL}{zlib.crc32(text.encode()):08x}\n"


def _check_target(path: Path, force: bool) -> None:
    if path.suffix != ".py" or path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"Name a .py file in a folder that exists, unlike {path}.")
    if path.exists() and not force:
        old = path.read_bytes().decode(errors="replace")
        if old != _sealed(old.rpartition(_SEAL)[0]):
            raise ValueError(
                f"{path} exists, and is not an unedited export. Choose another name, or replace "
                "it with --force."
            )


def _write(path: Path, write: Callable[[Path], object]) -> None:
    draft = path.with_name(f"{path.name}.{os.getpid()}.draft")
    try:
        write(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
