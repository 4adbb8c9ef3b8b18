"""torch.compile on the parts of a layer that do not depend on how a micro-batch is made up."""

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

OPTIONS = ("torch_compile", "torch_compile_backend", "torch_compile_mode")


@contextmanager
def compiler_errors_explained() -> Iterator[None]:
    try:
        yield
    except (BackendCompilerFailed, InvalidBackend) as problem:
        reason = " ".join(str(problem).partition("\n\n")[0].split())
        raise UserError(f"trainer: torch_compile failed: {reason}\nMend that, or train without it.") from None


@compiler_errors_explained()
def compile_layers(model: Any, block: dict[str, Any], plan: Plan) -> bool:
    """As the `trainer:` block asks. The Trainer would compile the whole model, and again for each set of lengths."""
    if not any(block.get(option) for option in OPTIONS):
        return False
    if plan.engine == "deepspeed":
        console.warn("the model is not compiled: ZeRO-3 gathers weights in hooks that torch.compile cannot follow.")
        return False
    for layer in decoder_layers(language_model(model)):
        for part in filter(works_on_single_tokens, layer.children()):
            # The layers share one compiled graph for each kind of part, with the number of tokens left open.
            backend = block.get("torch_compile_backend") or "inductor"
            part.compile(dynamic=True, backend=backend, mode=block.get("torch_compile_mode"))
    return True


def works_on_single_tokens(part: nn.Module) -> bool:
    return type(part).__name__.endswith(("Norm", "MLP"))
