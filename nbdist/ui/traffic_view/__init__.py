"""The live traffic view."""

from nbdist.ui.traffic_view.widget import TrafficView

__all__ = ["TrafficView"]
