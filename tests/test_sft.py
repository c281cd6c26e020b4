"""Supervised warm-up."""

import asyncio
import json
import shutil
import signal

import pytest
from scripted import QUESTION, RIGHT, TOKENIZER, FakeRetriever, ScriptedEpisode
from tiny import TINY_SETTINGS

import sarl
from sarl.data.logs import write_jsonl
from sarl.data.questions import read_questions
from sarl.methods import configure
from sarl.runs.model_source import find_model_source
from sarl.runs.trained_questions import get_question_key, read_trained_question_keys
from sarl.training.demonstrations import read_demonstrations
from sarl.training.interrupts import TrainingInterrupt
from sarl.training.optimizer import Optimizer
from sarl.training.replay import replay_demonstration
from sarl.utils.errors import SarlError

THOUGHT, SEARCH = "<think> I should look. </think>", "<search> Hanoi, its river </search>"
RESULT = "<information>\nHanoi: A city.\nHanoi: A city.\n</information>"


def parse_trajectories(tmp_path, *trajectories):
    rows = [{"question": QUESTION.question, "trajectory": text} for text in trajectories]
    write_jsonl(tmp_path / "trajectories.jsonl", rows)
    return read_demonstrations(tmp_path / "trajectories.jsonl")


def replay(episodes, **overrides):
    settings = configure("none", None, overrides)
    sequences = [asyncio.run(replay_demonstration(e, settings, TOKENIZER)) for e in episodes]
    return [row.sequence for rows in sequences for row in rows]


def test_replay_produces_same_tokens_as_method_loop(tmp_path):
    options = {"method": "rag-r1", "mode": "free"}
    [row] = replay(parse_trajectories(tmp_path, THOUGHT + SEARCH + RESULT + RIGHT), **options)
    turn = f"{THOUGHT}\n{SEARCH}"
    assert (
        row.tokens
        == ScriptedEpisode(turn, RIGHT, retriever=FakeRetriever("A city."), **options).tokens
    )
    assert TOKENIZER.decode([row.tokens[target.position] for target in row.targets]) == turn + RIGHT


def test_replay_omits_disabled_thoughts_and_skips_overlong_demonstrations(tmp_path):
    episodes = parse_trajectories(tmp_path, THOUGHT + RIGHT, (SEARCH + RESULT) * 3 + RIGHT)
    [row] = replay(episodes, think_tokens=0, max_turns=3)
    assert TOKENIZER.decode([row.tokens[target.position] for target in row.targets]) == RIGHT


def test_action_choice_is_masked_without_teach_stopping(tmp_path):
    episodes = parse_trajectories(tmp_path, THOUGHT + SEARCH + RESULT + THOUGHT + RIGHT)
    [row], [unmasked] = replay(episodes, teach_stopping=False), replay(episodes)
    assert row.tokens == unmasked.tokens
    supervised_text = TOKENIZER.decode([row.tokens[target.position] for target in row.targets])
    assert supervised_text == " Hanoi, its river </search> Red River </answer>"


@pytest.mark.parametrize(
    ("trajectory", "cause"),
    [
        (SEARCH + RESULT, "searches and then one answer"),
        (SEARCH + RIGHT, "needs its <information>"),
        (f"{RIGHT}<search> open", "text outside its tags"),
    ],
)
def test_invalid_trajectory_error_names_line(tmp_path, trajectory, cause):
    with pytest.raises(SarlError, match=f"trajectories.jsonl, line 2: .*{cause}"):
        parse_trajectories(tmp_path, RIGHT, trajectory)


def test_run_source_gives_only_correct_episodes(train, tmp_path):
    run = train(out=tmp_path, steps=3, group_size=48, answer_tokens=1)
    episodes = read_demonstrations(run)
    right = {row["question"] for row in run.read("episodes") if row["outcomes"][:1] == [1]}
    assert {episode.question for episode in episodes} == right
    assert all(
        episode.answers in ([c] for c in run.read("episodes")[0]["answers"]) for episode in episodes
    )


def test_world_source_gives_gold_chains(tmp_path):
    world = sarl.write_world(tmp_path)
    rows = map(json.loads, (world / "train.jsonl").read_text().splitlines())
    for row, episode in zip(rows, read_demonstrations(world), strict=True):
        assert [turn.passages[0].id for turn in episode.searches] == row["gold_ids"]
        assert episode.answers == row["answers"]


