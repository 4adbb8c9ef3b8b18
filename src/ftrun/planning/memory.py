"""Peak memory of one rank, and what a run needs of the host and the disk."""

from dataclasses import dataclass
from typing import Literal

from ftrun.planning.hardware import GIB
from ftrun.planning.model_shape import Block, ModelShape
from ftrun.planning.placement import SHARDED
from ftrun.planning.plan import Precision
from ftrun.settings import Settings

PROCESS_BYTES = GIB


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The choices that memory depends on, besides the model and the settings."""

    profile: str
    device: Literal["cpu", "cuda"]
    ranks: int
    nodes: int
    precision: Precision
    longest: int
    budget: int
    recompute_layers: int = 0
    keep_gathered: bool = False


class Estimate:
    def __init__(self, shape: ModelShape, settings: Settings, layout: Layout) -> None:
        self.shape, self.settings, self.layout = shape, settings, layout
        self.compute = 4 if layout.precision == "fp32" else 2
        self.tokens = max(layout.budget, layout.longest)
        self.shards = layout.ranks // (layout.nodes if settings.hsdp else 1) if layout.profile in SHARDED else 1
        self.trainable = sum(map(self.trained_in, shape.blocks))

    def trained_in(self, block: Block) -> int:
        return self.shape.adapter_params(block) if self.settings.uses_adapter else block.params

    def frozen_bytes(self, block: Block) -> float:
        if not self.settings.uses_adapter:
            return 0
        packed = block.linear_params if self.settings.quantized else 0
        return (block.params - packed) * self.compute + packed * 0.52

    def device_parts(self) -> dict[str, int]:
        shape, layout = self.shape, self.layout
        here = 0 if layout.profile == "zero3_offload" and layout.device == "cuda" else 1 / self.shards
        each = [(4 * b.norm_width + self.compute * b.inner_width) * self.tokens for b in shape.layers]
        count = layout.recompute_layers
        parts = {
            "weights": (sum(map(self.frozen_bytes, shape.blocks)) + 4 * self.trainable) * here,
            "gradients": 4 * self.trainable * here,
            "optimizer": 8 * self.trainable * here,
            "activations": sum(each[count:]) + count * self.tokens * shape.hidden * self.compute + max(each, default=0),
            "loss": 8 * min(self.tokens * shape.vocabulary, 2**27),
            "gathered": shape.params * self.compute + 4 * self.trainable if layout.keep_gathered else 0,
            "allowance": PROCESS_BYTES,
        }
        return {name: int(size) for name, size in parts.items()}

    def peak(self) -> int:
        return sum(self.device_parts().values())

    def host_bytes(self) -> int:
        each = self.peak() if self.layout.device == "cpu" else PROCESS_BYTES
        return each * self.layout.ranks // self.layout.nodes

    def checkpoint_bytes(self) -> int:
        return 12 * self.trainable

    def export_bytes(self) -> int:
        return self.shape.params * self.shape.stored_bytes
