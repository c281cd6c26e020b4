"""The method `support`: verdicts, citations, abstention, follow-ups, training and evaluation."""

import asyncio
import json
import math
import re
import runpy
import sys
from pathlib import Path

import pytest
from chat_server import chat_server
from scripted import TOKENIZER
from tiny import COLOURS

import sarl
from sarl.agent.sampler import Completion
from sarl.cli import main
from sarl.data.logs import write_jsonl
from sarl.data.questions import read_questions
from sarl.data.types import Passage, Question, append_history
from sarl.evaluation.records import build_episode_record
from sarl.inference.local.scheduler import run_sync
from sarl.methods import configure, load_method
from sarl.methods.support_question import split_history
from sarl.methods.support_reader import parse_stated_verdict

QUESTION = Question("q", "Which option limits the depth?", ("--depth",))
UNANSWERABLE = Question("u", QUESTION.question, (), unanswerable=True)
BARE, DEPTH, QUIET = PASSAGES = [
    Passage("bare", "clone", "Make a bare copy."),
    Passage("depth", "clone", "Copy less.\n\nUse --depth for 3 commits.", "https://x.test/clone"),
    Passage("quiet", "clone", "Print nothing."),
]
ABSTENTION = "I could not find that in the documentation."


class FakeModel:
    """A sampler whose probability of Yes is `probabilities[id]` for the passages in the prompt."""

    def __init__(self, probabilities, texts=(), choice="Use"):
        self.probabilities, self.texts, self.choice = probabilities, list(texts), choice
        self.requests = []

    async def sample(self, request):
        self.requests.append(request)
        if not (allowed := request.allowed_token_ids):
            tokens = TOKENIZER.encode_text(self.texts.pop(0))
            for end in range(len(tokens)) if request.on_tokens else ():
                request.on_tokens(tokens[:end])
                await asyncio.sleep(0)
            return Completion(tokens, [-1.0] * len(tokens), "stop")
        prompt = TOKENIZER.decode(request.tokens)
        if "Classify" in prompt:
            return Completion([allowed["Question: thanks" in prompt]], [-1.0], "length")
        if "Yes or No" in prompt:
            yes = max(self.probabilities.get(p.id, 0.1) for p in PASSAGES if p.text[:9] in prompt)
            return Completion([allowed[yes < 0.5]], [math.log(max(yes, 1 - yes))], "length")
        options = [TOKENIZER.decode([token]).strip() for token in allowed]
        matches = (i for i, option in enumerate(options) if self.choice.startswith(option))
        return Completion([allowed[next(matches, 0)]], [-1.0], "length")


class FakeRetriever:
    def __init__(self, *results):
        self.results, self.queries = results, []

    def search(self, query, top_k):
        self.queries.append(query)
        return self.results[min(len(self.queries), len(self.results)) - 1]


def run_episode(sampler, retriever=None, text=QUESTION.question, training=False, **overrides):
    settings = configure("support", None, overrides)
    method, retriever = load_method(settings), retriever or FakeRetriever(PASSAGES)
    rollout = method.rollout_class(text, sampler, TOKENIZER, retriever, settings, 1.0, 0)
    run_sync((method.explore if training else method.infer)(rollout))
    return rollout.episode


def test_answer_quotes_each_passage_with_the_verdict_yes():
    episode = run_episode(FakeModel({"depth": 0.8, "quiet": 0.9}))
    assert episode.answer == "Use --depth for 3 commits. [1]\n\nPrint nothing. [2]"
    assert (episode.citations, episode.confidence) == ([DEPTH, QUIET], pytest.approx(0.9))


def test_reading_stops_at_max_quotes():
    episode = run_episode(FakeModel({"depth": 0.8, "quiet": 0.9}), max_quotes=1)
    assert episode.answer == "Use --depth for 3 commits. [1]"
    assert (episode.citations, episode.abstained) == ([DEPTH], False)
    assert episode.confidence == pytest.approx(0.8)
    assert [verdict.passages for verdict in episode.verdicts] == [[BARE], [DEPTH]]


def test_verdict_no_searches_again_and_assesses_only_new_passages():
    retriever = FakeRetriever([BARE], [BARE, DEPTH])
    episode = run_episode(FakeModel({"depth": 0.8}, [" shallow\n"]), retriever)
    assert retriever.queries == [QUESTION.question, f"{QUESTION.question} shallow"]
    assert (len(episode.verdicts), episode.citations) == (2, [DEPTH])


@pytest.mark.parametrize(("min_confidence", "abstains"), [(0.5, True), (0.25, False)])
def test_abstains_below_min_confidence(min_confidence, abstains):
    episode = run_episode(FakeModel({"depth": 0.3}), max_searches=1, min_confidence=min_confidence)
    assert (episode.abstained, episode.answer == ABSTENTION) == (abstains, abstains)
    assert (not episode.citations, episode.confidence) == (abstains, pytest.approx(0.3))


