"""How far a run has come. Every rank holds the same, and it travels in each checkpoint."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    history: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    starts: list[dict[str, Any]] = field(default_factory=list)
    replies_before: list[dict[str, str]] = field(default_factory=list)

    @property
    def step(self) -> int:
        return len(self.history)

    @property
    def samples(self) -> list[dict[str, str]]:
        """The replies so far, as run.json has them."""
        return [
            {key: one[key] for key in ("prompt", "expected")} | {"before": one["reply"]} for one in self.replies_before
        ]

    @property
    def best_step(self) -> int | None:
        trained = [line for line in self.evaluations if line["step"]]
        return min(trained, key=lambda line: line["loss"])["step"] if trained else None

    def is_finished(self, total_steps: int, patience: int | None) -> bool:
        return self.step >= total_steps or self.stalled(patience)

    def stalled(self, patience: int | None) -> bool:
        """Whether the last `patience` evaluations all failed to beat the best."""
        best = self.best_step
        return bool(patience and best and sum(line["step"] > best for line in self.evaluations) >= patience)
