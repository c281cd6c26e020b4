"""The other systems: their loops, and rewards worked out by hand from their definitions."""

import json

import pytest
from pydantic import Field
from scripted import (
    COMPLETE,
    INCOMPLETE,
    QUESTION,
    RIGHT,
    SEARCH,
    TOKENIZER,
    WRONG,
    FakeRetriever,
    ScriptedEpisode,
)

import sarl
from sarl.data.types import Passage, Question
from sarl.methods import METHODS, configure
from sarl.methods.base import InferenceOnlyMethod
from sarl.training.advantages import build_batch, score_group
from sarl.utils.errors import SarlError

USEFUL, USELESS = "The Red River runs through it.", "Hanoi lies on a delta."
HALF = "<answer> River </answer>"
GUIDED = {"mode": "guided", "think_tokens": 0}
TRAINED = [name for name, method in METHODS.items() if not issubclass(method, InferenceOnlyMethod)]


@pytest.mark.parametrize("method", ["search-r1", "rag-r1"])
def test_reward_equals_exact_match(method):
    rewards = [ScriptedEpisode(SEARCH, last, method=method).reward for last in (RIGHT, HALF, WRONG)]
    assert rewards == [1, 0, 0]
    assert ScriptedEpisode(*[SEARCH] * 5, method=method).reward == 0


def test_search_r1_executes_at_most_four_searches():
    assert len(ScriptedEpisode(*[SEARCH] * 5, method="search-r1").retriever.queries) == 4
    guided = ScriptedEpisode(*[0, " Hanoi\n"] * 4, " Red River\n", method="search-r1", **GUIDED)
    assert (len(guided.retriever.queries), guided.reward) == (4, 1)


def test_search_r1_invalid_turn_gets_hint_and_uses_a_turn():
    scripted = ScriptedEpisode("Hmm.", RIGHT, method="search-r1")
    assert scripted.reward == 1
    assert "That was no action" in scripted.prompts[1]
    assert ScriptedEpisode(*["Hmm."] * 5, method="search-r1").episode.ending == "turns"


@pytest.mark.parametrize(
    ("refined", "last", "reward"),
    [
        ("a delta", RIGHT, 1),
        ("the Red River", HALF, 2 / 3),
        ("the Red River", WRONG, 0.1),
        ("the Red Riverside", WRONG, 0),
        ("a delta", WRONG, 0),
    ],
)
def test_autorefine_reward(refined, last, reward):
    scripted = ScriptedEpisode(SEARCH, f"<refine> {refined} </refine>{last}", method="autorefine")
    assert scripted.reward == pytest.approx(reward)


def test_autorefine_reward_is_zero_without_answer():
    turn = f"<refine> Red River </refine>{SEARCH}"
    assert ScriptedEpisode(SEARCH, *[turn] * 5, method="autorefine").reward == 0


def test_autorefine_summary_follows_observation_and_carries_loss():
    runs = [
        ScriptedEpisode(
            0, " Hanoi\n", f" {refined}\n", 1, " Mekong\n", method="autorefine", **GUIDED
        )
        for refined in ("Red River", "a delta")
    ]
    assert "</information>\n<refine> Red River" in runs[0].text.rpartition("Question:")[2]
    group = score_group(
        QUESTION, [scripted.episode for scripted in runs], runs[0].method, TOKENIZER
    )
    row = build_batch([group], keep_zeros=False).rows[0]
    assert "Red River" in TOKENIZER.decode([row.tokens[target.position] for target in row.targets])


@pytest.mark.parametrize(
    ("judgement", "passage", "last", "reward"),
    [
        ("Yes", USEFUL, RIGHT, 1.3),
        ("No", USELESS, WRONG, 0.3),
        ("Yes", USELESS, RIGHT, 0.4),
        ("No", USEFUL, WRONG, -0.3),
        ("Perhaps", USEFUL, RIGHT, 1),
    ],
)
def test_reseek_reward(judgement, passage, last, reward):
    turn = f"<judge> {judgement} </judge>{last}"
    assert ScriptedEpisode(
        SEARCH, turn, retriever=FakeRetriever(passage), method="reseek"
    ).reward == pytest.approx(reward)


def test_reseek_rewards_each_judgement_only_with_an_answer():
    again, options = f"<judge> No </judge>{SEARCH}", {"method": "reseek"}
    assert ScriptedEpisode(
        SEARCH, again, f"<judge> Yes </judge>{RIGHT}", **options
    ).reward == pytest.approx(1 + 0.3 - 0.6)
    assert ScriptedEpisode(SEARCH, *[again] * 4, **options).reward == 0


