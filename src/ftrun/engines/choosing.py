"""The engine that a plan names."""

from typing import Any

from ftrun.engines.fsdp import FsdpEngine
from ftrun.engines.replicated import Engine
from ftrun.planning.plan import Plan
from ftrun.ranks.group import Group
from ftrun.settings import Settings


def make_engine(model: Any, settings: Settings, plan: Plan, group: Group) -> Engine:
    if plan.engine == "deepspeed":
        from ftrun.engines.zero import ZeroEngine

        return ZeroEngine(model, settings, plan, group)
    return (FsdpEngine if plan.engine == "fsdp" else Engine)(model, settings, plan, group)
