"""The top-level statements that the notebook itself has run, and what each does to its names."""

import ast
import contextlib
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nbdist.cluster.export.cells import as_python
from nbdist.cluster.reads import Reads, reads_of_cell

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_SCOPES = (*_DEFINITIONS, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# What a script lacks: the shell, the cluster, and a person to ask.
_NOTEBOOK_ONLY = re.compile(
    r"\b(get_ipython|ipywidgets|IPython|await)\b|\binput\(|\bCluster\(|\b(current|PlacementEditor"
    r"|TrafficView)\("
)
_DRAWS = re.compile(
    r"rand\w*|\w*shuffle\w*|sample|permutation|choices?|(normal|uniform|bernoulli)_?|multinomial"
    r"|(manual_)?seed\w*|default_rng|RandomState|train_test_split|time|now|uuid\d|next|integers"
    r"|standard_normal|make_(classification|regression|blobs|moons|circles)"
)
_GENERATOR = re.compile(r"\w*rng\w*|g|gen|\w*generator|rs|random_state")
_VIEWS = re.compile(
    r"view\w*|reshape|flatten|ravel|(un)?squeeze|t|transpose|permute|narrow|detach|numpy|from_numpy"
    r"|as_tensor|asarray|split|chunk|unbind|values|items|get|enumerate|zip"
)
_SEEDS = {"generator", "random_state", "seed"}
_SHOWS = {"head", "tail", "describe", "info", "plot", "hist", "show", "summary"}


@dataclass(eq=False)
class Statement:
    """One statement. It is ``doubtful`` if its cell may have ended before it."""

    cell: int
    order: int
    text: str
    node: ast.stmt
    doubtful: bool = False

    @cached_property
    def reads(self) -> Reads:
        return reads_of_cell(self.text)

    @property
    def imports(self) -> bool:
        return isinstance(self.node, _IMPORTS)

    @property
    def defines(self) -> bool:
        """Whether it makes code, and no data."""
        lambda_ = isinstance(self.node, ast.Assign) and isinstance(self.node.value, ast.Lambda)
        return lambda_ or isinstance(self.node, (*_DEFINITIONS, *_IMPORTS))

    @cached_property
    def literal(self) -> str | None:
        """Of ``name = literal``: the value's repr."""
        match self.node:
            case ast.Assign([ast.Name()], value) | ast.AnnAssign(
                ast.Name(), _, ast.expr() as value
            ):
                with contextlib.suppress(ValueError, TypeError):
                    return repr(ast.literal_eval(value))
        return None

    @cached_property
    def binds(self) -> set[str]:
        """The names that it may bind."""
        names = set(self.reads.binds)
        for node in _top_level(self.node):
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                names.add(node.id)
            elif isinstance(node, _DEFINITIONS):
                names.add(node.name)
            elif isinstance(node, ast.alias):
                names.add(node.asname or node.name.partition(".")[0])
        return names

    @cached_property
    def changes(self) -> set[str]:
        """The names whose values it may change in place."""
        return _changed(_top_level(self.node))

    @cached_property
    def aliases(self) -> set[tuple[str, str]]:
        """Pairs of a name that it binds, and one whose memory that may share."""
        pairs = set()
        for node in _top_level(self.node):
            match node:
                case ast.Assign([target, *_], source) | ast.For(target, source):
                    names = {one.id for one in ast.walk(target) if isinstance(one, ast.Name)}
                    pairs |= {(name, shared) for name in names for shared in _shared(source)}
        return pairs

    @cached_property
    def calls(self) -> list[ast.Call]:
        return [node for node in _top_level(self.node) if isinstance(node, ast.Call)]

    @cached_property
    def effects(self) -> tuple[bool, set[str]]:
        """Of a function: whether a call may change its arguments, and which globals."""
        if not isinstance(self.node, ast.FunctionDef):
            return False, set()
        inside = list(ast.walk(self.node))
        changed, parameters = _changed(iter(inside)), ast.walk(self.node.args)
        own = {node.arg for node in parameters if isinstance(node, ast.arg)}
        return bool(changed & own), self.declared | (changed & self.reads.maybe)

    @property
    def declared(self) -> set[str]:
        """The names that its functions declare global."""
        inside = ast.walk(self.node)
        return {name for node in inside if isinstance(node, ast.Global) for name in node.names}

    @cached_property
    def needs_notebook(self) -> bool:
        return bool(_NOTEBOOK_ONLY.search(ast.unparse(self.node)))

    @cached_property
    def draws(self) -> bool:
        """Whether it uses or seeds a shared source of randomness, by the looks of its calls."""
        for node in ast.walk(self.node):
            if isinstance(node, ast.Call) and _DRAWS.fullmatch(called(node)):
                seeded = any(keyword.arg in _SEEDS for keyword in node.keywords)
                made = called(node) in ("default_rng", "RandomState") and node.args
                own = _GENERATOR.fullmatch(root(node) or "") or re.search(
                    r"(Generator|default_rng|RandomState)\(", ast.unparse(node.func)
                )
                if not (seeded or made or own):
                    return True
        return False


def called(call: ast.Call) -> str:
    """The last part of the callee's name."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def root(node: ast.AST) -> str | None:
    """``a`` of ``a.b[0].c()``."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def of_notebook(shell: Any) -> list[Statement]:
    """Every statement in the shell's history. The workers' cells are single magic calls there."""
    history = shell.history_manager
    found: list[Statement] = []
    failed = getattr(history, "exceptions", {})
    for cell, source in enumerate(history.input_hist_parsed):
        for text, node in split(as_python(source, lenient=True)[0]):
            found.append(Statement(cell, len(found), text, node, cell in failed))
    return found


def split(source: str) -> Iterator[tuple[str, ast.stmt]]:
    """Each statement's text, with the comments just above and beside it."""
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError):
        return
    lines, end = source.split("\n"), 0
    for node, after in zip(body, [*body[1:], None], strict=False):
        start = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())]) - 1
        if start < end or (after and after.lineno == node.end_lineno):  # a; b
            text = ast.get_source_segment(source, node) or ""
        else:
            while start > end and lines[start - 1].startswith("#"):
                start -= 1
            text = textwrap.dedent("\n".join(lines[start : node.end_lineno]))
        end = node.end_lineno or 0
        yield text, node


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, _SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from _top_level(child)


