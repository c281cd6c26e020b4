"""The checks on a generated question that need no model. Each raises `QuestionRejectedError`."""

from collections.abc import Sequence

from sarl.data.scoring import cover_exact_match, f1, normalize_tokens
from sarl.data.types import Passage
from sarl.retrieval.bm25 import Bm25Index
from sarl.retrieval.terms import extract_terms

BLANK = "___"
MAX_ANSWER_WORDS, RETRIEVAL_TOP_K, MIN_ANSWER_F1 = 8, 20, 0.5
_PASSAGE_REFERENCES = ("passage", "snippet", "this example", "manual page", "this section")


class QuestionRejectedError(Exception):
    """A generated question or answer failed validation. The message is the reason."""


def validate_answer(answer: str, passage: Passage) -> None:
    # Not `contains_answer`: an answer that occurs only in the title is the passage's subject.
    if not normalize_tokens(answer) or not cover_exact_match(passage.text, answer):
        raise QuestionRejectedError("the answer is not in the passage")
    if len(answer.split()) > MAX_ANSWER_WORDS:
        raise QuestionRejectedError(f"the answer has over {MAX_ANSWER_WORDS} words")


def validate_question(question: str, hidden_texts: Sequence[str]) -> None:
    if not question.endswith(("?", "\uff1f", "\u061f", "\u3002")):
        raise QuestionRejectedError("the question does not end with a question mark")
    if BLANK in question or cover_exact_match(question, _PASSAGE_REFERENCES):
        raise QuestionRejectedError("the question refers to its passage")
    # "How do I force it?" does not give the option --force away.
    if any(
        t in question if t[:2] == "--" else cover_exact_match(question, t) for t in hidden_texts
    ):
        raise QuestionRejectedError("the question contains the answer")


def require_retrievable(question: str, passage: Passage, index: Bm25Index) -> None:
    """A question that cannot find its passage is usually too vague to have one answer."""
    if all(hit.text != passage.text for hit in index.search(question, RETRIEVAL_TOP_K)):
        raise QuestionRejectedError("a search for the question does not find its passage")


def require_same_answer(prediction: str, answers: Sequence[str]) -> None:
    """`prediction` must contain an answer and little else: a copied sentence proves nothing."""
    if not cover_exact_match(prediction, answers) or f1(prediction, answers) < MIN_ANSWER_F1:
        raise QuestionRejectedError("the model answers it differently from its passage")


def require_both_hops(question: str, first_hop: str, second_hop: str, bridge: str) -> None:
    """`question` must have half of the search terms that are particular to each hop."""
    terms, first_terms, second_terms, bridge_terms = (
        set(extract_terms(text)) for text in (question, first_hop, second_hop, bridge)
    )
    for own_terms in (first_terms - second_terms, second_terms - first_terms - bridge_terms):
        if not own_terms or 2 * len(own_terms & terms) < len(own_terms):
            raise QuestionRejectedError("the question omits a hop")