def test_warmup_teaches_random_model_the_tags(model, train, task, tmp_path):
    rows = (
        {
            "question": f"Which colour is box {n}?",
            "trajectory": "<search> box </search><information>Box 0: It is red.</information>"
            "<answer> red </answer>",
        }
        for n in range(40)
    )
    write_jsonl(tmp_path / "trajectories.jsonl", rows)
    options = TINY_SETTINGS | {"method": "rag-r1", "mode": "free", "turn_tokens": 24}
    learning = {"model": model, "steps": 120, "learning_rate": 0.02, "train_embeddings": True}
    warm = sarl.warm_up(tmp_path / "trajectories.jsonl", tmp_path / "warm", **options | learning)
    before, after = (
        sarl.evaluate(start, task.questions, task.index, limit=5, **options)
        for start in (model, warm)
    )
    assert (before["em"], after["em"], after["searches"]) == (0, 1, 1)
    run = train(out=tmp_path / "run", model=str(warm), steps=1, **options)
    assert run.read("metrics")[0]["answered"] > 0.5


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A world with only its first 20 training questions."""
    directory = sarl.write_world(tmp_path_factory.mktemp("world"))
    questions = read_questions(directory / "train.jsonl")[:20]
    write_jsonl(directory / "train.jsonl", [question.to_row() for question in questions])
    return directory


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("failure", [TrainingInterrupt, MemoryError])
def test_interrupted_warmup_resumes_to_same_weights(
    model, world, tmp_path, monkeypatch, lora_rank, failure
):
    def warm_up(name, **changes):
        options = TINY_SETTINGS | {
            "model": model,
            "steps": 4,
            "lora_rank": lora_rank,
            "passage_tokens": 8,
        }
        # A signal saves by itself. A crash depends on the periodic checkpoint.
        options["save_minutes"] = 60 if failure is TrainingInterrupt else 0
        return sarl.warm_up(world, tmp_path / name, **options | changes)

    def fail_in_step_two_or_three(self, step):
        steps.append(step)
        if steps == [1, 2] and failure is TrainingInterrupt:
            signal.raise_signal(signal.SIGTERM)
        if steps == [1, 2, 3] and failure is MemoryError:
            raise MemoryError
        return update(self, step)

    expected, update, steps = warm_up("uninterrupted"), Optimizer.update, []
    monkeypatch.setattr(Optimizer, "update", fail_in_step_two_or_three)
    with pytest.raises(failure):
        warm_up("resumed")
    with pytest.raises(SarlError, match=r"cannot resume .* with seed = 1"):
        warm_up("resumed", seed=1)
    resumed = warm_up("resumed")
    assert (steps.count(2), steps[-1]) == (1, 4)
    assert {file.name for file in resumed.iterdir()} == {file.name for file in expected.iterdir()}
    for file in (*expected.glob("*.safetensors"), expected / "trained_questions.json"):
        assert (resumed / file.name).read_bytes() == file.read_bytes()


def test_unwritable_output_fails_before_training(model, world, tmp_path, capsys):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        sarl.warm_up(world, tmp_path / "file/out", model=model)
    assert "loss" not in capsys.readouterr().err


def test_train_never_validates_on_warmup_questions(model, world, tmp_path, capsys):
    index = sarl.build_index(world / "corpus.jsonl", tmp_path / "index")
    options = TINY_SETTINGS | {
        "model": model,
        "passage_tokens": 8,
        "teach_stopping": False,
        "max_turns": 12,
    }
    warm = sarl.warm_up(world, tmp_path / "warm", **options | {"validation_size": 3})
    trained_keys = read_trained_question_keys(find_model_source(warm))
    questions = read_questions(world / "train.jsonl")
    keys = sorted(get_question_key(question.prompt_text) for question in questions)
    assert trained_keys == set(keys[3:])
    small = {"max_turns": 2, "steps": 1, "questions_per_step": 1, "group_size": 2}
    run = sarl.train(world / "train.jsonl", index, tmp_path / "run", model=warm, **small)
    assert "validation has 3 questions instead of 4" in capsys.readouterr().err
    validated = sarl.resume(run, steps=2).read("validation_episodes")
    assert {get_question_key(row["question"]) for row in validated} == set(keys[:3])
    assert read_trained_question_keys(find_model_source(run)) == trained_keys
    assert (run.settings.instructions, run.settings.teach_stopping) == ("Search.", True)


def test_lora_warmup_of_run_survives_move_and_removal_of_run(run, world, task, tmp_path):
    parent = shutil.copytree(run.path, tmp_path / "run")
    sarl.warm_up(world, tmp_path / "warm", model=parent, lora_rank=2, steps=1, passage_tokens=8)
    shutil.rmtree(parent)
    moved = (tmp_path / "warm").rename(tmp_path / "moved")
    assert sarl.Agent.load(moved, task.index).ask("Which colour is box 3?").turns
    assert sarl.dry_run(task.questions, task.index, model=moved).settings.lora_rank == 2
