"""Files -> rows -> conversations -> tokens and labels -> cache."""

from ftrun.data.preparing import Prepared, describe, prepare
from ftrun.data.store import Example, Examples
from ftrun.model.format import TrainedFormat

__all__ = ["Example", "Examples", "Prepared", "TrainedFormat", "describe", "prepare"]
