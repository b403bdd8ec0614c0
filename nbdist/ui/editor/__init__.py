"""The placement editor. Its logic is all in Python; the front end only draws and sends events."""

from nbdist.ui.editor.widget import PlacementEditor

__all__ = ["PlacementEditor"]
