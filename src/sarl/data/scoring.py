"""Answer scores: `em`, `f1` and `cover_em` compare values, and `squad_*` are the published rule.

Each score takes a prediction and one or more gold answers, and returns the best over the golds.
"""

import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from sarl.data.answer_tokens import (
    UNIT_SYMBOLS,
    UNSPACED_CHARACTER,
    Tokens,
    contains_digit,
    may_contain,
    tokenize_canonically,
    tokenize_literally,
)
from sarl.data.types import Passage, Question

# Increment when any score changes for any input: saved evaluations are then rescored on reading.
SCORING_VERSION = 2
Golds = str | Iterable[str]
_TokenPairs = Iterator[tuple[list[str], list[str]]]
_ARTICLES = frozenset({"a", "an", "the"})
_NO_PARTIAL_CREDIT = (["yes"], ["no"], ["noanswer"])


def exact_match(prediction: str, golds: Golds) -> float:
    """Return 1.0 if `prediction` has the same words and values as a gold answer, else 0.0."""
    return float(any(tokens == gold for tokens, gold in _pair_tokens(prediction, golds)))


def f1(prediction: str, golds: Golds) -> float:
    """Return the best token-level F1 over the gold answers."""
    return max((_compute_f1(*pair) for pair in _pair_tokens(prediction, golds)), default=0.0)


def cover_exact_match(prediction: str, golds: Golds) -> float:
    """Return 1.0 if `prediction` contains a gold answer as consecutive whole tokens, else 0.0."""
    candidates = (gold for gold in _iterate_golds(golds) if may_contain(prediction, gold))
    return float(any(_contains_tokens(*pair) for pair in _pair_tokens(prediction, candidates)))


def contains_answer(passage: Passage, answers: Golds) -> bool:
    """Return whether the passage's title or text contains one of `answers` as whole tokens."""
    return bool(cover_exact_match(f"{passage.title}\n{passage.text}", answers))


def is_evidence(passage: Passage, question: Question) -> bool:
    """Return whether the passage is one of the question's gold passages or has a gold answer."""
    if question.unanswerable:
        return False
    return passage.id in question.gold_ids or contains_answer(passage, question.answers)


def squad_exact_match(prediction: str, golds: Golds) -> float:
    """Return exact match under SQuAD's normalization, which deletes all punctuation."""
    return float(any(tokens == gold for tokens, gold in _pair_squad_tokens(prediction, golds)))


def squad_f1(prediction: str, golds: Golds) -> float:
    """Return token-level F1 under SQuAD's normalization."""
    return max((_compute_f1(*pair) for pair in _pair_squad_tokens(prediction, golds)), default=0.0)


SCORES: dict[str, Callable[[str, Golds], float]] = {
    "em": exact_match,
    "f1": f1,
    "cover_em": cover_exact_match,
    "squad_em": squad_exact_match,
    "squad_f1": squad_f1,
}


def normalize_tokens(text: str) -> list[str]:
    """Return the tokens of `text` under SQuAD's normalization, extended to Unicode.

    The validation splits of stored runs depend on this exact behaviour.
    """
    unpunctuated = "".join(
        character
        for character in unicodedata.normalize("NFKC", text).lower()
        if character not in string.punctuation and unicodedata.category(character)[0] != "P"
    )
    return _remove_tokens(UNSPACED_CHARACTER.sub(r" \1 ", unpunctuated).split(), _ARTICLES)


def _iterate_golds(golds: Golds) -> Iterable[str]:
    return [golds] if isinstance(golds, str) else golds


def _pair_tokens(prediction: str, golds: Golds) -> _TokenPairs:
    """Lazily yield (prediction tokens, gold tokens) for each gold answer and tokenization."""
    for gold in _iterate_golds(golds):
        has_values = contains_digit(gold)
        literal = tokenize_literally(prediction), tokenize_literally(gold)
        if not (pair := _remove_optional_tokens(*literal, has_values))[1]:
            yield from _pair_verbatim(prediction, gold)
            continue
        yield pair
        canonical = (
            tokenize_canonically(prediction, has_values),
            tokenize_canonically(gold, has_values),
        )
        if canonical != literal and (pair := _remove_optional_tokens(*canonical, has_values))[1]:
            yield pair


def _remove_optional_tokens(
    tokens: Tokens, gold: Tokens, has_values: bool
) -> tuple[list[str], list[str]]:
    """Remove articles, and units if only one side has any: 46 matches 46%, but $46 does not."""
    ignored = _ARTICLES
    if len(gold) > 1 and gold[-1] == "a":  # "Vitamin A"
        ignored -= {"a"}
    if has_values and UNIT_SYMBOLS.isdisjoint(gold) != UNIT_SYMBOLS.isdisjoint(tokens):
        ignored |= UNIT_SYMBOLS
    return _remove_tokens(tokens, ignored), _remove_tokens(gold, ignored)


def _pair_squad_tokens(prediction: str, golds: Golds) -> _TokenPairs:
    tokens = normalize_tokens(prediction)
    for gold in _iterate_golds(golds):
        if gold_tokens := normalize_tokens(gold):
            yield tokens, gold_tokens
        else:
            yield from _pair_verbatim(prediction, gold)


def _pair_verbatim(prediction: str, gold: str) -> _TokenPairs:
    """A gold answer with no tokens, such as "The" or "!!!", matches only itself."""
    if gold.strip():
        yield [prediction.strip().lower()], [gold.strip().lower()]


def _remove_tokens(tokens: Sequence[str], ignored: frozenset[str]) -> list[str]:
    return [token for token in tokens if token not in ignored]


def _contains_tokens(tokens: list[str], gold: list[str]) -> bool:
    # Substring search is linear, unlike comparing a slice at each position.
    text, phrase = "\t".join(["", *tokens, ""]), "\t".join(["", *gold])
    return f"{phrase}\t" in text or f"{phrase}'s\t" in text


def _compute_f1(tokens: list[str], gold: list[str]) -> float:
    if tokens in _NO_PARTIAL_CREDIT or gold in _NO_PARTIAL_CREDIT:
        return float(tokens == gold)
    if set(gold).isdisjoint(tokens):
        return 0.0
    return 2 * (Counter(tokens) & Counter(gold)).total() / (len(tokens) + len(gold))
