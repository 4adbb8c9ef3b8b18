"""Fine-tune a Hugging Face causal LM and get a model that a server can load."""

from typing import TYPE_CHECKING

from ftrun.errors import FtrunError, Stopped, UserError
from ftrun.settings import Settings
from ftrun.settings_sources import load_settings

if TYPE_CHECKING:
    from ftrun.finishing import Result

__version__ = "0.1.0"
__all__ = ["FtrunError", "Settings", "Stopped", "UserError", "load_settings", "train"]


def train(settings: Settings) -> "Result":
    """What `ftrun train` does. Raises `UserError`, `Stopped` or `FtrunError` where that exits 2, 75 or 1."""
    from ftrun import hub_kernels

    hub_kernels.choose(settings.hub_kernels, runs_model=False)

    from ftrun.launching import driver

    return driver.train(settings)
