"""A few tables and sentences, shown as plain text or as HTML. All content is text in both."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape


@dataclass(frozen=True)
class Table:
    """``align`` has "<" or ">" for each column."""

    header: Sequence[str]
    align: str
    rows: Sequence[Sequence[str]]

    def text(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        formats = [f"{side}{width}" for side, width in zip(self.align, widths, strict=True)]
        return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in lines)

    def html(self) -> str:
        styles = ["left" if side == "<" else "right;white-space:nowrap" for side in self.align]

        def line(tag: str, cells: Sequence[str]) -> str:
            pairs = zip(styles, cells, strict=True)
            inner = "".join(f'<{tag} style="text-align:{s}">{escape(c)}</{tag}>' for s, c in pairs)
            return f"<tr>{inner}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        head = f"<thead>{line('th', self.header)}</thead>"
        return f'<table style="margin:0.6em 0">{head}<tbody>{body}</tbody></table>'


@dataclass(frozen=True)
class Page:
    """Each part is a table, or some lines of text."""

    title: str
    parts: Sequence[Table | Sequence[str]]

    def text(self) -> str:
        parts = [part.text() if isinstance(part, Table) else "\n".join(part) for part in self.parts]
        return "\n\n".join(filter(None, [self.title, *parts]))

    def html(self) -> str:
        parts = [
            part.html()
            if isinstance(part, Table)
            else "".join(f"<div>{escape(line)}</div>" for line in part)
            for part in self.parts
        ]
        return f"<div><b>{escape(self.title)}</b>{''.join(parts)}</div>"
