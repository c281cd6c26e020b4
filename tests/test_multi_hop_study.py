"""The multi-hop study's runner, probes and tables, on a tiny model."""

import gzip
import json

import multi_hop_tables as tables
import multi_hop_trial
import pytest
from inputs import CORPUS, Inputs
from multi_hop_data import VALIDATION_COUNTS
from multi_hop_trial import MultiHopTrialRunner
from plan import MULTI_HOP, STUDY_DIRECTORY, Plan
from tiny import COLOURS, TINY_SETTINGS

from sarl.data.logs import write_jsonl
from sarl.methods import configure

PLAN = """
recipes.none = {{}}
common.model = "start/teacher-0"
[parts.start]
data = "multi_hop"
trials.teacher = {{ recipe = "none", steps = 1, teacher_steps = 1, method = "sarl-plus" }}
[parts.start.settings]
{settings}
model = "{model}"
probe = "depth"
min_searches = 2
[parts.revision]
data = "multi_hop"
settings = {{ method = "sarl", probe = "revision", question_limit = 3, {assessor_limits} }}
trials.start = {{ recipe = "none" }}
[parts.dev]
data = "multi_hop"
seeds = [1, 2]
dev_questions = 12
settings = {{}}
trials.grpo = {{ recipe = "none", method = "grpo", steps = 1, validation_size = 0, seeds = [1] }}
trials.fixed = {{ recipe = "none", method = "fixed_searches:FixedSearches", max_searches = 2 }}
"""


def write_data(directory, task):
    (directory / CORPUS).write_bytes(gzip.compress(task.corpus.read_bytes()))
    for dataset in VALIDATION_COUNTS:
        for split, count in (("train", 20), ("dev", 3)):
            rows = (
                {"question": f"{dataset} {split} box {n}?", "answers": COLOURS, "gold_ids": [n]}
                for n in range(count)
            )
            write_jsonl(directory / f"{dataset}-{split}.jsonl", rows)


def test_trials_resume_and_fill_the_tables(model, task, tmp_path, monkeypatch):
    write_data(tmp_path, task)
    settings = "\n".join(f"{key} = {json.dumps(value)}" for key, value in TINY_SETTINGS.items())
    limits = "constraint_tokens = 2, analysis_tokens = 2"
    text = PLAN.format(settings=settings, model=model, assessor_limits=limits)
    (tmp_path / "plan.toml").write_text(text)
    plan = Plan(tmp_path)
    inputs, probed_ids, probe = Inputs(plan, tmp_path, tmp_path), [], multi_hop_trial.probe_depths

    async def interrupt_probe(rollout, question, *arguments, **options):
        probed_ids.append(question.id)
        if len(probed_ids) == 5:
            raise RuntimeError
        return await probe(rollout, question, *arguments, **options)

    monkeypatch.setattr(multi_hop_trial, "PROBE_BATCH_SIZE", 4)
    monkeypatch.setattr(multi_hop_trial, "probe_depths", interrupt_probe)
    with pytest.raises(RuntimeError):
        MultiHopTrialRunner(plan.trials[0], inputs).complete()
    for trial in plan.trials:
        MultiHopTrialRunner(trial, inputs).complete()
    assert [probed_ids.count(question_id) for question_id in probed_ids[:5]] == [1, 1, 1, 1, 2]

    assert [trial.key for trial in plan.get_trials("dev")] == [
        "dev/grpo-1",
        "dev/fixed-1",
        "dev/fixed-2",
    ]
    assert plan.find_trial("dev/fixed-1").read_result()["searches"] == [2] * 12
    assert len(tables.format_systems_table(plan, "dev").splitlines()) == 4
    assert len(tables.format_stopping_table(plan, "start").splitlines()) == 6
    assert "| `start` | 3 |" in tables.format_revision_table(plan, "revision")


def test_auroc_counts_a_tie_as_half():
    assert tables.compute_auroc([(0.9, 1), (0.5, 1), (0.5, 0), (0.1, 0)]) == "0.88"


def test_planned_trials_have_valid_settings_and_own_every_committed_result():
    plan = Plan(STUDY_DIRECTORY / MULTI_HOP)
    runner_keys = {"probe", "min_searches", "question_limit", "preset"}
    for trial in plan.trials:
        model = trial.settings["model"]
        assert plan.find_trial(model) or model.startswith(("ibm-granite/", "HuggingFaceTB/"))
        configure(
            "cpu-lora", None, {k: trial.settings[k] for k in trial.settings.keys() - runner_keys}
        )
    expected = {plan.results_directory / f"{t.key}.json" for t in plan.trials if t.read_result()}
    assert set(plan.results_directory.rglob("*.json")) == expected
