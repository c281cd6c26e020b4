"""Answers that quote a passage: the model chooses a sentence, and the loop copies its context."""

import re
from dataclasses import dataclass
from itertools import pairwise

from sarl.agent import protocol
from sarl.agent.tokenizer import Tokenizer
from sarl.agent.transcript import Transcript

ELLIPSIS = "…"
# The model chooses among the sentences by this many of their first tokens.
OPTION_TOKENS = 32
_BLOCK = re.compile(
    r"(?P<code>^[ \t]*(?P<fence>`{3,})(?s:.*?)(?:\n[ \t]*(?P=fence)|\Z))"
    r"|\S.*(?:\n(?![ \t]*(?:\n|```)).*)*",
    re.MULTILINE,
)
# The end of a sentence, or the start of a table row or a list item.
_SENTENCE_BREAK = re.compile(
    r"(?<=[.!?])(?<!e\.g\.)(?<!i\.e\.)(?<!\n\d\.)(?<!^\d\.)\s++(?![a-z])|(?<=[\u3002\uff01\uff1f])"
    r"|\n(?=[ \t]*(?:\||[-*] |\d+\. ))"
)
# Four plain words in a row make a clause, not a term.
_DEFINED_TERM = re.compile(
    r"(?:(?!(?:\b[a-z]+,? ){3}[a-z])(?:`[^`\n]*`|[^`\n.]|\.(?! ))){1,300}?:(?=\s)", re.IGNORECASE
)
_TABLE_HEADER = re.compile(r"^\|.*\n\|[-:| ]+\n(?=(?:\|.*\n)*\Z)", re.MULTILINE)


@dataclass(frozen=True)
class Sentence:
    """A sentence, list item, table row or whole code block, as offsets into a passage's text."""

    start: int
    end: int
    paragraph: int
    """A code block, or a block that a colon introduces, continues the paragraph before it."""


def split_sentences(text: str) -> list[Sentence]:
    sentences, paragraph = list[Sentence](), 0
    for block in _BLOCK.finditer(text):
        is_introduced = bool(sentences) and text[sentences[-1].end - 1] == ":"
        paragraph += not (block["code"] or is_introduced)
        breaks = () if block["code"] else _SENTENCE_BREAK.finditer(block[0])
        for start, end in pairwise([0, *(match.end() for match in breaks), len(block[0])]):
            if length := len(block[0][start:end].rstrip()):
                offset = block.start() + start
                sentences.append(Sentence(offset, offset + length, paragraph))
    return sentences


async def generate_quote(context: Transcript, text: str, max_tokens: int) -> str:
    """Let the model start to quote a sentence of `text`, and return that sentence in context.

    Sampling is constrained to the sentences of `text`, which must not be blank.
    """
    sentences, tokenizer = split_sentences(text), context.tokenizer
    # A model quotes a definition without its term.
    term_end = term.end() if (term := _DEFINED_TERM.match(text)) else 0
    options: dict[str, int] = {}
    for index, sentence in enumerate(sentences):
        option = text[max(sentence.start, term_end) : sentence.end] or text[: sentence.end]
        options.setdefault(_format_option(option, tokenizer), index)
    chosen_index = list(options.values())[await context.sample_choice(list(options))]
    return build_quote(text, chosen_index, max_tokens, tokenizer)


def build_quote(text: str, index: int, max_tokens: int, tokenizer: Tokenizer) -> str:
    """Return sentence `index` of `text`, whole, with as much of its paragraph as fits `max_tokens`.

    The term that `text` defines, and the header of a quoted table row, are always included.
    """
    sentences = split_sentences(text)
    chosen = sentences[index]
    start, end = chosen.start, chosen.end
    # Nearest first, and of two equally near, the later one.
    for other_index in sorted(range(len(sentences)), key=lambda i: (abs(i - index), -i)):
        other = sentences[other_index]
        extended = min(start, other.start), max(end, other.end)
        fits = len(tokenizer.encode_text(text[slice(*extended)])) <= max_tokens
        if other.paragraph == chosen.paragraph and fits:
            start, end = extended
    quote = text[start:end]
    if quote.startswith("|") and (header := _TABLE_HEADER.search(text[:start])):
        quote = header[0] + quote
    if (term := _DEFINED_TERM.match(text)) and term.end() <= start:
        separator = "\n\n" if quote.lstrip().startswith(("```", "|")) else " "
        quote = f"{term[0]} {ELLIPSIS}{separator}{quote}"
    return quote


def _format_option(sentence: str, tokenizer: Tokenizer) -> str:
    """Return one line, so that no option is a prefix of another. It has no special tokens."""
    option = protocol.escape_tags(tokenizer.trim(" ".join(sentence.split()), OPTION_TOKENS))
    if tokenizer.encode_template_text(option) != tokenizer.encode_text(option):
        option = re.sub(r"\W+", " ", option)
    return f"{option}\n"
