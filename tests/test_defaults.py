"""Defaults that follow from the model's size, the device, and what the model stores."""

import json
import shutil

import pytest
from tiny import TINY_SETTINGS
from transformers import LlamaConfig, Qwen2Config

import sarl
from sarl.api.spec import AgentSpec
from sarl.training.configuration import resolve_training_configuration


def resolve(model, preset=None, config=None, **overrides):
    return resolve_training_configuration(preset, config, {"model": model, **overrides}).settings


@pytest.mark.parametrize(
    ("layer_count", "device", "preset", "lora_rank", "learning_rate"),
    [
        (2, "cuda", "cpu", 0, 7e-6),
        (24, "cuda", "cpu-lora", 16, 1e-4),
        (96, "cuda", "gpu", 16, 1e-5),
        (96, "cpu", "cpu-lora", 16, 1e-4),
    ],
)
def test_preset_follows_model_size_and_device(
    task, tmp_path, capsys, layer_count, device, preset, lora_rank, learning_rate
):
    # With 24 layers this is Qwen2.5-0.5B.
    shape = {"hidden_size": 896, "intermediate_size": 4864, "tie_word_embeddings": True}
    shape |= {"num_attention_heads": 14, "num_key_value_heads": 2}
    Qwen2Config(num_hidden_layers=layer_count, **shape).save_pretrained(tmp_path)
    settings = sarl.dry_run(task.questions, task.index, model=str(tmp_path), device=device).settings
    assert (settings.lora_rank, settings.learning_rate) == (lora_rank, learning_rate)
    assert f"preset {preset}, chosen for" in capsys.readouterr().err
    inference_settings = AgentSpec(tmp_path, task.index, device=device).settings
    assert inference_settings.dump_inference_settings() == settings.dump_inference_settings()
    assert resolve(tmp_path, "cpu", device=device).lora_rank == 0


@pytest.mark.parametrize(
    ("vocab_size", "options", "learning_rate"),
    [
        (49_152, {}, 7e-5),  # SmolLM2
        (32_000, {}, 7e-6),
        (32_000, {"preset": "cpu", "method": "sarl"}, 2.5e-6),
        (32_000, {"learning_rate": 7e-5}, 7e-5),
        (32_000, {"lora_rank": 4}, 7e-5),
        (32_000, {"preset": "none"}, 1e-6),
    ],
)
def test_default_learning_rate_is_lower_for_other_models_than_smollm2(
    tmp_path, vocab_size, options, learning_rate
):
    LlamaConfig(num_hidden_layers=1, hidden_size=64, vocab_size=vocab_size).save_pretrained(
        tmp_path
    )
    assert resolve(tmp_path, **options).learning_rate == learning_rate


def test_new_run_inherits_from_run_and_export(run, tmp_path):
    expected = run.settings.dump_inference_settings()
    for source in (run, run.checkpoints[-1], sarl.export(run, tmp_path / "export")):
        settings = resolve(source)
        assert settings.dump_inference_settings() == expected
        assert (settings.steps, settings.validate_every) == (None, 50)
    assert resolve(run).learning_rate == TINY_SETTINGS["learning_rate"]


def test_flags_config_and_preset_override_inherited_settings(run, tmp_path):
    (config := tmp_path / "config.toml").write_text("max_turns = 9\n")
    settings = resolve(run, "gpu", config, answer_tokens=7)
    assert (settings.lora_rank, settings.max_turns, settings.answer_tokens) == (16, 9, 7)
    assert settings.instructions == TINY_SETTINGS["instructions"]
    settings = resolve(run, method="search-r1")
    assert (settings.kl_weight, settings.answer_tokens) == (0.001, TINY_SETTINGS["answer_tokens"])


def test_code_that_run_names_is_not_imported(run, tmp_path, capsys):
    manifest_path = shutil.copytree(run.path, tmp_path / "run") / "run.json"
    manifest = json.loads(manifest_path.read_text())
    manifest["settings"] |= {"method": "absent:Method", "outcome": "absent:score"}
    manifest_path.write_text(json.dumps(manifest))
    settings = resolve(tmp_path / "run")
    assert (settings.method, settings.outcome) == ("sarl-plus", "f1")
    assert settings.instructions == TINY_SETTINGS["instructions"]
    assert "name it with --method" in capsys.readouterr().err
