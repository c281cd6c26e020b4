"""Find answers and bridges in a passage's structure, which a small model does poorly."""

import re
from collections.abc import Iterator
from itertools import islice

from sarl.data.scoring import cover_exact_match, normalize_tokens
from sarl.data.types import Passage
from sarl.question_generation.validation import MAX_ANSWER_WORDS
from sarl.retrieval.bm25 import Bm25Index

MIN_TERM_LETTERS, MIN_DESCRIPTION_WORDS, INTRODUCTION_PASSAGES = 3, 5, 3
MAX_TITLE_LOOKUPS, TITLE_TOP_K, MAX_TITLE_MATCHES = 8, 20, 3
_DEFINITION = re.compile(r"([^\n]{1,200}?): \S")
# An option, a name with a dot or an underscore, or a function, at the start of a term or alias.
_CODE_TERM = re.compile(
    r"(?:^|, )(?:class |`)?(--\w[\w-]*+|[^\W\d]\w*+(?:\.\w++)++|\w*_\w++|\w++(?=\((?!\d\w?\))))"
)
# A one-line code block that the sentence before it introduces.
_COMMAND = re.compile(r"[\w:]\n\n```\w*\n(?:[$#] |>>> )?(\w[^\n]*)\n```")
_INLINE_CODE = re.compile(r"(?<!`)`([^`\n]+)`(?!`)")
_PROPER_NAME = re.compile(r"\b[A-Z][\w-]*+(?: [A-Z][\w-]*+)*")
# "See also ls(1)." says nothing by which its target could be described.
_CROSS_REFERENCE = re.compile(r"\b[Ss]ee\b.*?(?:\.\s|$)", re.MULTILINE)
# What follows the name in a title or a link: "ls(1) Manual", "open()", "re — Regular expressions".
_NAME_SUFFIX = re.compile(r"(\(\d?\w?\)| [\u2014\u2013|-] |: ).*")


def find_task_answers(passage: Passage, index: Bm25Index) -> tuple[str, ...]:
    """Return the names of the option or function that `passage` defines, or its command."""
    if (definition := _DEFINITION.match(passage.text)) and (
        terms := tuple(filter(_is_distinctive, _CODE_TERM.findall(definition[1])))
    ):
        # Every chunk of a definition repeats the term, and only the first says what it is for.
        row_index = index.store.find_row_index(passage)
        if not (
            row_index and index.get_passage(row_index - 1).text.startswith(definition[1] + ":")
        ):
            return terms
    return tuple(islice(filter(_is_distinctive, _COMMAND.findall(passage.text)), 1))


def find_code_spans(passage: Passage) -> list[str]:
    """Return the inline code that occurs once in the passage, and not in its title."""
    text = f"{passage.title} {passage.text}"
    spans = filter(_is_distinctive, _INLINE_CODE.findall(passage.text))
    return [span for span in spans if text.count(span) == 1]


def get_document_name(title: str) -> str:
    """Return the name that the heading path or link text `title` starts with."""
    return _NAME_SUFFIX.sub("", title).strip("` ")


def find_bridges(passage: Passage, index: Bm25Index) -> Iterator[tuple[str, list[Passage]]]:
    """Yield each name in `passage` of another document or section, with that one's passages.

    Links come first, then names that are the title of a document.
    """
    text = _CROSS_REFERENCE.sub("", passage.text)
    if len(normalize_tokens(text)) < MIN_DESCRIPTION_WORDS:
        return
    for link in index.get_links(passage):
        if link.text not in text:
            continue
        name = get_document_name(link.text)
        targets = [target for target in index.page(link.url) if link.anchor in ("", target.anchor)]
        # The text of a link such as "here" names nothing.
        yield name, [t for t in targets if _has_words(f"{t.title} {t.text[:200]}", name)]
    names = dict.fromkeys(_INLINE_CODE.findall(text) + _PROPER_NAME.findall(text))
    for name in islice(filter(_is_distinctive, names), MAX_TITLE_LOOKUPS):
        hits = index.search(name, TITLE_TOP_K)
        titles = {hit.page: get_document_name(hit.title) for hit in hits}
        pages = [page for page, title in titles.items() if _has_words(title, name)]
        # A name in many titles is the whole corpus's subject.
        for page in pages if len(pages) <= MAX_TITLE_MATCHES else ():
            if page != passage.page and _split_words(titles[page]) == _split_words(name):
                yield name, index.page(page)


def find_introduction(passage: Passage, index: Bm25Index) -> Passage | None:
    """Return another passage, at the start of the same document, that says what its name is."""
    name = get_document_name(passage.title)
    for other in index.page(passage.page)[:INTRODUCTION_PASSAGES]:
        is_prose = not other.has_layout and len(other.text.split()) >= MIN_DESCRIPTION_WORDS
        if is_prose and other.id != passage.id and cover_exact_match(other.text, name):
            return other
    return None


def _is_distinctive(text: str) -> bool:
    """Scoring ignores punctuation, so an answer such as `-n` would match unrelated text."""
    words = normalize_tokens(text)
    return len("".join(words)) >= MIN_TERM_LETTERS and len(words) <= MAX_ANSWER_WORDS


def _split_words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _has_words(text: str, name: str) -> bool:
    return _is_distinctive(name) and set(_split_words(name)) <= set(_split_words(text))
