"""Chooses the profile and the fastest settings that fit, and says what would fit when nothing does."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from ftrun.console import counted, size
from ftrun.errors import UserError
from ftrun.hardware import Hardware
from ftrun.planning.memory import PROCESS_BYTES, Estimate, Strategy
from ftrun.planning.model_shape import ModelShape, read_shape
from ftrun.planning.plan import Plan, Precision
from ftrun.planning.profiles import ENGINES, named_profile, with_own_profile
from ftrun.planning.topology import SHARDED, Topology, topologies, topology_notes
from ftrun.settings import Settings

if TYPE_CHECKING:
    import numpy as np

# Faster settings may fill memory up to this share. Only a run that would otherwise not fit uses the rest.
COMFORTABLE = 0.9
CPU_BUDGET = 1024
# Tokens per micro-batch. A GPU is well used from about the first figure, and gains nothing past the second.
# Sharded profiles get twice as many, because they all-gather the weights for each micro-batch.
GPU_BUSY_BUDGET, GPU_LARGEST_BUDGET = 2048, 8192
SMALLEST_BUDGET = 64


def make_plan(
    settings: Settings,
    hardware: Hardware,
    lengths: "np.ndarray | None" = None,
    *,
    launched_ranks: int | None = None,
    launched_profile: str | None = None,
    launched_nodes: int | None = None,
) -> Plan:
    """The plan for examples of these `lengths`. The `launched_*` describe ranks that a user's launcher started."""
    settings = with_own_profile(settings)
    notes: list[str] = []
    if launched_ranks:
        started = {"num_processes": launched_ranks, "nodes": launched_nodes, "profile": launched_profile}
        settings, notes = under_launcher(settings, {name: value for name, value in started.items() if value})
    longest, mean = lengths_of(settings, lengths)
    shape = read_shape(settings)
    plan = first_that_fits(shape, settings, hardware, longest, mean)
    if not plan.fits:
        notes += what_would_fit(plan, shape, settings, hardware)
    return replace(plan, notes=plan.notes + notes)


def under_launcher(settings: Settings, started: dict[str, object]) -> tuple[Settings, list[str]]:
    # A launcher that starts plain ranks leaves the engine open; ftrun can shard them all the same.
    if settings.profile and started.get("profile") in ("single", "ddp", named_profile(settings)):
        del started["profile"]
    notes = [
        f"The launcher's {name} ({value}) is used, not the {getattr(settings, name)} of the settings."
        for name, value in started.items()
        if getattr(settings, name) not in (None, value)
    ]
    return settings.model_copy(update=started), notes


def lengths_of(settings: Settings, lengths: "np.ndarray | None") -> tuple[int, float]:
    if lengths is None or not len(lengths):
        longest = max(settings.max_seq_len, settings.block_size or 0)
        return longest, longest
    return int(lengths.max()), float(lengths.mean())


def first_that_fits(shape: ModelShape, settings: Settings, hardware: Hardware, longest: int, mean: float) -> Plan:
    """The last topology's plan if none fits."""
    passed_over = ""
    for topology in topologies(settings, hardware):
        estimate = fastest(shape, settings, hardware, topology, longest, mean)
        plan = as_plan(estimate, hardware, topology._replace(reason=passed_over + topology.reason))
        if plan.fits:
            break
        passed_over += f"{plan.profile} {shortfall(plan)}; "
    return plan


def fastest(
    shape: ModelShape, settings: Settings, hardware: Hardware, topology: Topology, longest: int, mean: float
) -> Estimate:
    """Spends spare memory on less recomputation, then on keeping FSDP's weights gathered, then on more tokens."""
    strategy = Strategy(
        profile=topology.profile,
        device=hardware.device,
        ranks=topology.ranks,
        nodes=topology.nodes,
        precision=precision_of(settings, hardware),
        longest=longest,
        budget=0,
    )
    room = COMFORTABLE * free_bytes(hardware, topology)

    def has_room(option: Strategy) -> bool:
        return Estimate(shape, settings, option).peak() <= room

    examples = math.ceil(global_batch_size(settings, topology.ranks) / topology.ranks)
    # Twice a rank's mean tokens per step: nearly every step is then one micro-batch.
    budgets = budgets_for(settings, strategy, share=min(examples * longest, max(longest, int(2 * examples * mean))))
    busy = GPU_BUSY_BUDGET * (2 if topology.profile in SHARDED else 1)
    modest = [budget for budget in budgets if budget <= busy] or budgets[-1:]
    counts = recompute_counts(settings, shape)
    options = [replace(strategy, budget=modest[0], recompute_layers=count) for count in counts]
    options += [replace(options[-1], budget=budget) for budget in modest[1:]]
    # Each option needs less memory than the one before. Take the first that fits, or else the last.
    strategy = options[bisect_left(options, True, hi=len(options) - 1, key=has_room)]
    if topology.profile == "fsdp" and has_room(gathered := replace(strategy, keep_gathered=True)):
        strategy = gathered
    larger = [replace(strategy, budget=budget) for budget in budgets if budget > strategy.budget]
    return Estimate(shape, settings, next(filter(has_room, larger), strategy))


