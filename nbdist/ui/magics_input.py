"""What happens to a cell before it runs: ``%dist_mode``, and Tab completion of workers' names."""

import re
from typing import Any

from IPython.core.completer import CompletionContext, SimpleCompletion, context_matcher

from nbdist.cluster import session

_DISTRIBUTED = re.compile(r"\s*%%(?:distributed\b(?:.*--on[ =](\S+))?|rank\s*(\[.*?\]|\S+))")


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
        shell.Completer.custom_matchers.append(self._complete)

    def _enter(self) -> None:
        self._depth += 1

    def _leave(self) -> None:
        self._depth = max(0, self._depth - 1)

    def _is_sent(self, cell: str) -> bool:
        return self.enabled and bool(cell.strip()) and not self._stays.search(cell)

    def _route(self, lines: list[str]) -> list[str]:
        if lines and lines[0].startswith("%%rank["):
            return [lines[0].replace("[", " [", 1), *lines[1:]]
        if lines and lines[0].strip() == "%%local":
            return lines[1:]
        request: Any = getattr(self._shell, "get_parent", dict)() or {}
        by_front_end = request.get("content", {}).get("silent", False)
        if self._is_sent("".join(lines)) and not self._depth and not by_front_end:
            return ["%%distributed\n", *lines]
        return lines

    @context_matcher(identifier="nbdist")
    def _complete(self, context: CompletionContext) -> Any:
        magic, cluster = _DISTRIBUTED.match(context.full_text), session.running()
        for_workers = context.cursor_line > 0 if magic else self._is_sent(context.full_text)
        matches: list[str] = []
        text = context.token
        if cluster is not None and for_workers:
            on = magic and (magic[1] or magic[2])
            try:
                text, matches = cluster.complete(
                    context.line_with_cursor, context.cursor_position, on
                )
            except ValueError:  # the selector is not finished yet
                matches = []
        return {
            "completions": [SimpleCompletion(match, type="worker") for match in matches],
            "matched_fragment": text,
        }
