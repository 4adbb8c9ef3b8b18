"""The objective's loss over all held-out examples, each counted once."""

import math

import numpy as np

from ftrun.data import Examples
from ftrun.training.passes import Passes

EXAMPLES_A_RANK = 64  # collated at a time
LARGEST_EXPONENT = 700


def held_out_loss(passes: Passes, examples: Examples) -> dict[str, float]:
    ranks, everything = passes.engine.mesh.data_parallel, np.arange(len(examples))
    size = EXAMPLES_A_RANK * ranks.size
    parts = (passes.local_step(examples, everything[start : start + size]) for start in everything[::size])
    loss = ranks.sum(sum(map(passes.forward_only, parts)))[0] / passes.objective.divisor(examples, everything)
    return {"loss": loss, "perplexity": math.exp(min(loss, LARGEST_EXPONENT))}
