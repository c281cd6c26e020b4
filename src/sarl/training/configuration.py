"""The settings of a new run or warm-up: defaults for its model, and what it inherits from it."""

import os
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

from sarl.api.defaults import read_explicit_settings, select_device_preset, select_model_preset
from sarl.config.defaults import apply_supervised_defaults, get_learning_rate_scale
from sarl.config.resolution import DEFAULT_PRESET, Config
from sarl.config.settings import JUDGE_OUTCOME, EpisodeSettings, Settings
from sarl.data.scoring import SCORES
from sarl.methods import (
    METHODS,
    configure,
    find_method,
    get_method_class,
    get_method_name,
    require_explorable,
)
from sarl.methods.base import InferenceOnlyMethod
from sarl.model import artifacts
from sarl.runs.model_source import ModelSource, find_model_source
from sarl.utils.errors import SarlError
from sarl.utils.logging import logger


@dataclass(frozen=True)
class TrainingConfiguration:
    settings: Settings
    source: ModelSource
    """The initial model. It must stay referenced until it is loaded and pinned."""
    description: str
    """One line that says where the settings came from."""


def resolve_training_configuration(
    preset: str | None, config: Config, overrides: Mapping[str, Any], is_warm_up: bool = False
) -> TrainingConfiguration:
    """Resolve the settings, in this order of precedence.

    `overrides`, `config`, `preset`, what the initial model stores, and the preset for its size
    or, without a model, for the device.
    """
    explicit = read_explicit_settings(config, overrides)
    default_preset, origin = preset, f"preset {preset}"
    source, stored, inherited = None, None, {}
    if isinstance(model := explicit.get("model"), str | os.PathLike):
        _require_weights(os.fspath(model))
        source = find_model_source(model)
        artifacts.require_same_base(source.run)
        overrides = {**overrides, "model": source.name}
        if not preset:
            default_preset, origin = select_model_preset(source.weights, explicit)
        stored = source.settings
    elif not preset:
        default_preset, origin = select_device_preset(explicit)
    if source and stored:
        inherited = _select_inherited_settings(stored, source.run is not None, explicit)
        method = {key: value for key, value in (inherited | explicit).items() if key == "method"}
        defaults = configure(default_preset, None, method).model_dump()
        settings = configure(preset, config, overrides, Settings(**defaults | inherited))
        origin = f"prompt and limits of {source.name}, and {origin}"
    else:
        settings = configure(default_preset, config, overrides)
    require_trainable(settings)
    given_keys = {*explicit, *inherited, *get_method_class(settings).defaults}
    if source and default_preset == DEFAULT_PRESET and not settings.lora_rank:
        settings = _scale_learning_rates(settings, source.weights, given_keys)
    if is_warm_up:
        settings = apply_supervised_defaults(settings, explicit)
    elif "teacher_steps" not in explicit:
        settings = _limit_teacher_steps(settings, is_trained=stored is not None)
    tuning = f"LoRA rank {settings.lora_rank}" if settings.lora_rank else "full fine-tuning"
    return TrainingConfiguration(
        settings,
        source or find_model_source(settings.model),
        f"Defaults: {origin}. Method {settings.method}, {tuning}, "
        f"learning_rate {settings.learning_rate:g}",
    )


def _scale_learning_rates(settings: Settings, weights: str, given_keys: Set[str]) -> Settings:
    config = artifacts.read_base_config(weights).get_text_config()
    scale = get_learning_rate_scale(config.model_type, config.vocab_size)
    keys = {"learning_rate", "teacher_learning_rate"} - given_keys
    return settings.model_copy(update={k: round(getattr(settings, k) * scale, 12) for k in keys})


def _limit_teacher_steps(settings: Settings, is_trained: bool) -> Settings:
    """The teacher knows only search and the built-in scores, and a trained model needs none."""
    step_count = settings.teacher_steps
    if is_trained or settings.tools or settings.outcome not in (*SCORES, JUDGE_OUTCOME):
        step_count = 0
    elif settings.steps:
        step_count = min(step_count, settings.steps // 2)
    return settings.model_copy(update={"teacher_steps": step_count})


def _select_inherited_settings(
    stored: Settings, is_run: bool, explicit: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the part of `stored` to continue with. It never names code that must be imported."""
    values = stored.dump_inference_settings()
    inherited = {key: value for key, value in values.items() if key in stored.model_fields_set}
    for key, built_in in (("method", METHODS), ("outcome", SCORES), ("tools", [""])):
        if inherited.get(key, "") not in built_in and key not in explicit:
            name = inherited.pop(key)
            logger.warning(f"the model's {key} {name!r} is not imported; name it with --{key}.")
    method, methods = explicit.get("method", inherited.get("method")), []
    if method:
        methods.append(find_method(method) if isinstance(method, str) else method)
        method = method if isinstance(method, str) else get_method_name(method)
    if method != stored.method:
        # Keep the episode settings, except those that either method sets for itself.
        methods += [METHODS[stored.method]] if stored.method in METHODS else []
        keys = set(EpisodeSettings.model_fields).difference(*(m.defaults for m in methods))
        inherited = {key: value for key, value in inherited.items() if key in keys}
    if is_run or stored.lora_rank:
        inherited["lora_rank"] = stored.lora_rank
    # The preset's rate suits the preset's rank. A warm-up's rate is for supervised training.
    same_rank = explicit.get("lora_rank", stored.lora_rank) == stored.lora_rank
    if is_run and same_rank and method == stored.method:
        inherited["learning_rate"] = stored.learning_rate
    return inherited


def require_trainable(settings: Settings) -> None:
    _require_weights(settings.model)
    if issubclass(get_method_class(settings), InferenceOnlyMethod):
        raise SarlError(f"{settings.method} is not trained; use it with `sarl eval` or `sarl ask`")
    require_explorable(settings)
    if settings.outcome == JUDGE_OUTCOME and not settings.judge:
        raise SarlError("--outcome judge needs --judge, the judge's model")
    if settings.outcome != JUDGE_OUTCOME and (settings.judge or settings.judge_endpoint):
        raise SarlError(
            f"--judge and --judge-endpoint need --outcome judge, not {settings.outcome}"
        )


def _require_weights(model: str) -> None:
    if "://" in model:
        raise SarlError("an endpoint gives only text, so it cannot be trained")
