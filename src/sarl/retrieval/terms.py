"""Search terms: stemmed English words, whole identifiers, and n-grams for unspaced scripts."""

import re
import unicodedata
from itertools import pairwise

import tantivy

_QUESTION_WORDS = "who what when where which whom whose why how did does do has have had were from"
# Kana, Han and Hangul. Korean has spaces, but its particles attach to the preceding word.
_CJK = re.compile("[\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\U00020000-\U000323af]+")
# Thai, Lao, Myanmar and Khmer. One of their letters means nothing, so they get only bigrams.
_SOUTHEAST_ASIAN = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]+")
# C++, C#, 1.4.2, --dry-run, and os.path.join or core.editor.
_IDENTIFIER = re.compile(
    r"\b[A-Za-z]++(?:\+\+|#)|(?<![\d.])\d++(?:\.\d++)++|(?<![\w-])--\w[\w-]*+"
    r"|\b[A-Za-z_]\w++(?:\.[A-Za-z_]\w++)++"
)
# Far quicker than `_IDENTIFIER`, and most prose does not match.
_IDENTIFIER_HINT = re.compile(r"\.\w|\+\+|#|--")
# The tokenizer splits at punctuation, so an identifier's is spelled out.
_SPELLED_PUNCTUATION = str.maketrans({"+": "qp", "#": "qs", ".": "qd", "-": "qh", "_": "qu"})


def create_analyzer() -> tantivy.TextAnalyzer:
    """Return the analyzer for the output of `expand_terms`."""
    builder = tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.simple())
    for step in (
        tantivy.Filter.lowercase(),
        tantivy.Filter.ascii_fold(),
        tantivy.Filter.stopword("english"),
        tantivy.Filter.custom_stopword(_QUESTION_WORDS.split()),
        tantivy.Filter.stemmer("english"),
    ):
        builder = builder.filter(step)
    return builder.build()


_ANALYZER = create_analyzer()


def extract_terms(text: str) -> list[str]:
    """Return the terms of `text`, as the store indexes them."""
    return _ANALYZER.analyze(expand_terms(text))


def expand_terms(text: str) -> str:
    """Return `text` with the terms that splitting it into words would miss.

    A CJK run is replaced by its unigrams and bigrams, which needs no dictionary. Other terms are
    only appended, so a query matches the same passages in an index that lacks them.
    """
    extra_terms = []
    if not text.isascii():
        text = _CJK.sub(_join_ngrams, unicodedata.normalize("NFKC", text))
        for run in _SOUTHEAST_ASIAN.findall(text):
            # As code points, because the tokenizer would split a bigram at a tone mark.
            extra_terms += [f"{ord(first):04x}{ord(second):04x}" for first, second in pairwise(run)]
    if _IDENTIFIER_HINT.search(text):
        extra_terms += [name.translate(_SPELLED_PUNCTUATION) for name in _IDENTIFIER.findall(text)]
    return " ".join([text, *extra_terms])


def _join_ngrams(match: re.Match[str]) -> str:
    run = match[0]
    return f" {' '.join([*run, *map(str.__add__, run, run[1:])])} "
