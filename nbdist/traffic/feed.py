"""Follows the workers' meters for a live view, fetching only what is new."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from nbdist.traffic.report import Report
from nbdist.traffic.table import TEXT, History, Table, Words
from nbdist.traffic.traffic import Traffic

Cursors = dict[str, tuple[str, int]]


class Feed:
    """``fetch(cursors)`` returns ``nbdist.comm.meter.report(cursors)`` of every worker.

    It keeps about ``2 * limit`` rows a worker, so that polling and drawing stay cheap.
    """

    def __init__(self, fetch: Callable[[Cursors], Iterable[Report]], limit: int = 20_000) -> None:
        self._fetch, self._limit = fetch, limit
        self._cursors: Cursors = {}
        self._histories: dict[str, History] = {}
        self._words = Words()

    def poll(self) -> Traffic:
        """Everything so far."""
        reports = list(self._fetch(dict(self._cursors)))
        for report in reports:
            if report.whole:
                self._histories[report.worker] = History(self._limit)
            rows, codes = report.table.rows.copy(), self._words.codes(report.table.words)
            for column in TEXT:
                rows[column] = codes[rows[column]]
            self._histories[report.worker].add(rows)
            self._cursors[report.worker] = report.cursor
        words = tuple(self._words)
        return Traffic.from_reports(
            replace(report, table=Table(words, self._histories[report.worker].rows()), whole=True)
            for report in reports
        )
