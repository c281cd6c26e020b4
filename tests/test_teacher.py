"""The hindsight teacher: its demonstrations, its labels, and training on both."""

import asyncio
from dataclasses import replace

import pytest
from safetensors.torch import load_file
from scripted import TOKENIZER, ScriptedEpisode
from tiny import TINY_SETTINGS, make_tokenizer

import sarl
from sarl.agent.tokenizer import HuggingFaceTokenizer
from sarl.cli import main
from sarl.data.logs import write_jsonl
from sarl.data.types import Question
from sarl.methods import configure
from sarl.methods import teacher as teacher_module
from sarl.methods.phrases import find_names
from sarl.methods.sarl_plus import ANSWER, COMPLETE, INCOMPLETE, SEARCH
from sarl.methods.teacher import Teacher
from sarl.runs.model_source import find_model_source
from sarl.runs.trained_questions import get_question_key, read_trained_question_keys
from sarl.training import teacher_sequences
from sarl.training.configuration import resolve_training_configuration
from sarl.training.teacher_sequences import build_teacher_sequences
from sarl.utils.errors import SarlError

PASSAGES = {
    "film": ("Blue Harbor (film)", "A film shot in Lisbon by Ada Quill."),
    "director": ("Ada Quill (director)", "She was born at Tromso."),
    "city": ("Lisbon", "A capital."),
    "novel": ("Red Meadow", "A novel."),
    "author": ("Ivo Stern", "He lived at Graz."),
}
QUESTION = Question("q", "Birthplace of Blue Harbor's maker?", ("Tromso",), ("film", "director"))
OPTIONS = {
    "method": "sarl-plus",
    "mode": "guided",
    "think_tokens": 0,
    "query_tokens": 64,
    "search_first": True,
    "top_k": 1,
    "repeat_passages": False,
    "examples": [],
}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    directory = tmp_path_factory.mktemp("films")
    rows = [{"id": key, "title": title, "text": text} for key, (title, text) in PASSAGES.items()]
    write_jsonl(directory / "corpus.jsonl", rows)
    return sarl.build_index(directory / "corpus.jsonl", directory / "index")


@pytest.fixture
def no_detours(monkeypatch):
    monkeypatch.setattr(teacher_module, "DETOUR_PROBABILITY", 0)
    monkeypatch.setattr(teacher_sequences, "NEEDLESS_SEARCH_PROBABILITY", 0)


def create_teacher(index, question=QUESTION, **overrides):
    return Teacher(question, index, TOKENIZER, configure("none", None, OPTIONS | overrides))


def list_actions(index, question=QUESTION, **overrides):
    turns = asyncio.run(create_teacher(index, question, **overrides).demonstrate(0))
    return [step.turn.text for step in turns]


def build_sequences(index, tokenizer=TOKENIZER, **overrides):
    settings = configure("none", None, OPTIONS | overrides)
    return asyncio.run(build_teacher_sequences(QUESTION, index, tokenizer, settings))


def decode_targets(row):
    return TOKENIZER.decode([row.sequence.tokens[t.position] for t in row.sequence.targets])


def test_find_names_keeps_initials_and_connectors_and_drops_possessives():
    text = "The wife of John C. Breck's son, Joan of Arc, died in 1431."
    assert find_names(text) == ["John C. Breck", "Joan of Arc", "1431"]


@pytest.mark.parametrize("gold_ids", [QUESTION.gold_ids, ()], ids=["gold passages", "answers"])
def test_teacher_searches_the_question_and_then_the_bridge_name(index, no_detours, gold_ids):
    actions = list_actions(index, replace(QUESTION, gold_ids=gold_ids))
    assert actions == [QUESTION.question, "Ada Quill", "Tromso"]


def test_teacher_needs_no_passage_lookup(index, no_detours):
    class SearchOnlyRetriever:
        search = staticmethod(index.search)

    assert list_actions(SearchOnlyRetriever()) == [QUESTION.question, "Ada Quill", "Tromso"]


def test_teacher_never_searches_for_a_gold_title_that_was_not_shown(index):
    question = Question("q", "Home of Red Meadow's writer?", ("Graz",), ("novel", "author"))
    assert list_actions(index, question) == []


