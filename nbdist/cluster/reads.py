"""Which global names a cell reads before it binds them."""

import ast
import contextlib
import dis
import functools
import re
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

_MAGICS_WITH_CODE = {"time", "timeit", "prun", "capture", "debug"}


@dataclass
class Reads:
    """What a cell does with global names."""

    surely: set[str] = field(default_factory=set)  # read where the cell can't have bound them
    maybe: set[str] = field(default_factory=set)  # read in a function, or bound on some paths
    binds: set[str] = field(default_factory=set)  # bound on every path
    attributes: set[str] = field(default_factory=set)


def reads_of_cell(cell: str) -> Reads:
    """Analyse a cell, magics included. One that does not parse reads nothing."""
    walker = _Walker()
    walker.cell(cell)
    walker.reads.maybe -= walker.reads.surely
    return walker.reads


def names_in_code(code: types.CodeType) -> tuple[set[str], set[str]]:
    """The global names and the attributes that compiled code, or code within it, reads."""
    names = {
        i.argval for i in dis.get_instructions(code) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    }
    attributes = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = names_in_code(constant)
            names |= inner[0]
            attributes |= inner[1]
    return names, attributes


@functools.cache
def _transformer() -> Callable[[str], str]:
    from IPython.core.inputtransformer2 import TransformerManager

    return TransformerManager().transform_cell


def _parse(cell: str) -> ast.Module | None:
    for as_python in (str, lambda text: _transformer()(text)):
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            return ast.parse(as_python(cell))
    return None


class _Walker(ast.NodeVisitor):
    """Visits top-level code in the order in which it runs."""

    def __init__(self) -> None:
        self.reads = Reads()
        self._seen: set[str] = set()  # bound on some path
        self._depth = 0  # of branches

    def cell(self, cell: str) -> None:
        if tree := _parse(cell):
            self.visit(tree)

    def _read(self, name: str, surely: bool = True) -> None:
        if name not in self.reads.binds:
            surely = surely and name not in self._seen and not self._depth
            (self.reads.surely if surely else self.reads.maybe).add(name)

    def _bind(self, name: str) -> None:
        self.reads.binds.add(name)
        self._seen.add(name)

    def _all(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in nodes:
            if node is not None:
                self.visit(node)

    def _branch(self, nodes: Iterable[ast.AST | None], likely: bool = False) -> set[str]:
        """Visit code that may not run. Returns what is bound if it does."""
        before = set(self.reads.binds)
        self._depth += not likely
        self._all(nodes)
        self._depth -= not likely
        after, self.reads.binds = self.reads.binds, before
        return after

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self._bind(node.id)
        else:
            self._read(node.id)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        self.reads.attributes.add(node.attr)
        self.visit(node.value)

    def visit_Assign(self, node: ast.Assign) -> None:
        self._all([node.value, *node.targets])

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self._all([node.annotation, node.value, node.value and node.target])

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self._all([node.value, node.target])

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            self._read(node.target.id)
        self._all([node.value, node.target])

    def visit_alias(self, node: ast.alias) -> None:
        self._bind(node.asname or node.name.partition(".")[0])

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        self.reads.binds = self._branch(node.body) & self._branch(node.orelse)

    def visit_For(self, node: ast.For | ast.AsyncFor) -> None:
        self.visit(node.iter)
        self._branch([node.target, *node.body], likely=True)
        self._branch(node.orelse)

    visit_AsyncFor = visit_For

    def visit_While(self, node: ast.While) -> None:
        self.visit(node.test)
        self._branch(node.body, likely=True)
        self._branch(node.orelse)

    def visit_Try(self, node: ast.Try) -> None:
        paths = [self._branch([*node.body, *node.orelse])]
        paths += [self._branch([handler]) for handler in node.handlers]
        self.reads.binds = set.intersection(*paths)
        self._all(node.finalbody)

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> None:
        if node.name:
            self._bind(node.name)
        self.generic_visit(node)

    def visit_match_case(self, node: ast.match_case) -> None:
        self._branch([node.pattern, node.guard, *node.body])

    def visit_MatchAs(self, node: ast.MatchAs) -> None:
        self.generic_visit(node)
        if node.name:
            self._bind(node.name)

    def _scope(self, node: ast.stmt | ast.expr) -> None:
        """Code with a scope of its own: the compiler knows which of its names are global."""
        statement = node if isinstance(node, ast.stmt) else ast.copy_location(ast.Expr(node), node)
        try:
            module = ast.Module([statement], [])
            code = compile(module, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
        except SyntaxError:
            return
        names, attributes = names_in_code(code)
        self.reads.attributes |= attributes
        own = getattr(node, "name", None)
        for instruction in dis.get_instructions(code):  # decorators, bases, defaults, iterables
            if instruction.opname == "LOAD_NAME":
                self._read(instruction.argval)
        if own:
            self._bind(own)
        for name in names:
            self._read(name, surely=False)

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = visit_Lambda = _scope
    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _scope

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        match node.func:
            case ast.Attribute(ast.Call(ast.Name("get_ipython")), method):
                texts = [a.value for a in node.args if isinstance(a, ast.Constant)]
                self._magic(method, [text for text in texts if isinstance(text, str)])

    def _magic(self, method: str, texts: list[str]) -> None:
        if method.endswith("_magic") and texts and texts[0] in _MAGICS_WITH_CODE:
            for text in texts[1:]:
                self.cell(re.sub(r"^(\s*--?[a-zA-Z][\w-]*(\s+\d+)?)+\s*", "", text))
            return
        for text in texts:  # a shell command, or a magic that expands $name and {expression}
            for plain, braced in re.findall(r"\$(\w+)|\{([^{}]+)\}", text):
                self._branch([_parse(plain or braced)])
