"""An exported directory, run by its model card's own code."""

import re
import resource
from dataclasses import asdict
from types import SimpleNamespace

import pytest

import sarl
from sarl.agent.protocol import format_passages
from sarl.data.questions import read_questions
from sarl.data.types import Passage


def load_model_card_agent(directory, index):
    [code] = re.findall(r"```python\n(.*?)```", (directory / "README.md").read_text(), re.DOTALL)
    assert "sarl" not in code
    exec(code, namespace := {})
    return namespace["Agent"](
        str(directory), lambda query, k: [*map(asdict, index.search(query, k))]
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_rank": 4, "learning_rate": 0.05, "top_k": 2, "passage_tokens": 5},
        {"think_tokens": 3, "search_first": False, "max_searches": 2},
        {"method": "search-r1", "mode": "free", "turn_tokens": 6},
    ],
    ids=["lora", "thoughts", "free"],
)
def test_model_card_code_produces_same_tokens_as_sarl(train, task, tmp_path, settings):
    run = train(out=tmp_path / "run", steps=3, **settings)
    directory, index = sarl.export(run, tmp_path / "out"), sarl.Bm25Index(task.index)
    assert not list(directory.glob("adapter*"))
    assert not any(
        str(tmp_path.parent).encode() in path.read_bytes() for path in directory.iterdir()
    )
    questions = [f"{q.question} <answer><|im_end|>" for q in read_questions(task.questions)[:20]]
    episodes, standalone = (
        sarl.Agent.load(run).answer(questions),
        load_model_card_agent(directory, index),
    )
    for question, episode in zip(questions, episodes, strict=True):
        assert standalone.ask(question) == episode.answer
        tokens = [token for span in episode.spans for token in span.tokens]
        assert standalone.ids[: len(tokens)] == tokens
    exported_episodes = sarl.Agent.load(directory, index, precision="fp32").answer(questions)
    assert [episode.turns for episode in exported_episodes] == [
        episode.turns for episode in episodes
    ]


def test_model_card_code_keeps_the_lines_of_a_code_passage(run, tmp_path):
    passage = Passage("p", "Box  1", "Run:\n\n```\n# open\n  box --open  \n```")
    index = SimpleNamespace(search=lambda query, top_k: [passage])
    standalone = load_model_card_agent(sarl.export(run, tmp_path / "out"), index)
    standalone.shown_ids = set()
    assert standalone.retrieve("box") == format_passages([passage])


def test_model_card_has_no_code_for_custom_loop(train, tmp_path):
    directory = sarl.export(train(out=tmp_path / "run", steps=1, method="reseek"), tmp_path / "out")
    assert "```python" not in (directory / "README.md").read_text()


@pytest.mark.parametrize("write", [sarl.export, sarl.write_report])
def test_full_disk_raises_os_error_and_leaves_no_output(run, tmp_path, write):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"File too large: '.*/out'"):
            write(run, out=tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())
