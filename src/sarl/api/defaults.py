"""Choose the preset from the model's size and the device."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from sarl.config.defaults import CPU_LORA_PRESET, GPU_PRESET, MIN_GPU_PRESET_BYTES, select_preset
from sarl.config.resolution import Config
from sarl.model import artifacts
from sarl.model.size import count_model_parameters
from sarl.utils.toml import read_toml


def read_explicit_settings(config: Config, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the unvalidated values that the user set, in the file `config` or in `overrides`."""
    return {**(read_toml(Path(config)) if config else {}), **overrides}


def select_model_preset(model: str, explicit: Mapping[str, Any]) -> tuple[str, str]:
    """Return the default preset for `model`, and a description of that choice."""
    parameter_count = count_model_parameters(artifacts.read_base_config(model))
    has_gpu = _uses_gpu(explicit)
    preset = select_preset(parameter_count, has_gpu)
    size = f"{parameter_count / 1e6:,.0f}M parameters on a {'GPU' if has_gpu else 'CPU'}"
    return preset, f"preset {preset}, chosen for {size}"


def select_device_preset(explicit: Mapping[str, Any]) -> tuple[str, str]:
    """Return the preset whose model suits the device, and a description of that choice."""
    preset, device = CPU_LORA_PRESET, "a CPU"
    if _uses_gpu(explicit):
        preset, device = GPU_PRESET, "a GPU"
        # A dry run or a Ray driver may have no GPU of its own.
        if torch.cuda.is_available() and _get_gpu_bytes() < MIN_GPU_PRESET_BYTES:
            preset, device = CPU_LORA_PRESET, "a small GPU"
    return preset, f"preset {preset}, chosen for {device}"


def _get_gpu_bytes() -> int:
    return int(torch.cuda.get_device_properties(0).total_memory)


def _uses_gpu(explicit: Mapping[str, Any]) -> bool:
    device = str(explicit.get("device", "auto"))
    return torch.cuda.is_available() if device == "auto" else device.startswith("cuda")