def test_reseek_forces_search_after_no_and_scores_repeated_passage():
    options = GUIDED | {"method": "reseek", "retriever": FakeRetriever(USEFUL)}
    scripted = ScriptedEpisode(0, " a\n", 1, " b\n", 0, 1, " Red River\n", **options)
    assert scripted.retriever.queries == ["a", "b"]
    assert scripted.reward == pytest.approx(1 - 0.3 + 0.3)


class FakePageRetriever:
    def search(self, query, top_k):
        pages = [Passage(str(n), "Hanoi", f"Part {n}. " + "SECRET " * 100) for n in (10, 9, 8)]
        found = [Passage("7", "Hanoi", "An opening."), Passage("1", "Hue", "Elsewhere."), *pages]
        return found if query == "Hanoi" else found[:1]


def test_asearcher_reads_a_page_in_chunks_and_keeps_only_its_notes():
    notes = "<notes> first note </notes>", "<notes> second note </notes>"
    runs = [
        ScriptedEpisode(
            SEARCH,
            "<access> hanoi </access>",
            *notes,
            last,
            retriever=FakePageRetriever(),
            method="asearcher",
        )
        for last in (HALF, WRONG)
    ]
    scripted = runs[0]
    assert scripted.reward == pytest.approx(2 / 3)
    assert [passage.id for passage in scripted.episode.turns[1].passages] == ["7", "8", "9", "10"]
    assert "Part 8" in scripted.prompts[2]
    assert "Part 10" in scripted.prompts[3]
    assert "first note\nsecond note" in scripted.text
    assert "SECRET" not in scripted.text
    group = score_group(
        QUESTION, [scripted.episode for scripted in runs], scripted.method, TOKENIZER
    )
    assert len(build_batch([group], keep_zeros=False).rows) == 2 * 3


@pytest.mark.parametrize("turns", [["<access> Hue </access>", RIGHT], ["Red River"]])
def test_asearcher_reward_is_zero_for_malformed_episode(turns):
    assert ScriptedEpisode(SEARCH, *turns, method="asearcher").reward == 0


def test_rag_r1_executes_at_most_three_queries_and_returns_parallel_lists():
    scripted = ScriptedEpisode(
        "<search> a, b,, c, d </search>", RIGHT, method="rag-r1", retriever=FakeRetriever('"x"')
    )
    assert scripted.retriever.queries == ["a", "b", "c"]
    for block in scripted.text.split("<information>\n")[1:]:
        shown = json.loads(block.partition("\n</information>")[0])
    assert shown == {"query": ["a", "b", "c"], "documents": ['Hanoi: "x"'] * 3}


def test_rag_searches_once_for_the_question_and_closed_book_never():
    rag, closed = ScriptedEpisode(RIGHT, method="rag"), ScriptedEpisode(RIGHT, method="closed-book")
    assert (rag.retriever.queries, closed.retriever.queries) == ([QUESTION.question], [])
    assert USELESS in rag.prompts[0]
    assert "<information>" not in closed.text
    assert ScriptedEpisode(SEARCH, method="closed-book").retriever.queries == []


def test_ma_rag_forwards_step_answers_and_hides_passages_from_summarizer():
    scripted = ScriptedEpisode(
        "<plan> Which city?; Which river is there? </plan>",
        *("<notes> note one </notes>", "<answer> Hanoi city </answer>"),
        *("<search> river in Hanoi </search>", "<notes> note two </notes>", HALF, RIGHT),
        method="ma-rag",
    )
    assert scripted.retriever.queries == ["Which city?", "river in Hanoi"]
    assert "Which city? Hanoi city\nStep: Which river is there?" in scripted.prompts[3]
    assert "note two" in scripted.prompts[5]
    assert [USELESS in prompt for prompt in scripted.prompts] == [0, 1, 0, 0, 1, 0, 0]
    assert scripted.episode.answers == ["Red River"]


def test_sarl_without_assessment_keeps_its_reward():
    scripted = ScriptedEpisode(RIGHT, max_assessments=0)
    assert (scripted.reward, scripted.episode.assessments) == (1.5, [])


@pytest.mark.parametrize(
    ("changes", "repaired", "broken"),
    [
        ({"transition_weight": 0}, 0.8, 0),
        ({"penalty": False}, 1.3, 0),
        ({"alpha": 1, "transition_weight": 0.25}, 1.25, -0.5),
    ],
)
def test_sarl_reward_ablations(changes, repaired, broken):
    assert ScriptedEpisode(WRONG, INCOMPLETE, RIGHT, COMPLETE, **changes).reward == repaired
    assert ScriptedEpisode(RIGHT, INCOMPLETE, WRONG, COMPLETE, **changes).reward == broken


