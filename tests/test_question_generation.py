"""Synthetic question generation."""

import errno
import re
from pathlib import Path

import pytest
from chat_server import chat_server
from tiny import TINY_SETTINGS

import sarl
from sarl.data.logs import write_jsonl
from sarl.data.questions import read_questions
from sarl.question_generation import output
from sarl.utils.errors import RemoteCallError, SarlError

BOOK_COUNT = 40


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    directory, rows = tmp_path_factory.mktemp("index"), []
    for n in range(BOOK_COUNT):
        rows.append(
            {"id": f"book{n}", "title": f"Book{n}", "text": f"It is by Poet{n}. Many read it."}
        )
        rows.append({"id": f"life{n}", "title": f"Poet{n}", "text": f"Poet{n} lived in Town{n}."})
    write_jsonl(directory / "corpus.jsonl", rows)
    return sarl.build_index(directory / "corpus.jsonl", directory / "index")


INVALID_QUESTIONS = {
    0: "Did Poet0 write it?",
    1: "Who wrote",
    2: "Who wrote Book2 or Book3?",
    3: "Who wrote Book3 or Book2?",
    4: "Who wrote it?",
    5: "When was Book5 written?",
}
VALID_COUNT = BOOK_COUNT - len(INVALID_QUESTIONS) + 1


def generate_reply(messages):
    """Valid output for all books but the first few, and an invented answer for biographies."""
    instructions, prompt = messages[0]["content"], messages[-1]["content"]
    n = int(re.findall(r"\d+", prompt)[-1])
    if instructions.startswith("Copy"):
        return f"Poet{n}" if "Book" in prompt else "Nobody"
    if "with the given answer" in instructions:
        assert "It is by ___." in prompt
        return INVALID_QUESTIONS.get(n, f"Who wrote Book{n}?")
    if "given subject" in instructions:
        return f"Where did Poet{n} live?"
    if instructions.startswith("Answer"):
        return {"Who": f"Poet{n}", "Where": f"Town{n}", "When": "never"}[prompt.split()[1]]
    return f"Where did the poet of Book{n} live?"


def write_questions(index, server, out, **options):
    options = {"unanswerable_share": 0} | options
    return sarl.write_questions(index, out, model="any", endpoint=server.url, **options)


def test_invalid_questions_are_dropped_and_counted(index, tmp_path, capsys):
    with chat_server(generate_reply) as server:
        counts = write_questions(index, server, tmp_path / "q.jsonl", two_hop_share=0)
    questions = read_questions(counts)
    assert len(questions) == sum(counts.values()) == VALID_COUNT
    assert all(q.answers == (q.gold_ids[0].replace("book", "Poet"),) for q in questions)
    stderr = capsys.readouterr().err
    for cause in (
        "40 because the answer is not in",
        "1 because the question is a dup",
        "1 because the question contains the answer",
        "1 because a search for the question does not find",
        "1 because the model answers it differently",
    ):
        assert cause in stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["q-dev.jsonl", "q.jsonl"]


def test_two_hop_questions_do_not_cross_train_dev_split(index, tmp_path):
    with chat_server(generate_reply) as server:
        files = write_questions(index, server, tmp_path / "q.jsonl", two_hop_share=1, dev_share=0.5)
    train, dev = map(read_questions, files)
    assert not {g for q in train for g in q.gold_ids} & {g for q in dev for g in q.gold_ids}
    two_hop_questions = [question for question in train + dev if len(question.gold_ids) == 2]
    assert BOOK_COUNT / 4 < len(two_hop_questions) < VALID_COUNT
    for question in two_hop_questions:
        n = question.gold_ids[0].removeprefix("book")
        assert (question.gold_ids[1], question.answers) == (f"life{n}", (f"Town{n}",))
        assert question.question == f"Where did the poet of Book{n} live?"


