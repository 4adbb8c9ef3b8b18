"""Fine-tune a Hugging Face causal LM and get a model that a server can load."""

from ftrun.errors import FtrunError, Stopped, UserError
from ftrun.settings import Settings
from ftrun.settings_sources import load_settings

__version__ = "0.1.0"
__all__ = ["FtrunError", "Settings", "Stopped", "UserError", "load_settings"]