def test_random_verdicts_ignore_the_assessor():
    questions = [Question("q", f"Question {n}?", ("a",)) for n in range(60)]
    options = {"random_verdicts": True, "max_assessments": 1}
    endings = [
        ScriptedEpisode(RIGHT, COMPLETE, question=q, **options).episode.ending for q in questions
    ]
    assert 18 < endings.count("complete") < 42


def test_assess_at_inference_enables_revision():
    scripted = ScriptedEpisode(
        WRONG, INCOMPLETE, RIGHT, COMPLETE, infer=True, assess_at_inference=True
    )
    assert scripted.episode.answer == "Red River"


def test_method_defaults_override_preset_but_not_user_settings(tmp_path):
    (tmp_path / "c.toml").write_text('method = "search-r1"\nmax_turns = 9')
    settings = configure("cpu", tmp_path / "c.toml", {"kl_weight": 0.5})
    assert (settings.outcome, settings.max_turns, settings.kl_weight) == ("em", 9, 0.5)
    assert configure(None, None, {}, stored=settings) == settings
    assert configure(None, None, {"method": "search-r1"}).kl_weight == 0.001


@pytest.mark.parametrize("mode", ["guided", "free"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_runs_on_the_engine(train, model, task, tmp_path, method, mode):
    options = {"method": method, "mode": mode, "turn_tokens": 6, "note_tokens": 3}
    if method in TRAINED:
        training = options if METHODS[method].supports_free_mode else options | {"mode": "guided"}
        model = train(out=tmp_path / "run", steps=1, validation_size=0, **training)
        assert model.read("metrics")[0]["n"] == 16
    else:
        with pytest.raises(SarlError, match=f"{method} is not trained"):
            train(out=tmp_path / "run", **options)
    result = sarl.evaluate(model, task.questions, task.index, limit=3, **options)
    assert (result["n"], result["method"]) == (3, method)
    assert result["sampled_tokens"] > 0


def test_custom_method_trains_and_is_imported_only_when_named(train, task, tmp_path, monkeypatch):
    (tmp_path / "thrifty.py").write_text(
        "import sarl\n"
        "class Thrifty(sarl.Method):\n"
        "    defaults = {'top_k': 2}\n"
        "    def reward(self, episode, question):\n"
        "        return 7 - len(episode.searches)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    run = train(out=tmp_path / "run", method="thrifty:Thrifty", steps=1)
    assert all(row["reward"] == 7 - row["searches"] for row in run.read("episodes"))
    for opening in (sarl.Agent.load, sarl.resume):
        with pytest.raises(SarlError, match="name it with --method"):
            opening(run)
    assert sarl.Agent.load(run, method="thrifty:Thrifty").settings.top_k == 2
    for name, cause in (("thrifty:Other", "cannot be loaded"), ("json:loads", "not a subclass")):
        with pytest.raises(SarlError, match=cause):
            sarl.Agent.load(run, method=name)


def test_asearcher_shows_text_of_passage_that_only_the_reader_saw():
    replies = SEARCH, "<access> Hanoi </access>", "a", "b", "<search> Hanoi </search>", RIGHT
    options = {"retriever": FakePageRetriever(), "repeat_passages": False}
    scripted = ScriptedEpisode(*replies, method="asearcher", **options)
    passages = scripted.episode.searches[-1].passages
    assert [passage.id for passage in scripted.episode.searches[0].passages] == ["7"]
    assert passages
    assert "7" not in [passage.id for passage in passages]


class ThriftySettings(sarl.MethodSettings):
    search_cost: float = Field(0.05, ge=0)


class Thrifty(sarl.Method):
    settings_class = ThriftySettings
    call_count = 0

    def reward(self, episode, question):
        self.call_count += 1
        cost = self.settings.search_cost * len(episode.searches)
        return {"outcome": self.outcome(episode, question), "searches": -cost}


def test_custom_method_declares_settings_and_its_reward_runs_once():
    scripted = ScriptedEpisode(SEARCH, RIGHT, method="test_methods:Thrifty", search_cost="0.25")
    assert scripted.score.components == {"outcome": 1, "searches": -0.25}
    assert (scripted.score.credits[0].reward, scripted.method.call_count) == (0.75, 1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"search_cost": -1}, "search_cost = -1: Input should be greater"),
        ({"serch_cost": 1}, "did you mean 'search_cost'"),
        ({"alpha": 7}, "alpha = 7"),
        ({"method": "grpo", "search_cost": 1}, "unknown setting 'search_cost'"),
    ],
)
def test_method_settings_are_validated(overrides, message):
    with pytest.raises(SarlError, match=message):
        configure(None, None, {"method": "test_methods:Thrifty"} | overrides)