def budgets_for(settings: Settings, strategy: Strategy, share: int) -> list[int]:
    """Budgets worth trying, largest first. Below the longest example a smaller one saves nothing."""
    if settings.micro_batch_tokens:
        return [settings.micro_batch_tokens]
    if strategy.device == "cpu":
        cap = CPU_BUDGET
    else:
        cap = max(strategy.longest, GPU_LARGEST_BUDGET * (2 if strategy.profile in SHARDED else 1))
    largest = min(cap, share)
    smallest = min(largest, max(strategy.longest, SMALLEST_BUDGET))
    powers = [2**power for power in range(largest.bit_length()) if 2**power > smallest]
    return sorted({largest, smallest, *powers}, reverse=True)


def recompute_counts(settings: Settings, shape: ModelShape) -> list[int]:
    layers = len(shape.layers)
    if settings.recompute_layers is not None:
        return [min(settings.recompute_layers, layers)]
    if settings.gradient_checkpointing is not None:
        return [layers if settings.gradient_checkpointing else 0]
    return list(range(layers + 1)) if shape.familiar else [layers]


def precision_of(settings: Settings, hardware: Hardware) -> Precision:
    if settings.precision != "auto":
        return settings.precision
    if hardware.fast_bf16:
        return "bf16"
    return "fp16" if hardware.device == "cuda" else "fp32"


def global_batch_size(settings: Settings, ranks: int) -> int:
    return settings.global_batch_size or settings.batch_size * settings.grad_accum * ranks


def free_bytes(hardware: Hardware, topology: Topology) -> int:
    sharing = topology.ranks // topology.nodes if hardware.device == "cpu" else 1
    return hardware.device_bytes // sharing


def as_plan(estimate: Estimate, hardware: Hardware, topology: Topology) -> Plan:
    shape, settings, strategy = estimate.shape, estimate.settings, estimate.strategy
    parts, host, free = estimate.device_parts(), estimate.host_bytes(), free_bytes(hardware, topology)
    notes = topology_notes(topology, settings, hardware)
    if strategy.precision == "bf16" and not hardware.fast_bf16:
        notes.append(f"This {hardware.name} has no fast bf16, so --precision bf16 will be slow.")
    if estimate.offloaded and hardware.host_bytes is None:
        notes.append(f"Offloading needs {size(host)} of RAM a node. To check that, end --hardware with such as +512GB.")
    if not shape.familiar and settings.gradient_checkpointing is None and settings.recompute_layers is None:
        notes.append("The estimate is rough for this model's layers, so gradient checkpointing is on.")
    reloaded = shape.params * shape.stored_bytes
    return Plan(
        profile=strategy.profile,
        engine=ENGINES[strategy.profile],
        reason=topology.reason,
        device=strategy.device,
        nodes=strategy.nodes,
        world_size=strategy.ranks,
        precision=strategy.precision,
        global_batch_size=global_batch_size(settings, strategy.ranks),
        micro_batch_tokens=strategy.budget,
        recompute_layers=strategy.recompute_layers,
        keep_gathered=strategy.keep_gathered,
        fits=sum(parts.values()) <= free and (hardware.host_bytes is None or host <= hardware.host_bytes),
        peak_bytes_per_device=sum(parts.values()),
        memory=parts,
        total_params=shape.params + (estimate.trainable if settings.uses_adapter else 0),
        trainable_params=estimate.trainable,
        host_bytes_per_node=host,
        checkpoint_bytes=estimate.checkpoint_bytes(),
        export_bytes=estimate.export_bytes(),
        room_to_reload=2 * reloaded + PROCESS_BYTES["cpu"] <= (hardware.host_bytes or 0),
        notes=notes,
        layers=len(shape.layers),
        longest_example=strategy.longest,
        free_bytes_per_device=free,
        free_host_bytes=hardware.host_bytes,
    )