def test_interrupted_run_resumes_and_finished_output_is_not_overwritten(index, tmp_path):
    out = tmp_path / "q.jsonl"
    failing = chat_server(
        lambda messages: generate_reply(messages) if len(server.seen) < 130 else 400
    )
    with failing as server, pytest.raises(RemoteCallError):
        write_questions(index, server, out, two_hop_share=0)
    with chat_server(generate_reply) as server:
        assert sum(write_questions(index, server, out, two_hop_share=0).values()) == VALID_COUNT
        assert len(server.seen) < 80
        with pytest.raises(SarlError, match="already in use"):
            write_questions(index, server, out)


def test_full_disk_leaves_no_output_and_rerun_completes(index, tmp_path, monkeypatch):
    def write_until_full(path, rows):
        write_jsonl(path, rows[:1] if path.stem == "q-dev" else rows)
        if path.stem == "q-dev":
            raise OSError(errno.ENOSPC, "No space left on device")

    with chat_server(generate_reply) as server:
        with monkeypatch.context() as patch:
            patch.setattr(output, "write_jsonl", write_until_full)
            with pytest.raises(OSError, match="No space"):
                write_questions(index, server, tmp_path / "q.jsonl", count=20)
        assert [path.suffix for path in tmp_path.iterdir()] == [".log"]
        server.seen.clear()
        counts = write_questions(index, server, tmp_path / "q.jsonl", count=20)
    assert (len(read_questions(counts)), server.seen) == (20, [])


def test_rerun_after_one_rename_replaces_only_its_own_file(index, tmp_path, monkeypatch):
    out, dev_path, replace = tmp_path / "q.jsonl", tmp_path / "q-dev.jsonl", Path.replace

    def replace_or_interrupt(source, target):
        if target.name == out.name:
            raise KeyboardInterrupt
        return replace(source, target)

    with chat_server(generate_reply) as server:
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace_or_interrupt)
            with pytest.raises(KeyboardInterrupt):
                write_questions(index, server, out, count=20)
        published = dev_path.read_text()
        dev_path.write_text(published + '{"question": "Added by the user?"}\n')
        with pytest.raises(SarlError, match="already in use"):
            write_questions(index, server, out, count=20)
        dev_path.write_text(published)
        assert len(read_questions(write_questions(index, server, out, count=20))) == 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "count must be at least 1, got 0"),
        ({"two_hop_share": 1.5}, "two_hop_share must be in [0, 1], got 1.5"),
    ],
)
def test_invalid_argument_is_named_with_its_value(index, tmp_path, options, message):
    with pytest.raises(SarlError, match=re.escape(message)):
        sarl.write_questions(index, tmp_path / "q.jsonl", **options)


def test_reasoning_model_generates_same_questions(index, tmp_path):
    def reason_then_reply(messages):
        return (
            f"<answer> Draft </answer><search> Draft? </search></think>{generate_reply(messages)}"
        )

    def reject_max_tokens(request):
        return "Unsupported parameter: 'max_tokens'" if "max_tokens" in request else None

    results = []
    for server_options in [(generate_reply,), (reason_then_reply, reject_max_tokens)]:
        with chat_server(*server_options) as server:
            out = tmp_path / str(len(results)) / "q.jsonl"
            results.append(read_questions(write_questions(index, server, out, count=4)))
    assert results[0] == results[1]


def test_prompts_are_replaceable_and_weak_local_model_raises(index, model, tmp_path):
    (prompts := tmp_path / "p.toml").write_text('[picker]\ninstructions = "Copy 一个事实"')
    with chat_server(generate_reply) as server:
        write_questions(
            index, server, tmp_path / "q.jsonl", count=1, prompts=prompts, two_hop_share=0
        )
    assert [m["content"][:9] for m in server.seen[0]["messages"]] == ["Copy 一个事实", "Question:"]
    with pytest.raises(SarlError, match="try a larger model"):
        sarl.write_questions(
            index, tmp_path / "r.jsonl", count=1, model=model, precision=TINY_SETTINGS["precision"]
        )
