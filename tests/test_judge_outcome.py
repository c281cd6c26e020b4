"""A model judge as the training outcome, and warm-up on a saved evaluation."""

import json
import re

import pytest
from chat_server import chat_server
from test_tool_format import make_chat_model

import sarl
from sarl.runs.trained_questions import get_question_key, read_question_keys
from sarl.training import sft
from sarl.utils.errors import RemoteCallError, SarlError

JUDGED = {"outcome": "judge", "judge": "any", "method": "grpo", "max_turns": 1, "steps": 1}


def get_box_number(text):
    return int(re.findall(r"box (\d+)", text)[-1])


def judge_by_box(messages):
    """Box 0 gets no verdict. The other even boxes are correct."""
    box = get_box_number(messages[-1]["content"])
    return ("No" if box % 2 else "Yes") if box else "It depends."


def create_rows(boxes):
    return [{"question": f"Which colour is box {box}?", "answer": "purple"} for box in boxes]


def test_judge_rewards_validates_and_drops_failed_verdicts(train, tmp_path, monkeypatch):
    monkeypatch.setenv("SARL_JUDGE_API_KEY", "judge-key")
    data = {"questions": create_rows(range(4)), "validation": create_rows([5, 6, 8, 10])}
    # Nearly greedy, so that a group repeats its answer.
    options = JUDGED | data | {"questions_per_step": 4, "group_size": 2, "temperature": 1e-4}
    with chat_server(judge_by_box) as server:
        run = train(out=tmp_path / "run", judge_endpoint=server.url, **options)
        rewards = {get_box_number(r["question"]): r["reward"] for r in run.read("episodes")}
        assert rewards == {0: None, 1: 0, 2: 1, 3: 0}
        assert run.read("metrics")[0]["failed"] == 2
        assert [(row["judge"], row["em"]) for row in run.read("validation")] == [(0.75, 0)] * 2
        assert "judge 0.750" in sarl.runs.model_source.find_model_source(run).note
        prompts = [request["messages"][-1]["content"] for request in server.seen]
        assert len(prompts) == len(set(prompts)) == 8
        assert server.seen[0]["key"] == "Bearer judge-key"

        server.seen.clear()
        with pytest.raises(SarlError, match="name it again with --judge-endpoint"):
            sarl.resume(run, steps=2)
        assert sarl.evaluate(run, create_rows([2]))["judged_by"] is None
        sarl.write_report(run, out=tmp_path / "report.html")
        assert server.url not in (sarl.export(run, tmp_path / "out") / "agent.json").read_text()
        assert not server.seen
        assert len(sarl.resume(run, steps=2, judge_endpoint=server.url).read("metrics")) == 2
        judge = {"outcome": "judge", "judge": "any", "judge_endpoint": server.url}
        assert sarl.evaluate(run, create_rows([1, 2]), **judge)["judge"] == 0.5


def test_training_stops_when_most_verdicts_fail(train, tmp_path):
    with chat_server(lambda _: "Perhaps") as server, pytest.raises(RemoteCallError, match="Yes"):
        train(out=tmp_path, judge_endpoint=server.url, **JUDGED | {"validation_size": 0})
    assert not sarl.Run(tmp_path).read("episodes")


def test_local_judge_scores_every_episode(train, model, tmp_path):
    run = train(out=tmp_path, **JUDGED | {"judge": model, "group_size": 2, "validation_size": 0})
    assert [len(record["outcomes"]) for record in run.read("episodes")] == [1] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outcome": "judge"}, "needs --judge"),
        ({"judge": "any"}, "need --outcome judge"),
        (JUDGED | {"judge_endpoint": "http://user:key@127.0.0.1/v1"}, "no credentials"),
    ],
)
def test_invalid_judge_settings_are_refused(train, tmp_path, options, message):
    with pytest.raises(SarlError, match=message):
        train(out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def reply_as_teacher(messages):
    """Search twice, then answer correctly for the even boxes."""
    text = json.dumps(messages[1:])
    box, search_count = get_box_number(text), text.count("<search>")
    if search_count < 2:
        return (
            f"<think> Thought {search_count}. </think><search> Box {box + search_count} </search>"
        )
    return f"<think> Found. </think><answer> {'red' if box % 2 else 'purple'} </answer>"


@pytest.mark.parametrize("format_name", ["tags", "tools"])
def test_warm_up_distills_correct_episodes(task, tmp_path, monkeypatch, format_name):
    model = make_chat_model(tmp_path / "model", "qwen2_5")
    rows, prompt = create_rows(range(10)), {"examples": [], "instructions": "Use <think>."}
    with chat_server(reply_as_teacher) as server:
        sarl.evaluate("any", rows, task.index, endpoint=server.url, out=tmp_path / "e", **prompt)
    texts, build_examples = [], sft.build_replayed_examples

    async def record_examples(demonstrations, settings, tokenizer):
        examples = await build_examples(demonstrations, settings, tokenizer)
        texts.extend(tokenizer.decode(e.sequences[0].sequence.tokens) for e in examples)
        return examples

    monkeypatch.setattr(sft, "build_replayed_examples", record_examples)
    options = {"model": model, "format": format_name, "repeat_passages": True}
    out = sarl.warm_up(tmp_path / "e", tmp_path / "warm", **options, **prompt)
    assert read_question_keys(out) == {get_question_key(row["question"]) for row in rows[::2]}
    assert len(texts) == 5
    for text in texts:
        assert re.findall(r"<think> (\w+)", text) == ["Thought", "Thought", "Found"]
        assert len(re.findall(r"Box \d+:", text)) == 6
        assert {"tags": "<answer> purple </answer>", "tools": "Answer: purple"}[format_name] in text