def _shared(node: ast.AST) -> set[str]:
    """The names whose memory an expression's value may share."""
    match node:
        case ast.Name(name):
            return {name}
        case ast.Attribute(value) | ast.Subscript(value):
            return _shared(value)
        case ast.Tuple(parts) | ast.List(parts):
            return set().union(*map(_shared, parts))
        case ast.Call(function, arguments) if _VIEWS.fullmatch(called(node)):
            return set().union(*map(_shared, [function, *arguments]))
    return set()


def _changed(nodes: Iterator[ast.AST]) -> set[str]:
    targets: list[ast.AST] = []
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            targets.append(node)
        elif isinstance(node, ast.AugAssign):
            targets.append(node.target)
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            if isinstance(call.func, ast.Attribute) and called(call) not in _SHOWS:
                targets.append(call.func)
            if re.search(r"shuffle|setattr|[a-z]_$", called(call)):
                targets += call.args[:1]
        elif isinstance(node, ast.Call) and re.fullmatch(r"fit\w*|pop\w*|\w*[a-z]_", called(node)):
            targets.append(node.func)
        if isinstance(node, ast.Call):  # each draw moves a generator on
            used = [node.func, *node.args, *(keyword.value for keyword in node.keywords)]
            targets += [one for one in used if _GENERATOR.fullmatch(root(one) or "")]
            targets += [keyword.value for keyword in node.keywords if keyword.arg == "generator"]
    return {name for name in map(root, targets) if name}