@pytest.mark.parametrize("limit", [{"max_turns": 2}, {"max_searches": 1}, {"passage_tokens": 3}])
def test_teacher_gives_no_demonstration_that_exceeds_a_limit(index, limit):
    assert list_actions(index, **limit) == []


def test_detour_query_carries_no_loss(index, monkeypatch):
    monkeypatch.setattr(teacher_module, "DETOUR_PROBABILITY", 1)
    episode, *_ = build_sequences(index)
    assert "<search> Lisbon </search>" in TOKENIZER.decode(episode.sequence.tokens)
    assert decode_targets(episode).endswith(
        "</search><search><search> Ada Quill </search><answer> Tromso </answer>"
    )


def test_only_the_answer_after_a_needless_search_carries_loss(index, no_detours, monkeypatch):
    monkeypatch.setattr(teacher_sequences, "NEEDLESS_SEARCH_PROBABILITY", 1)
    _, late_answer, *_ = build_sequences(index)
    assert TOKENIZER.decode(late_answer.sequence.tokens).count("<search> Ada Quill") == 2
    assert decode_targets(late_answer) == "<answer> Tromso </answer>"


@pytest.mark.parametrize("merges_newline", [False, True])
def test_sequences_have_the_tokens_of_a_guided_episode(index, no_detours, merges_newline):
    hf_tokenizer = make_tokenizer()
    hf_tokenizer.add_tokens([">\n"] * merges_newline)
    tokenizer = HuggingFaceTokenizer(hf_tokenizer, [hf_tokenizer.eos_token_id], 100_000)
    episode, incomplete, complete = build_sequences(index, tokenizer)
    guess = tokenizer.decode(incomplete.sequence.tokens).split("<answer>")[-1].split("</")[0]
    replies = f" {QUESTION.question} </", SEARCH, f"{guess}</", INCOMPLETE
    replies += " Ada Quill </", ANSWER, " Tromso </", COMPLETE
    options = {"question": QUESTION, "retriever": index, "tokenizer": tokenizer}
    assessments = ScriptedEpisode(*replies, **options, **OPTIONS).episode.assessments
    sampled = [[token for span in a.spans for token in span.tokens] for a in assessments]
    assert [incomplete.sequence.tokens, complete.sequence.tokens] == sampled
    assert episode.sequence.tokens[:-1] == sampled[1][: len(episode.sequence.tokens) - 1]
    assert (incomplete.weights, complete.weights) == ([4], [4])


@pytest.mark.parametrize("think_tokens", [0, 32])
def test_written_assessments_are_balanced_and_the_revision_follows_the_feedback(
    index, no_detours, think_tokens
):
    options = {"method": "sarl", "teacher_assessments": 1, "think_tokens": think_tokens}
    _, incomplete, revision, complete = build_sequences(index, assessor_examples=[], **options)
    assert "Unresolved: Birthplace. Search for Ada Quill." in decode_targets(incomplete)
    assert "All are resolved." in decode_targets(complete)
    prompt, _, reply = TOKENIZER.decode(incomplete.sequence.tokens).rpartition("<constraints>")
    assert reply.endswith("<verdict> INCOMPLETE </verdict>")
    assert "Tromso" not in prompt
    assert "I need" not in prompt
    assert "Search for Ada Quill." in TOKENIZER.decode(revision.sequence.tokens)
    assert decode_targets(revision).endswith("<search> Ada Quill </search>")


