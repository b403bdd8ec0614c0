"""A few tables and sentences, shown as plain text or as HTML. All content is text in both."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass

from nbdist.plan import Mesh


def _escape(text: str) -> str:
    """A dollar sign in an element of its own does not open a formula in Jupyter."""
    return html.escape(text).replace("$", "<span>$</span>")


@dataclass(frozen=True)
class PageTable:
    """``align`` has "<" or ">" for each column. In HTML, the rows in ``alarming`` stand out."""

    header: Sequence[str]
    align: str
    rows: Sequence[Sequence[str]]
    alarming: Sequence[Sequence[str]] = ()

    def text(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        formats = [f"{side}{width}" for side, width in zip(self.align, widths, strict=True)]
        return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in lines)

    def html(self) -> str:
        styles = ["left" if side == "<" else "right;white-space:nowrap" for side in self.align]

        def line(tag: str, cells: Sequence[str]) -> str:
            pairs = zip(styles, cells, strict=True)
            inner = "".join(f'<{tag} style="text-align:{s}">{_escape(c)}</{tag}>' for s, c in pairs)
            alarm = ' style="color:#e0442e;font-weight:bold"' * (cells in self.alarming)
            return f"<tr{alarm}>{inner}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        head = f"<thead>{line('th', self.header)}</thead>"
        return f'<table style="margin:0.6em 0">{head}<tbody>{body}</tbody></table>'


@dataclass(frozen=True, repr=False)
class Page:
    """Each part is a table, some lines of text, or one text that keeps its layout."""

    title: str
    parts: Sequence[PageTable | Sequence[str] | str]

    def text(self) -> str:
        return "\n\n".join(filter(None, [self.title, *map(_text, self.parts)]))

    def html(self) -> str:
        return f"<div><b>{_escape(self.title)}</b>{''.join(map(_html, self.parts))}</div>"

    __repr__, _repr_html_ = text, html


def _text(part: PageTable | Sequence[str]) -> str:
    if isinstance(part, PageTable):
        return part.text()
    return part if isinstance(part, str) else "\n".join(part)


def _html(part: PageTable | Sequence[str]) -> str:
    if isinstance(part, PageTable):
        return part.html()
    if isinstance(part, str):
        return f'<pre style="margin:0.6em 0">{_escape(part)}</pre>'
    return "".join(f"<div>{_escape(line)}</div>" for line in part)


def mesh_text(mesh: Mesh) -> str:
    return " × ".join(f"{axis}={size}" for axis, size in mesh.axes)


def family(name: str) -> str:
    """The glob for a parameter and its like in other layers, such as ``blocks.*.fc1.weight``."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", name, count=1)
