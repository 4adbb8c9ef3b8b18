"""torch.compile on the parts of a layer that do not depend on how a micro-batch is made up."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch._dynamo.exc import BackendCompilerFailed, InvalidBackend

from ftrun import console
from ftrun.errors import UserError
from ftrun.model.layers import language_model
from ftrun.model.opening import decoder_layers
from ftrun.planning.plan import Plan
from ftrun.settings.trainer_block import TrainerOptions


@contextmanager
def compiler_errors_explained() -> Iterator[None]:
    try:
        yield
    except (BackendCompilerFailed, InvalidBackend) as problem:
        reason = " ".join(str(problem).partition("\n\n")[0].split())
        raise UserError(f"trainer: torch_compile failed: {reason}\nMend that, or train without it.") from None


@compiler_errors_explained()
def compile_layers(model: Any, options: TrainerOptions, plan: Plan) -> bool:
    """As the `trainer:` block or the launcher's profile asks. The whole model would compile again for each length."""
    launcher_backend = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower()
    backend = options.torch_compile_backend or (launcher_backend if launcher_backend != "no" else None)
    if not (options.torch_compile or backend or options.torch_compile_mode):
        return False
    mode = options.torch_compile_mode or os.environ.get("ACCELERATE_DYNAMO_MODE")
    if launcher_backend != "no":
        console.say("Of the launcher's dynamo_config only the backend and mode apply, to each layer's norms and MLP.")
    if plan.engine == "deepspeed":
        console.warn("the model is not compiled: ZeRO-3 gathers weights in hooks that torch.compile cannot follow.")
        return False
    for layer in decoder_layers(language_model(model)):
        for part in filter(works_on_single_tokens, layer.children()):
            # The layers share one compiled graph for each kind of part, with the number of tokens left open.
            part.compile(dynamic=True, backend=backend or "inductor", mode=mode)
    return True


def works_on_single_tokens(part: nn.Module) -> bool:
    return type(part).__name__.endswith(("Norm", "MLP"))
