"""Turns trained weights into a checked model that a server can load."""

from ftrun.export.pipeline import export_model, preflight
from ftrun.export.trained import Probe, TrainedModel

__all__ = ["Probe", "TrainedModel", "export_model", "preflight"]
