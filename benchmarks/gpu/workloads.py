"""The workloads that are timed, and generated rows, as tokens. It imports nothing of ftrun's, as the peers use it."""

import json
import math
import random
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import Literal

Row = dict[str, list[int]]

EXAMPLES_A_STEP, LONGEST, NO_TARGET = 16, 2048, -100
LORA_RANK, LORA_ALPHA, LORA_DROPOUT, LEARNING_RATE = 16, 32, 0.05, 2e-4
SPECIAL_TOKENS = ("<|pad|>", "<|im_start|>", "<|im_end|>")
END_OF_TURN = SPECIAL_TOKENS.index("<|im_end|>")
SHORT_MEAN, SHORT_SPREAD = 140, 0.8
TURN_LENGTH, PROMPT_SHARE = 190, 0.4


@dataclass(frozen=True)
class Workload:
    shape: Literal["8b", "0.6b", "experts", "hybrid"]
    rows: Literal["chat", "short"]
    steps: int  # every trainer takes them twice, and the second time counts
    variant: Literal["", "fp8", "qlora", "full"] = ""

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.shape, self.rows, self.variant)))

    @property
    def dense(self) -> bool:
        return self.shape in ("8b", "0.6b")


# The most telling first. Each has steps for a second or more.
WORKLOADS = (
    Workload("8b", "chat", 3),
    Workload("8b", "short", 12),
    Workload("0.6b", "short", 32),
    Workload("0.6b", "chat", 6),
    Workload("8b", "chat", 3, "fp8"),
    Workload("8b", "chat", 3, "qlora"),
    Workload("8b", "short", 12, "fp8"),
    Workload("experts", "chat", 3),
    Workload("hybrid", "chat", 3),
    Workload("experts", "chat", 3, "qlora"),
    Workload("0.6b", "chat", 2, "full"),
)


def length_at(kind: str, quantile: float) -> int:
    """Chat rows are spread evenly, about a mean of 1,200. Short ones are log-normal, which gives the long tail."""
    if kind == "chat":
        return min(LONGEST, int(100 + 2300 * quantile))
    logarithm = NormalDist(math.log(SHORT_MEAN) - SHORT_SPREAD**2 / 2, SHORT_SPREAD).inv_cdf(quantile)
    return min(LONGEST, round(math.exp(logarithm)))


def timed_rows(kind: str, steps: int, vocabulary: int, shrink: int = 1) -> list[Row]:
    """Lengths at even quantiles, so that a few steps are like many. No prefix is shared: only ftrun would gain."""
    chance, count = random.Random(0), steps * EXAMPLES_A_STEP
    lengths = [max(4, length_at(kind, (index + 0.5) / count) // shrink) for index in range(count)]
    chance.shuffle(lengths)
    rows = []
    for length in lengths:
        tokens = chance.choices(range(len(SPECIAL_TOKENS), vocabulary), k=length)
        turn = math.ceil(length / math.ceil(length / TURN_LENGTH)) if kind == "chat" else length
        labels = [token if place % turn >= PROMPT_SHARE * turn else NO_TARGET for place, token in enumerate(tokens)]
        rows.append({"input_ids": tokens, "labels": labels})
    return rows


def learnable_rows(count: int, vocabulary: int) -> list[Row]:
    """A shared system prompt, and answers from a few words, so that the loss falls a long way in a few steps."""
    chance, words = random.Random(0), range(len(SPECIAL_TOKENS), vocabulary)
    system, rows = chance.choices(words, k=12), []
    for _ in range(count):
        prompt = system + chance.choices(words, k=chance.randint(2, 20))
        answer = [*chance.choices(words[:8], k=chance.choice([3, 8, 20, 70])), END_OF_TURN]
        rows.append({"input_ids": prompt + answer, "labels": [NO_TARGET] * len(prompt) + answer})
    return rows


def learnable_pairs(count: int) -> list[dict[str, str]]:
    """In the words of the tiny models' tokenizer. Chosen and rejected replies each have a few of their own."""
    chance = random.Random(0)

    def text(first: int, last: int) -> str:
        return " ".join(f"w{chance.randrange(first, last)}" for _ in range(chance.choice([3, 8, 20])))

    return [{"instruction": text(30, 500), "chosen": text(10, 18), "rejected": text(20, 28)} for _ in range(count)]


def write_rows(path: Path, rows: list[Row] | list[dict[str, str]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_rows(path: str) -> list[Row]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def tokens_in(rows: list[Row]) -> int:
    return sum(len(row["input_ids"]) for row in rows)