def test_teacher_corrects_the_choices_query_and_answer_of_a_sampled_episode(index):
    replies = " Blue Harbor </", ANSWER, " Lisbon </", INCOMPLETE
    replies += " Lisbon </", ANSWER, " Lisbon </", INCOMPLETE
    replies += " Ada Quill </", SEARCH, " Oslo </", COMPLETE
    scripted = ScriptedEpisode(
        *replies, question=QUESTION, retriever=index, teacher_labels=True, **OPTIONS
    )
    renderer = scripted.method.rollout_class.get_renderer(
        TOKENIZER, configure("none", None, OPTIONS)
    )
    arguments = scripted.episode, QUESTION, create_teacher(index), renderer
    targets = asyncio.run(scripted.method.label_states(*arguments))
    choices = [
        (span.allowed_token_ids.index(tokens[0]), weight)
        for span, (tokens, weight) in targets.items()
        if span.allowed_token_ids
    ]
    assert choices == [*[(INCOMPLETE, 4), (SEARCH, 4)] * 2, (COMPLETE, 4), (ANSWER, 4)]
    corrections = {
        TOKENIZER.decode(span.tokens): TOKENIZER.decode(tokens)
        for span, (tokens, _) in targets.items()
        if not span.allowed_token_ids
    }
    assert corrections == {" Lisbon </": " Ada Quill </search", " Oslo </": " Tromso </answer"}
    assert scripted.score.supervised_targets == {}


@pytest.mark.parametrize(
    ("options", "teacher_steps"),
    [
        ({}, 250),
        ({"steps": 20}, 10),
        ({"steps": 20, "teacher_steps": 20}, 20),
        ({"method": "sarl"}, 0),
        ({"method": "sarl", "teacher_steps": 5}, 5),
        ({"outcome": "test_teacher:decode_targets"}, 0),
    ],
)
def test_default_teacher_steps(options, teacher_steps):
    settings = resolve_training_configuration(None, None, {"device": "cpu", **options}).settings
    assert (settings.model, settings.teacher_steps) == (
        "ibm-granite/granite-4.0-350m",
        teacher_steps,
    )


def test_run_resumes_from_a_teacher_step_to_the_same_weights(train, tmp_path):
    options = {"method": "sarl-plus", "teacher_steps": 3, "teacher_labels": True, "group_size": 2}
    whole = train(out=tmp_path / "whole", steps=4, **options)
    partial = train(out=tmp_path / "resumed", steps=2, **options)
    assert sarl.write_report(partial, out=tmp_path / "report.html").exists()
    questions = [text for row in partial.read("teacher") for text in row["questions"]]
    assert len(questions) == 4
    assert read_trained_question_keys(find_model_source(partial)) == set(
        map(get_question_key, questions)
    )
    resumed = sarl.resume(partial, steps=4)
    assert [row["step"] for row in resumed.read("metrics")] == [4]
    assert resumed.read("teacher") == whole.read("teacher")
    first, second = (
        load_file(run.checkpoints[-1] / "model" / "model.safetensors") for run in (whole, resumed)
    )
    assert all(first[name].equal(second[name]) for name in first)
    continued = resolve_training_configuration(None, None, {"model": whole})
    assert continued.settings.teacher_steps == 0


def test_teacher_steps_are_limited_to_two_epochs_and_lower_the_loss(train, tmp_path):
    options = {"teacher_steps": 99, "questions_per_step": 18, "teacher_learning_rate": 1e-2}
    run = train(out=tmp_path / "run", steps=4, **options)
    first, *_, last = run.read("teacher")
    assert run.settings.teacher_steps == 4
    assert last["loss"] < 0.9 * first["loss"]


def test_warmup_command_demonstrates_questions_and_holds_out_validation(
    model, task, train, tmp_path
):
    arguments = [task.questions, "--index", task.index, "--out", tmp_path / "warm"]
    arguments += ["--model", model, "--validation-size", TINY_SETTINGS["validation_size"]]
    assert not main(["warmup", *map(str, arguments)])
    trained_keys = read_trained_question_keys(find_model_source(tmp_path / "warm"))
    run = train(out=tmp_path / "run", model=tmp_path / "warm", steps=1)
    held_out = {get_question_key(row["question"]) for row in run.read("validation_episodes")}
    assert (len(trained_keys), len(held_out), len(trained_keys | held_out)) == (36, 4, 40)


def test_warmup_raises_if_the_teacher_demonstrates_no_question(model, index, tmp_path):
    rows = [{"question": "Who painted Red Meadow?", "answer": "Zed"}]
    with pytest.raises(SarlError, match="for all 1 questions the teacher did not find"):
        sarl.warm_up(rows, tmp_path / "warm", index=index, model=model)
    assert not (tmp_path / "warm").exists()
