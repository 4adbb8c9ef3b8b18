"""TRL's SFTTrainer, taking a whole step as one batch. What happens between steps is the `Loop`'s."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from ftrun.settings import Settings

SGD_MOMENTUM = 0.9


class Loop(Protocol):
    def begin(self) -> int:
        """The engine is ready. Returns the number of steps already taken."""

    def steps(self) -> Iterator[Any]:
        """The steps to take; it ends early to stop the run."""

    def take(self, step: Any) -> torch.Tensor:
        """Forward and backward. Returns this rank's loss."""

    def finish_step(self, grad_norm: float) -> None:
        """The optimizer has stepped."""


@dataclass
class StepLoader:
    loop: Loop
    total_steps: int

    def __len__(self) -> int:
        return self.total_steps

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return ({"step": step} for step in self.loop.steps())


@dataclass
class Begin(TrainerCallback):
    loop: Loop

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.global_step = self.loop.begin()


class StepTrainer(SFTTrainer):
    def __init__(self, model: Any, arguments: SFTConfig, tokenizer: Any, settings: Settings, loop: Loop) -> None:
        self.loop, self.track_every = loop, max(1, int(float(settings.trainer.get("logging_steps", 1))))
        adam = {"betas": (arguments.adam_beta1, arguments.adam_beta2), "eps": arguments.adam_epsilon, "fused": True}
        optimizers = {"adamw": (torch.optim.AdamW, adam), "sgd": (torch.optim.SGD, {"momentum": SGD_MOMENTUM})}
        kind, options = optimizers[settings.optimizer]
        super().__init__(
            model=model,
            args=arguments,
            processing_class=tokenizer,
            # TRL insists on a dataset and a collator; the examples come from the loop.
            train_dataset=Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]}),
            data_collator=list,
            optimizer_cls_and_kwargs=(kind, options | {"lr": arguments.learning_rate}),
            callbacks=[Begin(loop)],
        )
        self.remove_callback(PrinterCallback)
        self.accelerator.ddp_handler.gradient_as_bucket_view = True

    def _send_telemetry(self) -> None:
        """ftrun reports nothing to anyone."""

    def get_train_dataloader(self) -> Any:
        return StepLoader(self.loop, self.args.max_steps)

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        with self.maybe_activation_offload_context:
            return self.loop.take(inputs["step"])

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        # The Trainer's closing summary would describe only this start, and has no "loss".
        if "loss" in logs:
            self.loop.finish_step(float(logs.get("grad_norm", "nan")))

    def track(self, values: dict[str, float], step: int, epoch: float) -> None:
        """Hand values to the trackers that `report_to` switched on."""
        self.control.should_log = False
        if "loss" not in values or step % self.track_every == 0:
            self.state.global_step, self.state.epoch = step, epoch
            super().log(dict(values))
            self.state.log_history.clear()
