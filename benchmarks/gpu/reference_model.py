"""The reference loop's model: transformers' own decoder layers with LoRA, each compiled whole, and a chunked loss."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AutoModelForCausalLM

from gpu.attention import attend
from gpu.workloads import LONGEST, LORA_ALPHA, LORA_DROPOUT, LORA_RANK

Batch = dict[str, Tensor]

BF16, FP8_LARGEST = torch.bfloat16, 448
TARGETS_IN_A_CHUNK = 4096
# The multipliers of a 32-bit hash, and the value below which it drops an input.
MIX, MIX_AGAIN, DROPPED_BELOW = -1640531535, -2048144789, int(2**32 * LORA_DROPOUT) - 2**31
# The micro-batch's bounds and dropout keys. Tensors only, so that no length becomes a constant of the compiled code.
CURRENT: Batch = {}


def flat_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, scaling: float | None = None, **_: Any
) -> tuple[Tensor, None]:
    return attend(query, key, value, CURRENT["bounds"], LONGEST, scaling), None


def random_keys(count: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32)


def in_8_bits(rows: Tensor) -> tuple[Tensor, Tensor]:
    """With a scale for each row."""
    scale = rows.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / FP8_LARGEST
    return (rows.float() / scale).to(torch.float8_e4m3fn).contiguous(), scale


def fp8_product(inputs: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    inputs, scale = in_8_bits(inputs)
    return torch._scaled_mm(inputs, weight.T, scale, weight_scale.T, out_dtype=BF16, use_fast_accum=True)


class Fp8Linear(torch.autograd.Function):
    """The backward pass has a transposed copy of the weight, as the kernel takes only one layout."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, scale: Tensor, turned: Tensor, turned_scale: Tensor
    ) -> Tensor:
        ctx.save_for_backward(turned, turned_scale)
        return fp8_product(inputs, weight, scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return fp8_product(gradient, *ctx.saved_tensors), None, None, None, None


class LoraLinear(nn.Module):
    def __init__(self, linear: nn.Linear, column_keys: Tensor, *, fp8: bool) -> None:
        super().__init__()
        self.down = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(LORA_RANK, linear.in_features), 5**0.5))
        self.up = nn.Parameter(torch.zeros(linear.out_features, LORA_RANK))
        self.column_keys, self.fp8 = column_keys, fp8
        weight = linear.weight.data
        self.base = (*in_8_bits(weight), *in_8_bits(weight.T)) if fp8 else weight

    def project_down(self, inputs: Tensor) -> Tensor:
        """Dropout is a hash of the token's key and the column's."""
        mixed = (CURRENT["keys"][:, None] ^ self.column_keys) * MIX
        inputs = torch.where((mixed ^ (mixed >> 15)) * MIX_AGAIN >= DROPPED_BELOW, inputs, 0)
        return inputs @ (self.down * (LORA_ALPHA / LORA_RANK / (1 - LORA_DROPOUT))).to(BF16).T

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs[0]
        # The mask is made again in the backward pass, so neither it nor the dropped copy is kept.
        narrow = checkpoint(self.project_down, inputs, use_reentrant=False)
        frozen = Fp8Linear.apply(inputs, *self.base) if self.fp8 else inputs @ self.base.T
        return (frozen + narrow @ self.up.to(BF16).T)[None]


def load(folder: str, device: str, *, fp8: bool) -> Any:
    AttentionInterface.register("flat", flat_attention)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=BF16, device_map={"": device}).requires_grad_(False)
    model.config._attn_implementation = "flat"
    torch.manual_seed(0)
    with torch.device(device):
        for layer in model.model.layers:
            add_adapters(layer.self_attn, fp8=fp8)
            add_adapters(layer.mlp, fp8=fp8)
            layer.compile(fullgraph=True)
    return model.train()


def add_adapters(block: nn.Module, *, fp8: bool) -> None:
    # Projections of one input share a mask, so that the compiler makes one dropped copy of it.
    keys: dict[bool, Tensor] = {}
    for name, child in list(block.named_children()):
        if isinstance(child, nn.Linear):
            columns = keys.setdefault(name in ("o_proj", "down_proj"), random_keys(child.in_features))
            setattr(block, name, LoraLinear(child, columns, fp8=fp8))


def hidden_states(model: Any, batch: Batch) -> Tensor:
    CURRENT.update(bounds=batch["bounds"], keys=batch["keys"])
    # With no gradient on its input, the first layer would need a compilation of its own.
    hidden = model.model.embed_tokens(batch["input_ids"][None]).requires_grad_()
    cos, sin = model.model.rotary_emb(hidden, batch["positions"][None])
    for tensor, axis in ((cos, 1), (sin, 1), (batch["keys"], 0)):
        torch._dynamo.maybe_mark_dynamic(tensor, axis)
    for layer in model.model.layers:
        torch._dynamo.maybe_mark_dynamic(hidden, 1)
        hidden = layer(hidden, position_embeddings=(cos, sin))
    return model.model.norm(hidden)[0]


@torch.compile(dynamic=True)
def cross_entropy(logits: Tensor, targets: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted sum, and its gradient."""
    logits = logits.float()
    total = logits.logsumexp(-1, keepdim=True)
    hit = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    loss = (total - logits.gather(1, targets[:, None])).sum() * weight
    return loss, (((logits - total).exp() - hit.float()) * weight).to(BF16)


def loss_and_gradient(model: Any, hidden: Tensor, batch: Batch, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Logits are made only for tokens with a target. The gradient is that of `hidden`."""
    head, gradient, loss = model.lm_head.weight, torch.zeros_like(hidden), 0
    chunks = math.ceil(len(batch["scored"]) / TARGETS_IN_A_CHUNK)
    for places, targets in zip(batch["scored"].chunk(chunks), batch["targets"].chunk(chunks), strict=True):
        part, of_logits = cross_entropy(hidden[places] @ head.T, targets, weight)
        gradient[places] = of_logits @ head
        loss = loss + part
    return loss, gradient