def shortfall(plan: Plan) -> str:
    if plan.peak_bytes_per_device > plan.free_bytes_per_device:
        unit = "GPU" if plan.device == "cuda" else "rank"
        return f"needs {size(plan.peak_bytes_per_device)} a {unit}, and {size(plan.free_bytes_per_device)} is free"
    return f"needs {size(plan.host_bytes_per_node)} of RAM a node, and {size(plan.free_host_bytes or 0)} is free"


def what_would_fit(plan: Plan, shape: ModelShape, settings: Settings, hardware: Hardware) -> list[str]:
    """Each suggestion has been planned, and fits."""

    def fits(changes: dict[str, object], machines: Hardware = hardware, longest: int = plan.longest_example) -> bool:
        return first_that_fits(shape, settings.model_copy(update=changes), machines, longest, longest).fits

    found = []
    for names, text in (
        (("micro_batch_tokens",), "leaving --micro-batch-tokens unset"),
        (("gradient_checkpointing", "recompute_layers"), "leaving gradient checkpointing to ftrun"),
        (("profile", "num_processes", "hsdp"), "leaving the profile and the number of ranks to ftrun"),
    ):
        if fits(dict.fromkeys(names)):
            found.append(text)
    if plan.precision == "fp32" and hardware.device == "cuda" and fits({"precision": "auto"}):
        found.append("--precision auto")
    if not settings.uses_adapter and fits({"method": "lora"}):
        found.append("METHOD=lora")
    profile = "fsdp" if plan.engine == "deepspeed" and settings.profile else settings.profile
    if not settings.quantized and fits({"method": "qlora", "quant_4bit": None, "profile": profile}):
        found.append("METHOD=qlora" if settings.quant_4bit is None else "METHOD=qlora with QUANT_4BIT unset")
    shorter = (2**power for power in range((plan.longest_example - 1).bit_length() - 1, 6, -1))
    if length := next((length for length in shorter if fits({}, longest=length)), None):
        found.append(f"MAX_SEQ_LEN={length}")
    if fits({}, replace(hardware, host_bytes=None)):
        found.append(f"{size(plan.host_bytes_per_node)} of free RAM a node")
    unpinned: dict[str, object] = dict.fromkeys(("profile", "num_processes", "nodes"))
    if more := next((more for more in larger_clusters(hardware) if fits(unpinned, more)), None):
        nodes = f"{more.nodes} nodes of " if more.nodes > 1 else ""
        found.append(nodes + counted(more.devices_per_node, "such GPU"))
    if not found:
        return ["No single change would make it fit: it needs a smaller model, or devices with more memory."]
    return [f"Any one of these would fit: {'; '.join(found)}."]


def larger_clusters(hardware: Hardware) -> Iterator[Hardware]:
    """Twice the GPUs each time, up to 8 a node and 64 nodes."""
    while hardware.device == "cuda" and hardware.nodes < 64:
        if hardware.devices_per_node < 8:
            hardware = replace(hardware, devices_per_node=min(8, 2 * hardware.devices_per_node))
        else:
            hardware = replace(hardware, nodes=2 * hardware.nodes)
        yield hardware


def require_fit(plan: Plan, settings: Settings) -> None:
    if plan.fits or settings.force:
        return
    parts = ", ".join(f"{name} {size(count)}" for name, count in plan.memory.items() if count)
    lines = [f"This run would not fit: {plan.profile} {shortfall(plan)}.", f"The estimate: {parts}.", *plan.notes]
    raise UserError("\n".join([*lines, "--force starts it all the same."]))


def cheaper(plan: Plan, settings: Settings, longest: int) -> Plan | None:
    """The plan to try after `plan` ran out of memory, or None when nothing is left that the user did not set."""
    budget, count = plan.micro_batch_tokens, plan.recompute_layers
    if not settings.micro_batch_tokens and budget > longest:
        budget = max(budget // 2, longest)
    shape = read_shape(settings)
    if budget == plan.micro_batch_tokens and not plan.keep_gathered:
        count = recompute_counts(settings, shape)[-1]
        if count <= plan.recompute_layers:
            return None
    strategy = Strategy(
        profile=plan.profile,
        device=plan.device,
        ranks=plan.world_size,
        nodes=plan.nodes,
        precision=plan.precision,
        longest=longest,
        budget=budget,
        recompute_layers=count,
    )
    estimate = Estimate(shape, settings, strategy)
    return replace(
        plan,
        micro_batch_tokens=budget,
        recompute_layers=count,
        keep_gathered=False,
        memory=estimate.device_parts(),
        peak_bytes_per_device=estimate.peak(),
        host_bytes_per_node=estimate.host_bytes(),
    )