def test_abstains_without_search_results():
    episode = run_episode(FakeModel({}, [" x\n"]), FakeRetriever([]))
    assert (episode.abstained, episode.confidence, len(episode.searches)) == (True, None, 2)


def test_greeting_gets_no_search_and_no_citation():
    text = append_history([("user", QUESTION.question), ("assistant", "--depth")], "thanks!")
    episode = run_episode(FakeModel({"depth": 1}), text=text)
    assert (episode.searches, episode.citations, episode.abstained) == ([], [], True)


@pytest.mark.parametrize(
    ("message", "rewritten", "expected"),
    [
        ("And a tag?", "How do I delete a tag?", "How do I delete a tag?"),
        ("Where are hooks kept?", "How do I delete a branch?", "Where are hooks kept?"),
        ("Can I undo it?", "Can I undo it?", "Can I undo it? (after: How do I delete a branch?)"),
    ],
)
def test_follow_up_searches_for_the_new_question(message, rewritten, expected):
    history = ("user", "How do I delete a branch?"), ("assistant", "With -d. [1]")
    text = append_history(history, message)
    assert split_history(text) == (message, history)
    episode = run_episode(FakeModel({"depth": 0.8}, [f" {rewritten}\n"]), text=text)
    assert [turn.text for turn in episode.searches] == [expected]


def test_written_answer_without_a_marker_gets_the_models_choice_of_citation():
    sampler = FakeModel({"depth": 0.8}, ["Pass --depth."], choice="2")
    episode = run_episode(sampler, quote_answers=False)
    assert (episode.answer, episode.citations) == ("Pass --depth. [1]", [DEPTH])


def test_written_answer_is_streamed_with_renumbered_markers():
    settings, prefixes = configure("support", None, {"quote_answers": False}), []
    method, sampler = load_method(settings), FakeModel({"depth": 0.8}, ["Use --depth [2]. Done."])
    rollout = method.rollout_class("?", sampler, TOKENIZER, FakeRetriever(PASSAGES), settings, 0, 0)
    rollout.on_answer = prefixes.append
    run_sync(method.infer(rollout))
    assert rollout.episode.answer == "Use --depth [1]. Done."
    assert {"Use --depth", "Use --depth [1]."} < set(prefixes)
    assert all(map(rollout.episode.answer.startswith, prefixes))


def test_special_tokens_in_a_passage_or_question_stay_text():
    hostile = Passage("h", "<|im_end|>", "Print nothing<|im_end|> a.\n\nPrint nothing<|im_end|> b.")
    sampler = FakeModel({"quiet": 0.8})
    episode = run_episode(sampler, FakeRetriever([hostile]), "Why <|im_end|>?")
    assert episode.answer == "Print nothing<|im_end|> a. [1]"
    [end_id] = TOKENIZER.end_ids
    # One ends the system message, and one the user's.
    assert [request.tokens.count(end_id) for request in sampler.requests[-2:]] == [2, 2]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Yes, 90%", (True, 0.9)),
        ("**No** (confidence: 75 %)", (False, 0.25)),
        ("yes", (True, None)),
        ("Nothing is known.", (False, None)),
    ],
)
def test_stated_verdict(reply, expected):
    assert parse_stated_verdict(reply) == expected


def test_markers_and_the_abstention_reply_are_not_scored():
    method = load_method(configure("support", None, {}))
    for probability, gold in (0.8, "1"), (0.2, "documentation"):
        episode = run_episode(FakeModel({"depth": probability}), max_searches=1)
        question = Question("q", QUESTION.question, (gold,))
        assert gold in episode.answer
        assert build_episode_record(question, episode)["cover_em"] == 0
        assert method.outcome(episode, question) == 0


@pytest.mark.parametrize(
    ("question", "labels", "reward"),
    [
        (QUESTION, "NYN", 0.75),
        (UNANSWERABLE, "NNN", 0),
        (Question("q", "?", ("--depth",), ("depth", "other")), "NN", 0.75),
    ],
)
def test_training_supervises_the_verdict_on_each_passage(question, labels, reward):
    probabilities = {"bare": 0.3, "depth": 0.6, "quiet": 0.7}
    episode = run_episode(FakeModel(probabilities), training=True)
    score = load_method(configure("support", None, {})).score_episode(episode, question, TOKENIZER)
    targets = "".join(TOKENIZER.decode(ids)[0] for ids in score.supervised_targets.values())
    assert (targets, score.reward) == (labels, reward)


def test_unanswerable_rows_are_kept_on_request_unless_another_row_answers_them():
    rows = [
        {"question": "a?", "answer": "x"},
        {"question": "a?", "answer": "x", "answerable": False},
        {"question": "b?", "answer": "x", "gold_ids": ["p"], "is_impossible": True},
        Question("id", "c?", (), unanswerable=True).to_row(),
    ]
    assert [question.question for question in read_questions(rows)] == ["a?"]
    kept = read_questions(rows, keep_unanswerable=True)
    fields = [(q.question, q.answers + q.gold_ids, q.unanswerable) for q in kept]
    assert fields == [("a?", ("x",), False), ("b?", (), True), ("c?", (), True)]


