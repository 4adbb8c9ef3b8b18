"""The base of what ftrun stores as JSON."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Keeps the keys that it does not know, so that rewriting a later release's file loses nothing."""

    model_config = ConfigDict(extra="allow", protected_namespaces=(), defer_build=True)
