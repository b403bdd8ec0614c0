"""The output that stands in for a widget wherever the widget does not run."""

import base64
import io
import threading
import time
from collections.abc import Callable
from typing import Any

from IPython.display import DisplayHandle, display
from matplotlib.figure import Figure

_REST_PER_WORK = 100
"""While a picture keeps going out of date, redrawing it takes about 1% of a core."""

# In a reopened notebook, JupyterLab shows an error for the widget in the output above.
_HIDE_DEAD_WIDGET = (
    "<style>.jp-OutputArea-child:has(+ .jp-OutputArea-child .nb-stand-in):not(:has(.nb-widget))"
    "{display:none}</style>"
)
_CAPTION = "This is a picture: the widget is not running here. Run its cell to start it."


def png(figure: Figure) -> str:
    figure.savefig(image := io.BytesIO(), format="png", dpi=96, facecolor="white")
    return base64.b64encode(image.getvalue()).decode()


class SavedPicture:
    """Thread-safe. A running view hides the output by its class; see ``static/picture.js``."""

    def __init__(self) -> None:
        self.bundle: dict[str, str] = {}
        self._lock = threading.Lock()
        self._handles: list[DisplayHandle] = []
        self._id = self._title = ""
        self._subject: Any = None
        self._rested_at = 0.0

    def show(
        self, id: str, title: str, subject: Any, draw: Callable[[], Figure], below_widget: bool
    ) -> None:
        """Add an output to the running cell. ``subject`` is what the picture depends on."""
        with self._lock:
            self._id, self._title = id, title
            bundle = self._bundle(draw, below_widget)
            handle = display(bundle, raw=True, display_id=True)
            if handle and below_widget:
                self._subject = None if self._handles else subject  # the earlier ones may be old
                self._handles.append(handle)

    def is_due(self, subject: Any, changing: bool) -> bool:
        return subject != self._subject and (not changing or time.monotonic() >= self._rested_at)

    def update(self, subject: Any, draw: Callable[[], Figure]) -> bool:
        """Redraw the outputs. Returns whether there are any."""
        with self._lock:
            if self._handles:
                self.bundle, self._subject = self._bundle(draw, True), subject
            for handle in self._handles:
                handle.update(self.bundle, raw=True)
            return bool(self._handles)

    def _bundle(self, draw: Callable[[], Figure], below_widget: bool) -> dict[str, str]:
        started = time.thread_time()
        image = png(draw())
        self._rested_at = time.monotonic() + _REST_PER_WORK * (time.thread_time() - started)
        html = (
            f'<div class="nb-picture-{self._id}{" nb-stand-in" * below_widget}">{_HIDE_DEAD_WIDGET}'
            f'<img alt="The widget as it last was" src="data:image/png;base64,{image}">'
            f'<div style="opacity:0.7;font-size:12px">{_CAPTION}</div></div>'
        )
        return {"text/html": html, "image/png": image, "text/plain": self._title}
