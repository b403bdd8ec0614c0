"""Edits to a cell's text that keep its comments and layout."""

import ast
import io
import re
import tokenize

_TIMING = re.compile(r"\s*(--?[\w-]+\s*)*")
_HARMLESS = {"matplotlib", "load_ext", "reload_ext", "autoreload", "config"}


def as_python(cell: str, lenient: bool = False) -> tuple[str, list[str]]:
    """A cell as plain Python, and the magics and shell commands that had to be left out.

    With ``lenient``, those stay in as the calls that IPython makes of them.
    """
    source, dropped = cell, []
    try:
        ast.parse(source)
    except SyntaxError:
        from IPython.core.inputtransformer2 import TransformerManager

        source = TransformerManager().transform_cell(cell)
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return "", [cell.strip().partition("\n")[0]]
    found = [(node, magic) for node in ast.walk(tree) if (magic := _magic(node))]
    for node, (method, texts) in sorted(found, key=lambda one: -getattr(one[0], "lineno", 0)):
        assert isinstance(node, ast.Expr | ast.Assign)
        is_magic, line = method.endswith("_magic"), " ".join(texts[:2]).strip()
        if method == "run_cell_magic" and texts[0] in ("time", "capture", "prun"):
            return as_python(texts[2], lenient)
        if method == "run_line_magic" and texts[0] == "time":
            target = node if isinstance(node, ast.Expr) else node.value
            source = replace(source, target, _TIMING.sub("", texts[1], 1))
        elif not lenient:
            shown = {"run_cell_magic": "%%", "run_line_magic": "%"}.get(method, "!") + line
            shown = " ".join(shown.split())
            source = replace(source, node, f"pass  # Left out: {shown}")
            dropped += [] if is_magic and texts[0] in _HARMLESS else [shown]
    return source.strip("\n"), dropped[::-1]


def _magic(node: ast.AST) -> tuple[str, list[str]] | None:
    if isinstance(node, ast.Expr | ast.Assign):
        match node.value:
            case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), arguments):
                return method, [str(getattr(one, "value", "")) for one in arguments] or [""]
    return None


def replace(source: str, node: ast.expr | ast.stmt, text: str) -> str:
    """``source`` with ``text`` in the place of ``node``."""
    lines = [line.encode() for line in source.split("\n")]  # columns count bytes
    before = [*lines[: node.lineno - 1], lines[node.lineno - 1][: node.col_offset]]
    last = node.end_lineno or node.lineno
    after = [lines[last - 1][node.end_col_offset :], *lines[last:]]
    return b"\n".join(before).decode() + text + b"\n".join(after).decode()


def showing_result(source: str) -> str:
    """Print the value with which a cell ends, as the notebook did."""
    body = ast.parse(source).body
    if not body or not isinstance(body[-1], ast.Expr) or source.rstrip().endswith(";"):
        return source
    value = body[-1].value
    if isinstance(value, ast.Call) and ast.unparse(value.func) in (
        "print",
        "display",
        "nbdist.distribute",
        "nbdist.distribute_trainer",
    ):
        return source
    text = ast.get_source_segment(source, body[-1])
    return replace(source, body[-1], f"_show({text})")


def indent(source: str) -> str:
    """Indent code, but not the insides of its strings."""
    inside: set[int] = set()
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        inside.update(range(token.start[0] + 1, token.end[0] + 1))
    return "\n".join(
        line if number in inside or not line.strip() else f"    {line}"
        for number, line in enumerate(source.split("\n"), 1)
    )


def comment(text: str) -> str:
    return "\n".join(f"# {line}".rstrip() for line in text.splitlines())
