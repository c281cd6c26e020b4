"""Export a run as a plain Hugging Face directory: merged weights, prompt and model card."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from jinja2 import Template

from sarl.agent.loop import Rollout
from sarl.agent.protocol import TAG_START
from sarl.agent.renderers.base import Renderer
from sarl.agent.renderers.tool_calls import ToolCallRenderer
from sarl.agent.tokenizer import HuggingFaceTokenizer, Tokenizer
from sarl.config.settings import Settings
from sarl.methods import configure, load_method
from sarl.methods.base import Method
from sarl.model import architecture, artifacts, loading
from sarl.model_export.response_template import build_response_template
from sarl.runs.model_source import EXPORT_FORMAT, EXPORT_MANIFEST, find_model_source
from sarl.utils.atomic_io import create_directory_atomically
from sarl.utils.errors import SarlError
from sarl.utils.manifest import write_manifest

_STANDALONE_FILES = {"tags": "standalone.py", "tools": "standalone_client.py"}


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    last: bool = False,
    method: str | type[Method] | None = None,
    tools: str | Sequence[Callable[..., Any]] | None = None,
) -> Path:
    """Write the new directory `out`. Its weights are fp32, since bf16 would lose small updates."""
    source = find_model_source(run, last)
    if not source.run:
        raise SarlError(f"{run} is not a run")
    overrides = {name: value for name, value in {"method": method, "tools": tools}.items() if value}
    settings = configure(None, None, overrides, source.run.settings)
    loaded_method = load_method(settings)
    artifacts.require_same_base(source.run)
    with create_directory_atomically(Path(out)) as staging:
        hf_tokenizer, tokenizer = _save_merged_model(source.weights, staging)
        renderer = loaded_method.rollout_class.get_renderer(tokenizer, settings)
        if isinstance(renderer, ToolCallRenderer) and not hf_tokenizer.response_template:
            hf_tokenizer.response_template = build_response_template(renderer)
        hf_tokenizer.save_pretrained(staging)
        fields = _build_agent_manifest(loaded_method.rollout_class, renderer, settings)
        write_manifest(staging / EXPORT_MANIFEST, EXPORT_FORMAT, fields)
        card = Template(_read_resource("card.md"), trim_blocks=True).render(
            settings=settings,
            # A local path is private.
            base=None if Path(settings.model).is_absolute() else settings.model,
            weights=source.note,
            standalone_code=loaded_method.uses_default_loop
            and _read_resource(_STANDALONE_FILES[settings.format]),
        )
        (staging / "README.md").write_text(card, encoding="utf-8")
    return Path(out)


def _read_resource(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _save_merged_model(weights: str, directory: Path) -> tuple[Any, Tokenizer]:
    """Return the model's `transformers` tokenizer, which is not saved yet, and sarl's wrapper."""
    base = artifacts.get_adapter_base(weights)
    model_directory = artifacts.locate_model(base or weights)
    model: Any = loading.read_model(weights, model_directory, torch.float32)
    hf_tokenizer = loading.read_tokenizer(weights, model_directory)
    if base:
        model = loading.load_adapter(model, weights, None).merge_and_unload()
    model.save_pretrained(directory)
    if architecture.find_text_model(model).is_multimodal:
        loading.copy_processor_files(model_directory, directory)
    end_token_ids = loading.get_end_token_ids(model, hf_tokenizer)
    return hf_tokenizer, HuggingFaceTokenizer(
        hf_tokenizer, end_token_ids, architecture.get_max_positions(model.config)
    )


def _build_agent_manifest(
    rollout_class: type[Rollout], renderer: Renderer, settings: Settings
) -> dict[str, Any]:
    fields: dict[str, Any] = {"settings": settings.dump_inference_settings()}
    if isinstance(renderer, ToolCallRenderer):
        instructions = rollout_class.build_instructions(settings)
        messages = renderer.build_messages(instructions, rollout_class.build_examples(settings))
        return fields | {
            "messages": [*map(_format_openai_message, messages)],
            "tools": renderer.schemas,
        }
    closing_tags = renderer.get_stop_strings([*renderer.tools, "answer"])
    return fields | {
        "prompt": rollout_class.build_prompt(renderer.tokenizer, settings),
        "frames": asdict(renderer.delimiters),
        "native_thought": renderer.has_native_thoughts
        and [renderer.thought_opening, renderer.thought_closing],
        "stop": ["</", "\n"] if settings.mode == "guided" else closing_tags,
        "end_ids": sorted(renderer.tokenizer.end_ids),
        "hint": rollout_class.hint,
        "escaped": TAG_START.pattern,
    }


def _format_openai_message(message: dict[str, Any]) -> dict[str, Any]:
    """The OpenAI API takes a call's arguments as a JSON string, and a chat template as a dict."""
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return message
