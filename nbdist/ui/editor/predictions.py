"""One editor's line to the planner: it fetches the model's study, and keeps it current."""

import threading
import time
from typing import Any

from nbdist import runtime
from nbdist.plan import JobInfo, PlanError
from nbdist.ui.editor.process import PlannerProcess
from nbdist.ui.editor.subjects import EditorSubject
from nbdist.ui.live import reason

_RETRY = 30.0


class Predictions:
    """Thread-safe. `prepare` and `ask` are slow, so call them with no other lock held."""

    def __init__(self, subject: EditorSubject) -> None:
        self._subject = subject
        self._process = runtime.state(PlannerProcess)
        self._fetching = threading.Lock()
        self._key = ""
        self._studied: Any = None
        self._retry_at: float | None = None
        self._closed = False
        self.missing = ""
        """Why the latest attempt to fetch the study failed."""

    def needs_study(self, info: JobInfo) -> bool:
        """Whether the model has changed, or it is time to try again."""
        due = self._retry_at is not None and time.monotonic() >= self._retry_at
        return due or self._studied != _identity(info)

    def prepare(self, info: JobInfo, insist: bool = True) -> None:
        """Fetch the study if need be. With ``insist``, a failed fetch is repeated at once."""
        with self._fetching:
            if not self._closed and (self.needs_study(info) or (insist and self.missing)):
                self._fetch(info)
            if self.missing:
                raise PlanError(f"The model's structure could not be copied. {self.missing}")

    def ask(self, method: str, *args: Any) -> Any:
        """After `prepare`: call a method of `Forecaster`."""
        return self._process.call(self._key, method, *args)

    def close(self) -> None:
        self._closed = True
        self._process.remove(self._key)

    def _fetch(self, info: JobInfo) -> None:
        old = self._key
        try:
            self._key = self._process.add(self._subject.study())
            self.missing, self._retry_at = "", None
        except Exception as error:  # the editor still works, without predictions
            self.missing, self._retry_at = reason(error), time.monotonic() + _RETRY
        self._studied = _identity(info)
        if self.missing or old:
            self._process.remove(old)
        if self._closed:
            self.close()


def _identity(info: JobInfo) -> tuple[Any, ...]:
    """A job has an example to trace only after its first forward."""
    return info.uid, info.params, info.modules, info.step > 0
