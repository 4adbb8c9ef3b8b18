"""Turns trained weights into a checked model that a server can load."""

from ftrun.export.pipeline import export_model, preflight
from ftrun.export.trained import ReferenceLosses, TrainedModel

__all__ = ["ReferenceLosses", "TrainedModel", "export_model", "preflight"]
