"""How-to, linked two-hop and unanswerable questions, on a small HTML manual."""

import pytest
from chat_server import chat_server

import sarl
from sarl.data.logs import read_log
from sarl.data.questions import read_questions
from sarl.question_generation import candidates

PAGES = {
    "pack": "<h1>pack(1) Manual</h1><h2>Name</h2><p>pack - bundle a directory into one tarball</p>"
    "<h2>Options</h2><dl><dt>-x, --exclude=GLOB</dt><dd>Skips matching files.</dd></dl>",
    "cron": '<h1>Scheduling</h1><p>Each night <a href="pack.html">pack(1)</a> archives logs.</p>',
    "more": '<h1>Other</h1><p>See <a href="pack.html">pack(1)</a>. '
    'For further details click <a href="cron.html">here</a>.</p>',
}
HOW_TO = "How do I skip matching files with pack?"
CLUE = "Which command archives logs each night?"
TWO_HOP = "How do I skip matching files with the command that archives logs each night?"
TITLED_CLUE = "Which command bundles a directory?"
TITLED_TWO_HOP = "How do I skip matching files with the command that bundles a directory?"


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual")
    for name, body in PAGES.items():
        (directory / f"{name}.html").write_text(f"<html><body>{body}</body></html>")
    return sarl.build_index(directory, tmp_path_factory.mktemp("index") / "index", encoder="")


def generate_rows(index, out, composed=TWO_HOP, product="WinRAR", **shares):
    def reply(messages):
        instructions, prompt = messages[0]["content"], messages[-1]["content"]
        replies = {
            "Write what a user": HOW_TO,
            "Write a question that asks": CLUE if "night" in prompt else TITLED_CLUE,
            "Answer": "pack" if "Which command" in prompt else "`--exclude`",
            "Rewrite the question so that it describes": composed
            if CLUE in prompt
            else TITLED_TWO_HOP,
            "Name": product,
        }
        return next((r for start, r in replies.items() if instructions.startswith(start)), "none")

    with chat_server(reply) as server:
        sarl.write_questions(index, out, model="any", endpoint=server.url, dev_share=0, **shares)
    return {row["question"]: row for row in read_log(out)}


def test_two_hop_questions_come_from_a_link_and_from_a_shared_title(index, tmp_path):
    rows = generate_rows(index, tmp_path / "q.jsonl", two_hop_share=1, unanswerable_share=0)
    link, introduction, option = (index.search(q, 1)[0].id for q in ("night", "tarball", "skips"))
    assert {text: (r["kind"], r["answers"], r["gold_ids"]) for text, r in rows.items()} == {
        TWO_HOP: ("two-hop", ["--exclude"], [link, option]),
        TITLED_TWO_HOP: ("two-hop", ["--exclude"], [introduction, option]),
    }


@pytest.mark.parametrize(
    ("composed", "reason"),
    [(HOW_TO, "contains the answer"), ("How do I skip files with that command?", "omits a hop")],
)
def test_two_hop_question_must_describe_its_bridge(index, tmp_path, capsys, composed, reason):
    rows = generate_rows(
        index, tmp_path / "q.jsonl", composed, two_hop_share=1, unanswerable_share=0
    )
    assert composed not in rows
    assert f"1 because the question {reason}" in capsys.readouterr().err


def test_cross_reference_and_unnamed_link_are_no_bridges(index):
    [passage] = index.search("click", 1)
    assert len(index.get_links(passage)) == 2
    assert not any(targets for _, targets in candidates.find_bridges(passage, index))


def test_unanswerable_question_names_a_product_that_the_index_lacks(index, tmp_path):
    shares = {"two_hop_share": 0, "unanswerable_share": 1}
    generate_rows(index, out := tmp_path / "q.jsonl", **shares)
    [question] = read_questions(out, keep_unanswerable=True)
    assert question.question == "How do I skip matching files with WinRAR?"
    assert (question.unanswerable, question.answers, question.gold_ids) == (True, (), ())
    rows = generate_rows(index, tmp_path / "r.jsonl", product="Pack Scheduling", **shares)
    assert list(rows) == [HOW_TO]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("--cached, --staged: Show the index.", ("--cached", "--staged")),
        ("core.editor: The editor.", ("core.editor",)),
        ("os.path.join(path, *paths): Join segments.", ("os.path.join",)),
        ("To list them, run:\n\n```\n$ git tag -l\n```", ("git tag -l",)),
        ("-n: A dry run.", ()),
        ("Note: It is slow.", ()),
        ("ls(1): List files.", ()),
        ("It prints:\n\n```\nfirst line\nsecond line\n```", ()),
    ],
)
def test_task_answers_are_defined_terms_or_commands(index, text, expected):
    assert candidates.find_task_answers(sarl.Passage("new", "", text), index) == expected


def test_later_chunk_of_a_definition_has_no_task_answer(tmp_path):
    rows = [{"text": "--all: Show all."}, {"text": "--all: This implies --long."}]
    index = sarl.build_index(rows, tmp_path / "index")
    answers = [candidates.find_task_answers(index.get_passage(row), index) for row in range(2)]
    assert answers == [("--all",), ()]
