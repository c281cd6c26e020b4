"""The phrases of a text that the hindsight teacher uses as queries, guesses and constraints."""

import re
from itertools import groupby

from sarl.retrieval.terms import extract_terms

_WORD = re.compile(r"[A-Z]\.(?= [A-Z])|\w(?:[\w'\u2019&-]|\.(?=\w))*|[^\w\s]")
# Lowercase words that may stand inside a name.
_CONNECTORS = frozenset({"of", "the", "de", "del", "la", "van", "von", "for"})


def get_terms(text: str) -> set[str]:
    return set(extract_terms(text))


def find_names(text: str) -> list[str]:
    """Return each distinct run of capitalized words and numbers in `text`, in order."""
    names = []
    for is_name, run in groupby(_WORD.finditer(text), _is_name_part):
        words = [word for word in run if word[0] not in _CONNECTORS]
        if is_name and words:
            names.append(re.sub("['\u2019]s$", "", text[words[0].start() : words[-1].end()]))
    return [name for name in dict.fromkeys(names) if extract_terms(name)]


def find_mention(title: str, text: str) -> str:
    """Return `title`, less a qualifier in parentheses, if `text` mentions it, and else ""."""
    name = title.partition(" (")[0].strip()
    pattern = rf"(?<!\w){re.escape(name)}(?!\w)"
    return name if extract_terms(name) and re.search(pattern, text, re.IGNORECASE) else ""


def find_key_phrases(question: str) -> list[str]:
    """Return the runs of words between the stop words and punctuation marks of `question`."""
    runs = groupby(_WORD.findall(question), lambda word: bool(extract_terms(word)))
    return list(dict.fromkeys(" ".join(run) for is_content, run in runs if is_content))


def _is_name_part(word: re.Match[str]) -> bool:
    return word[0][0].isupper() or word[0][0].isdigit() or word[0] in _CONNECTORS
