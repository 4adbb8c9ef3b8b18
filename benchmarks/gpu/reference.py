"""The reference loop: a short LoRA loop that shows what a GPU can give, and is ftrun's target for speed.

Its micro-batches are flat, its layers are compiled once for all layers and lengths, and short rows run in CUDA graphs.
It has no sharding, no checkpoints and no fallbacks.
"""

import gc
import math
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpu import turns
from gpu.reference_model import BF16, CURRENT, Batch, hidden_states, load, loss_and_gradient, random_keys
from gpu.workloads import EXAMPLES_A_STEP, LEARNING_RATE, NO_TARGET, Row, read_rows, tokens_in

MICRO_BATCH_TOKENS, BUCKET = 8192, 128


class Step(NamedTuple):
    micro_batches: list[Batch]
    weight: Tensor  # of each target's loss


def collate(rows: list[Row]) -> Batch:
    """Flat, and filled up to a multiple of BUCKET with one more example, which has no targets."""
    spare = -tokens_in(rows) % BUCKET
    rows = [*rows, {"input_ids": [0] * spare, "labels": [NO_TARGET] * spare}]
    lengths = [len(row["input_ids"]) for row in rows]
    following = torch.tensor([label for row in rows for label in [*row["labels"], NO_TARGET][1:]])
    scored = (following != NO_TARGET).nonzero()[:, 0]
    empty_examples = [0] * (EXAMPLES_A_STEP + 1 - len(rows))  # so that the bounds have one shape
    return {
        "input_ids": torch.tensor([token for row in rows for token in row["input_ids"]]),
        "positions": torch.cat([torch.arange(length) for length in lengths]),
        "bounds": torch.tensor([0, *lengths, *empty_examples]).cumsum(0).int(),
        "keys": random_keys(len(following)),
        "scored": scored,
        "targets": following[scored],
    }


def step_of(rows: list[Row], device: str) -> Step:
    parts: list[list[Row]] = [[] for _ in range(math.ceil(tokens_in(rows) / MICRO_BATCH_TOKENS))]
    for row in sorted(rows, key=lambda row: -len(row["input_ids"])):
        min(parts, key=tokens_in).append(row)
    batches = [collate(part) for part in parts]
    if device == "cuda":
        batches = [{name: tensor.pin_memory() for name, tensor in batch.items()} for batch in batches]
    return Step(batches, torch.tensor(1 / sum(len(batch["targets"]) for batch in batches), device=device))


@dataclass
class Launched:
    """Launches each kernel from Python."""

    model: Any

    def forward_backward(self, batch: Batch, weight: Tensor) -> Tensor:
        hidden = hidden_states(self.model, batch)
        loss, gradient = loss_and_gradient(self.model, hidden.detach(), batch, weight)
        hidden.backward(gradient)
        return loss


class Captured:
    """The layers' two passes for one number of tokens. The loss stays outside, as the number of targets varies."""

    def __init__(self, model: Any, batch: Batch, pool: Any) -> None:
        self.inputs = {name: batch[name].clone() for name in ("input_ids", "positions", "bounds", "keys")}
        self.gradient = torch.zeros(len(batch["input_ids"]), model.config.hidden_size, dtype=BF16, device="cuda")
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        stream = torch.cuda.current_stream()
        with torch.cuda.graph(self.forward, pool=pool, stream=stream):
            hidden = hidden_states(model, self.inputs)
        with torch.cuda.graph(self.backward, pool=pool, stream=stream):
            hidden.backward(self.gradient)
        self.hidden = hidden.detach()


@dataclass
class Replayed:
    """Replays CUDA graphs, which all share one pool of memory."""

    model: Any
    pool: Any = field(default_factory=torch.cuda.graph_pool_handle)
    by_size: dict[int, Captured] = field(default_factory=dict)

    def forward_backward(self, batch: Batch, weight: Tensor) -> Tensor:
        if (size := len(batch["input_ids"])) not in self.by_size:
            self.by_size[size] = Captured(self.model, batch, self.pool)
        graphs = self.by_size[size]
        for name, tensor in graphs.inputs.items():
            tensor.copy_(batch[name])
        graphs.forward.replay()
        loss, gradient = loss_and_gradient(self.model, graphs.hidden, batch, weight)
        graphs.gradient.copy_(gradient)
        graphs.backward.replay()
        return loss


def accumulate(passes: Launched | Replayed, step: Step) -> Tensor:
    losses = []
    for batch in step.micro_batches:
        placed = {name: tensor.to(step.weight.device, non_blocking=True) for name, tensor in batch.items()}
        losses.append(passes.forward_backward(placed, step.weight))
    return sum(losses)


def train(model: Any, steps: list[Step], *, graphs: bool) -> tuple[float, float]:
    """Takes the steps twice. Returns the second time's seconds and the first loss, and leaves the model as it was."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    at_first = [parameter.detach().clone() for parameter in trained]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, fused=True)
    if graphs:
        # Nothing may be compiled during a capture, and the gradients that a graph adds to must be there already.
        accumulate(Launched(model), steps[0])
        optimizer.zero_grad(set_to_none=False)
    passes = Replayed(model) if graphs else Launched(model)

    def take(step: Step) -> float:
        loss = accumulate(passes, step)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        return float(loss)  # waits for the device

    first = [take(step) for step in steps]
    began = time.monotonic()
    second = [take(step) for step in steps]
    seconds = time.monotonic() - began
    assert sum(second) < sum(first), f"the loss did not fall: {first}, then {second}"
    torch._foreach_copy_([parameter.data for parameter in trained], at_first)
    return seconds, first[0]


def free_memory() -> None:
    CURRENT.clear()
    gc.collect()
    torch.cuda.empty_cache()


def main(job: turns.Job) -> None:
    device, rows = job["device"], {name: read_rows(path) for name, path in job["rows"].items()}
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # a graph cannot be captured on the default one
    steps = {
        name: [step_of(own[start : start + EXAMPLES_A_STEP], device) for start in range(0, len(own), EXAMPLES_A_STEP)]
        for name, own in rows.items()
    }
    stub = load(job["stub"], device, fp8=job["fp8"])
    for own in steps.values():
        accumulate(Launched(stub), own[0]).item()
    del stub
    free_memory()

    turns.wait_for_turn()
    model = load(job["model"], device, fp8=job["fp8"])
    for name in rows:
        seconds, first_loss = train(model, steps[name], graphs=device == "cuda" and "short" in name)
        turns.tell(turns.Timing(name, tokens_in(rows[name]) / seconds, first_loss))
        free_memory()
    turns.leave()


if __name__ == "__main__":
    main(turns.read_job())
