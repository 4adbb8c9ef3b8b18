"""Which class of transformers trains a model, and which one serves it.

A multimodal model's config.json names a wrapper around the language model, and servers build that. Where the
language model has a class of its own, training takes that one, and leaves the towers in their files.
"""

from copy import deepcopy
from typing import Any

from ftrun.settings import Settings


def is_causal_lm(config: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    return own_code or config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def wrapper_name(config: Any) -> str | None:
    """The class that serves the model, if `AutoModelForCausalLM` does not build it."""
    from transformers.models.auto import modeling_auto as auto

    wrapper = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    if not is_causal_lm(config):
        return wrapper
    another = wrapper != auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type, wrapper)
    return wrapper if another and wrapper in (config.architectures or ()) else None


def auto_class(config: Any, *, served: bool = False) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    wrapped = wrapper_name(config) and (served or not is_causal_lm(config))
    return AutoModelForImageTextToText if wrapped else AutoModelForCausalLM


def build_skeleton(config: Any, settings: Settings, *, served: bool = False) -> Any:
    """The model on the meta device, which holds no weights."""
    import torch

    with torch.device("meta"):
        loader = auto_class(config, served=served)
        return loader.from_config(deepcopy(config), trust_remote_code=settings.trust_remote_code)
