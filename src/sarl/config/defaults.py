"""The defaults that depend on the model, the device and the training stage."""

from collections.abc import Mapping
from typing import Any

from sarl.config.resolution import DEFAULT_PRESET
from sarl.config.settings import Settings

CPU_LORA_PRESET, GPU_PRESET = "cpu-lora", "gpu"
MAX_FULL_FINE_TUNE_PARAMETERS = 200_000_000
# Includes Qwen2.5-0.5B (494 million) and excludes Qwen3-0.6B (596 million).
MAX_SMALL_MODEL_PARAMETERS = 550_000_000
# The model of the `gpu` preset is estimated to need 18 GB.
MIN_GPU_PRESET_BYTES = 20_000_000_000
# The setting `momentum` is for on-policy steps, where a high value can make the policy oscillate.
TEACHER_MOMENTUM = 0.9
# Its `model_type` and `vocab_size`.
_SMOLLM2 = ("llama", 49_152)


def select_preset(parameter_count: int, has_gpu: bool) -> str:
    """Return the full fine-tuning preset for a small model, and a LoRA preset for a larger one."""
    if parameter_count <= MAX_FULL_FINE_TUNE_PARAMETERS:
        return DEFAULT_PRESET
    is_large = parameter_count > MAX_SMALL_MODEL_PARAMETERS
    return GPU_PRESET if has_gpu and is_large else CPU_LORA_PRESET


def get_learning_rate_scale(model_type: str, vocab_size: int) -> float:
    """Return the factor on the `cpu` preset's learning rates, which were tuned on SmolLM2.

    Adam's step size does not depend on a weight's size. SmolLM2's weights have an RMS of 0.18,
    and Granite 4's and SmolLM3's of 0.02.
    """
    return 1.0 if (model_type, vocab_size) == _SMOLLM2 else 0.1


def apply_supervised_defaults(settings: Settings, explicit: Mapping[str, Any]) -> Settings:
    """All steps of a warm-up are supervised, so they default to the teacher steps' optimizer."""
    defaults = {"learning_rate": settings.teacher_learning_rate, "momentum": TEACHER_MOMENTUM}
    values = {key: value for key, value in defaults.items() if key not in explicit}
    return settings.model_copy(update=values | {"teacher_steps": 0})
