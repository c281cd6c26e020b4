"""Citation markers, and quotes of passages."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import TOKENIZER

from sarl.agent.citations import cite_passages, parse_answer_prefix, parse_cited_answer
from sarl.agent.protocol import format_passages
from sarl.agent.quotes import build_quote, split_sentences
from sarl.data.types import Passage

PASSAGES = [Passage(name, "", "text") for name in "abc"]
CODE = "```sh\nsaw --stop. Now\n\nsaw --start\n```"
TABLE = "| saw | price |\n| --- | --- |\n| Osprey | 10 |\n| Heron | 20 |"


@pytest.mark.parametrize(
    ("text", "answer", "plain_text", "cited"),
    [
        ("Red [3]. Blue [1][3].", "Red [1]. Blue [2][1].", "Red. Blue.", "ca"),
        ("Red [2, 3].", "Red [1][2].", "Red.", "bc"),
        ("Red [7]. Blue [2].", "Red. Blue [1].", "Red. Blue.", "b"),
        ("Use `a = [2]` or argv[2][3] [3].", "Use `a = [2]` or argv[2][3] [1].", None, "c"),
        ("```\nx = [2]\n```\n[3]", "```\nx = [2]\n```\n[1]", "```\nx = [2]\n```", "c"),
        ("It is [0] or [1, 99] [2].", "It is [0] or [1, 99] [1].", None, "b"),
        ("[2]", "", "", "b"),
    ],
)
def test_markers_are_renumbered_and_code_is_unchanged(text, answer, plain_text, cited):
    turn = parse_cited_answer(text, PASSAGES)
    expected_plain_text = answer.replace(" [1].", ".") if plain_text is None else plain_text
    assert (turn.text, turn.plain_text, turn.cited_ids) == (answer, expected_plain_text, [*cited])


@given(st.lists(st.sampled_from([*"a `(,\n", " [2]", "[1]", " [7]", "[3, 1]", "[0]"])).map("".join))
def test_streamed_prefixes_are_prefixes_of_the_answer(text):
    answer = parse_cited_answer(text, PASSAGES).text
    prefixes = [parse_answer_prefix(text[:end], PASSAGES) for end in range(len(text) + 1)]
    assert all(map(answer.startswith, prefixes))
    assert prefixes[-1] == answer or text.endswith("]")


def test_marker_stays_outside_a_final_code_block():
    assert cite_passages({CODE: PASSAGES[0]}).text == f"{CODE}\n\n[1]"


def test_sentences_keep_code_abbreviations_and_list_numbers_whole():
    expected = ["Cut wood, e.g. Oak, with v1.2.", "Then:", CODE, "1. Stop.", "2. Rest"]
    text = "{} {}\n{}\n\n{}\n{}".format(*expected)
    assert [text[s.start : s.end] for s in split_sentences(text)] == expected


@given(st.lists(st.sampled_from([*"aB.:|-。 \n\r\t\xa0", "```", "\n\n", "1. "])).map("".join))
def test_sentences_partition_the_text(text):
    sentences = [text[sentence.start : sentence.end] for sentence in split_sentences(text)]
    assert "".join("".join(sentences).split()) == "".join(text.split())


@pytest.mark.parametrize(
    ("text", "index", "max_tokens", "expected"),
    [
        ("One. Two. Three.\n\nFour.", 1, 99, "One. Two. Three."),
        ("One. Two. Three.", 1, 1, "Two."),
        ("`--depth <n>`: One.\n\nTwo.", 1, 99, "`--depth <n>`: … Two."),
        ("Do it in this way: one.\n\nTwo.", 1, 99, "Two."),
        ("gc.auto: One. Two.", 1, 1, "gc.auto: … Two."),
        (f"One.\n\nRun this.\n\n{CODE}\n\nTwo.", 1, 99, f"Run this.\n\n{CODE}"),
        (TABLE, 3, 1, TABLE.replace("| Osprey | 10 |\n", "")),
    ],
)
def test_quote_has_its_paragraph_term_and_header(text, index, max_tokens, expected):
    assert build_quote(text, index, max_tokens, TOKENIZER) == expected


def test_prompt_keeps_the_lines_of_code_only():
    passages = [Passage("a", "Prose", "One\nTwo"), Passage("b", "Code", "```\n# stop\nrun\n```")]
    assert format_passages(passages) == "Prose: One Two\nCode:\n  ```\n  # stop\n  run\n  ```"
