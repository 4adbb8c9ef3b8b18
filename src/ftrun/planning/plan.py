"""What a run will do on given hardware. Plain values, so that a plan can be stored and sent to every rank."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from ftrun.console import counted

EngineName = Literal["none", "ddp", "fsdp", "deepspeed"]
Precision = Literal["bf16", "fp16", "fp32"]


@dataclass(frozen=True, kw_only=True)
class Plan:
    profile: str  # one of settings.PROFILES; for a user's own file, the one that it amounts to
    engine: EngineName
    reason: str
    device: Literal["cpu", "cuda"]
    nodes: int
    world_size: int
    sequence_parallel: int = 1  # consecutive ranks that share each micro-batch
    precision: Precision
    global_batch_size: int
    micro_batch_tokens: int
    recompute_layers: int  # how many of the first layers use gradient checkpointing
    offload_activations: bool = False  # those layers' inputs wait in host RAM
    piece_tokens: int = 0  # MLPs and norms take this many tokens at a time; 0 for all
    keep_gathered: bool  # FSDP keeps whole weights and gradients for the length of a step
    keep_dequantized: bool = False  # the 4-bit base's values are held in the compute type
    compiled: bool = False
    cuda_graphs: bool = False
    # The budget and the recomputed layers to use if the layers do not compile, and so keep more for backward.
    eager_micro_batch_tokens: int | None = None
    eager_recompute_layers: int | None = None
    fits: bool
    peak_bytes_per_device: int
    memory: dict[str, int] = field(default_factory=dict)  # the peak's parts
    total_params: int
    trainable_params: int
    teacher_params: int = 0
    host_bytes_per_node: int
    checkpoint_bytes: int
    export_bytes: int
    room_to_reload: bool  # the host can load the exported model whole, to check it
    notes: list[str] = field(default_factory=list)  # shown to the user: idle GPUs, what would fit
    later_profiles: list[str] = field(default_factory=list)  # to go on to, should this one run out of memory
    layers: int = 0
    longest_example: int = 0  # of a pair, both sides; without a dataset, each sequence counts as max_seq_len
    mean_example: float = 0
    longest_side: int = 0  # of a pair; 0 where there are none
    free_bytes_per_device: int = 0  # on a CPU, one rank's share of the host's
    free_host_bytes: int | None = None  # None when the hardware is only described

    @property
    def memory_means(self) -> str:
        """In words, for the console."""
        layers = counted(self.recompute_layers, "layer")
        words = f"micro-batches of up to {self.micro_batch_tokens} tokens, {layers} recomputed"
        words += ", their inputs in host RAM" * self.offload_activations
        return words + f", long rows in pieces of {self.piece_tokens}" * bool(self.piece_tokens)

    @property
    def gradient_checkpointing(self) -> bool:
        return self.recompute_layers > 0


def plan_as_dict(plan: Plan) -> dict[str, Any]:
    return asdict(plan) | {"gradient_checkpointing": plan.gradient_checkpointing}


def plan_from_dict(values: Mapping[str, Any]) -> Plan:
    """Keys that are not fields, such as those of `ftrun plan --json`, are passed over."""
    return Plan(**{part.name: values[part.name] for part in fields(Plan) if part.name in values})