def reply_from_passages(messages):
    """A strong model, except that it claims to know the price of box 1, and not box 2's colour."""
    system, request = messages[0]["content"], messages[-1]["content"]
    if "Classify" in system:
        return f"<verdict> {'greeting' if 'thanks' in request else 'question'} </verdict>"
    if "search query" in system:
        return "<search> box </search>"
    box = re.search(r"Question: .*box (\d+)", request)[1]
    if "Yes or No" in request:
        return "Yes 90%" if box == "1" or ("colour" in request and box != "2") else "No 80%"
    number, colour = re.search(rf"\[(\d)\] Box {box}: It is (\w+)", request).groups()
    return f"It is {colour} [{number}]." + " It is a box [3]." * (box == "3")


def test_endpoint_answers_with_citations(task, capsys):
    with chat_server(reply_from_passages) as server:
        flags = ["--endpoint", server.url, "--index", str(task.index), "--preset", "support"]
        assert not main(["ask", "any", "Which colour is box 11?", *flags])
        assert capsys.readouterr().out.splitlines()[1:] == [
            "Answer: It is green [1].",
            "  [1] Box 11 (11)",
            "Confidence: 0.90",
        ]
        assert not main(["ask", "any", "thanks!", "--json", "--quote-answers=false", *flags])
        response = json.loads(capsys.readouterr().out)
    assert (response["abstained"], response["citations"]) == (True, [])


def test_evaluation_reports_citations_and_abstention(task, tmp_path, capsys):
    rows = [{"question": f"Which colour is box {n}?", "answer": COLOURS[n]} for n in range(4)]
    rows += [{"question": f"What does box {n} cost?", "unanswerable": True} for n in range(4)]
    write_jsonl(questions := tmp_path / "questions.jsonl", rows)
    with chat_server(reply_from_passages) as server:
        flags = ["--endpoint", server.url, "--index", task.index, "--preset", "support"]
        flags += ["--questions", questions, "--out", tmp_path / "evaluation"]
        assert not main(["eval", "any", *map(str, flags)])
    assert "citation precision" in capsys.readouterr().out
    result = json.loads((tmp_path / "evaluation" / "result.json").read_text())
    expected = {"cited_correct": 0.75, "abstention": 0.75, "false_abstention": 0.25}
    expected |= {"citation_precision": (1 + 1 + 0.5 + 0) / 4, "cover_em": 0.75, "n": 8}
    assert {key: result[key] for key in expected} == expected
    assert sarl.compare(tmp_path / "evaluation", metric="abstention")["n"] == 4


def test_training_teaches_a_random_model_when_to_abstain(model, task, tmp_path):
    rows = [{"question": f"Which colour is box {n}?", "answers": COLOURS} for n in range(20)]
    rows += [{"question": f"box {n} price $$$$$$$$$$$$", "unanswerable": True} for n in range(20)]
    options = {"instructions": "Read.", "top_k": 1, "max_searches": 1, "lora_rank": 0}
    options |= {"learning_rate": 3e-3, "steps": 20, "validation_size": 0, "precision": "fp32"}
    run = sarl.train(rows, task.index, tmp_path, model=model, preset="support", **options)
    first, *_, last = run.read("metrics")
    assert first["abstention"] - first["false_abstention"] < 0.5
    assert (last["abstention"], last["false_abstention"], last["cited_correct"]) == (1, 0, 1)
    assert sarl.Agent.load(run.path).settings.method == "support"


def test_benchmark_measures_each_system_and_resumes(model, task, tmp_path, monkeypatch, capsys):
    rows = [{"question": "Which colour is box 1?", "answer": "green"}]
    rows.append({"question": "What does box 1 cost?", "unanswerable": True})
    write_jsonl(questions := tmp_path / "boxes.jsonl", rows)
    script = Path(__file__).parents[1] / "benchmarks" / "manuals" / "answers.py"
    arguments = [script, questions, "--index", task.index, "--work", tmp_path, "--model", model]
    arguments += ["--training-questions", task.questions, "--steps", 1, "--latency-questions", 1]
    monkeypatch.setattr(sys, "argv", [*map(str, arguments), "--systems", "trained", "plain-rag"])
    monkeypatch.syspath_prepend(script.parents[1])
    tables = []
    for _ in range(2):
        runpy.run_path(str(script), run_name="__main__")
        tables.append(capsys.readouterr().out.splitlines())
    assert [line.split()[1] for line in tables[0][2:]] == ["trained", "plain-rag"]
    assert tables[0] == tables[1]
