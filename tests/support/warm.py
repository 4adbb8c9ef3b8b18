"""What the fork server does once, so that no rank has to. Nothing here may start a thread or open a device."""

import gc
from importlib import import_module

from ftrun.settings.flags import collect_garbage_seldom

AT_THE_START = ["ftrun.worker", "ftrun.job.arrival", "ftrun.training.session", "ftrun.engines.zero", "support.runs"]
ON_THE_WAY = ["ftrun.job.finishing", "ftrun.evaluation.after_training", "ftrun.export.gguf.trial", "ftrun.storage.s3"]
ON_THE_WAY += ["numpy.ma", "pydantic.dataclasses", "peft.tuners.lora.bnb", "peft.utils.transformers_weight_conversion"]
ON_THE_WAY += ["transformers.models.llama.modeling_llama"]

collect_garbage_seldom()
for name in AT_THE_START + ON_THE_WAY:
    import_module(name)
# Each compiles something large, and keeps it.
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
import_module("ftrun.report").template()
gc.freeze()  # as the worker does after its imports; DeepSpeed collects many times as it starts
