"""What happens to input before it runs: ``%dist_mode``, and the arguments of ``%dist_pull``."""

import ast
import re
from typing import Any

_STARTS_PULL = re.compile(r"--on(=.*)?|(?!(if|and|or|not|in|is)\b)[^\W\d]\w*(,|=(?!=).*)?")


class CellRouter:
    """Decides whether a cell is for the workers."""

    def __init__(self, shell: Any, line_magics: list[str]) -> None:
        self.enabled = False
        self._shell = shell
        self._depth = 0  # magics such as %time transform code too, while their cell runs
        self._stays = re.compile(
            rf"\A\s*%%(distributed|rank|local)\b|^\s*%({'|'.join(line_magics)}|(re)?load_ext)\b"
            r"|\bnbdist\.(current|PlacementEditor|TrafficView)\(",
            re.MULTILINE,
        )
        shell.events.register("pre_execute", self._enter)
        shell.events.register("post_execute", self._leave)
        shell.input_transformers_cleanup.append(self._route)

    def _enter(self) -> None:
        self._depth += 1

    def _leave(self) -> None:
        self._depth = max(0, self._depth - 1)

    def is_sent(self, cell: str) -> bool:
        return self.enabled and bool(cell.strip()) and not self._stays.search(cell)

    def _route(self, lines: list[str]) -> list[str]:
        if lines and lines[0].startswith("%%rank["):
            return [lines[0].replace("[", " [", 1), *lines[1:]]
        if lines and lines[0].strip() == "%%local":
            return lines[1:]
        request: Any = getattr(self._shell, "get_parent", dict)() or {}
        by_front_end = request.get("content", {}).get("silent", False)
        if self.is_sent("".join(lines)) and not self._depth and not by_front_end:
            return ["%%distributed\n", *lines]
        return lines


def split_pulls(line: str) -> list[str]:
    """The arguments of ``%dist_pull``. An expression may have spaces in it."""
    found: list[str] = []
    for space, word in re.findall(r"(\s*)(\S+)", line):
        name, equals, expression = found[-1].partition("=") if found else ("", "", "")
        assigns = bool(equals) and name.strip().isidentifier()
        if assigns and not _is_expression(expression):
            found[-1] += space + word
        elif word.startswith("#"):
            break
        elif (assigns and not _STARTS_PULL.fullmatch(word)) or (found and word.startswith("=")):
            found[-1] += space + word
        else:
            found.append(word)
    return found


def _is_expression(text: str) -> bool:
    try:
        ast.parse(text.strip(), mode="eval")
    except SyntaxError:
        return False
    return True
