"""Content-defined chunking: an edit changes only the chunks near it.

Greedy packing would shift every later boundary. Here the candidate boundaries are ranked by a
hash of the text around them, and one is cut only if the span that encloses it is still too long.
"""

import hashlib
import re
import zlib
from collections.abc import Callable
from itertools import accumulate, pairwise

MIN_CHUNK_BYTES = 16
_HASH_WINDOW_BYTES = 32
_PARAGRAPH_END = r"\n[^\S\n]*\n\s*"
# Not after an initial or an abbreviation such as "Dr.", and not before a lower-case word.
_SENTENCE_END = (
    r"(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)(?<=[.!?])[\"')\u201d]?\s++(?![a-z])"
    r"|[\u3002\uff01\uff1f]+[\u201d\u300d]?\s*"
)
# The boundary patterns in order of preference, each with whether it may leave a short chunk.
_BOUNDARY_LEVELS = [
    (re.compile(pattern), allows_short_chunk)
    for pattern, allows_short_chunk in (
        (_PARAGRAPH_END, False),
        (r"(?<=[.!?\u3002\uff01\uff1f])\r?\n\s*", False),
        (_SENTENCE_END, False),
        (r"\n\s*", False),
        (rf"{_PARAGRAPH_END}|{_SENTENCE_END}", True),
        (r"[,;:]\s+|[\u3001\uff0c\uff1b]", False),
        (r"\s+", False),
        (r"\s+", True),
    )
]


def hash_content(*parts: str) -> str:
    """Return the 16 hexadecimal digits that a generated passage id derives from `parts`."""
    return hashlib.blake2b("\n".join(parts).encode(), digest_size=8).hexdigest()


def split_text(text: str, max_bytes: int, level: int = 0) -> list[str]:
    """Split `text` into stripped chunks of at most `max_bytes` UTF-8 bytes.

    Args:
        text: The text to split. Only the whitespace between chunks is lost.
        max_bytes: At least `MIN_CHUNK_BYTES`. Most chunks have over a third of it.
        level: The index of the first entry of `_BOUNDARY_LEVELS` to try.
    """
    text = text.strip()
    if len(content := text.encode()) <= max_bytes:
        return [text] if text else []
    if level == len(_BOUNDARY_LEVELS):
        return _split_at_characters(content, max_bytes)
    pattern, allows_short_chunk = _BOUNDARY_LEVELS[level]
    min_bytes = 1 if allows_short_chunk else max_bytes // 3
    cuts = _choose_cuts(content, _find_boundaries(text, pattern), min_bytes, max_bytes)
    return [
        chunk
        for start, end in pairwise(cuts)
        for chunk in split_text(content[start:end].decode(), max_bytes, level + 1)
    ]


def pack_parts(
    parts: list[str],
    separator: str,
    max_bytes: int,
    is_preferred_cut: Callable[[str], bool] = lambda left_part: True,
    level: int = 0,
) -> list[str]:
    """Join consecutive `parts`, each of at most `max_bytes`, into chunks of at most `max_bytes`.

    Args:
        is_preferred_cut: Whether the boundary after a part is tried before the others.
        level: Levels 0 and 2 cut only there, and levels 0 and 1 leave no short chunk.
    """
    content = separator.join(parts).encode()
    if len(content) <= max_bytes or len(parts) == 1:
        return [content.decode()] if parts else []
    offsets = accumulate(len((part + separator).encode()) for part in parts[:-1])
    part_indices = {
        offset: index
        for index, offset in enumerate(offsets, 1)
        if level % 2 or is_preferred_cut(parts[index - 1])
    }
    content += separator.encode()
    min_bytes = max_bytes // 3 if level < 2 else 1
    cuts = _choose_cuts(content, [*part_indices], min_bytes, max_bytes + len(separator))
    return [
        chunk
        for start, end in pairwise([0, *map(part_indices.get, cuts[1:-1]), len(parts)])
        for chunk in pack_parts(parts[start:end], separator, max_bytes, is_preferred_cut, level + 1)
    ]


def _find_boundaries(text: str, pattern: re.Pattern[str]) -> list[int]:
    """Return the byte offset of the end of each match."""
    ends = [0, *(match.end() for match in pattern.finditer(text))]
    return list(accumulate(len(text[start:end].encode()) for start, end in pairwise(ends)))


def _choose_cuts(content: bytes, offsets: list[int], min_bytes: int, max_bytes: int) -> list[int]:
    """Return the sorted offsets to cut at, including 0 and `len(content)`."""

    def hash_window(offset: int) -> int:
        return zlib.crc32(
            content[max(0, offset - _HASH_WINDOW_BYTES) : offset + _HASH_WINDOW_BYTES]
        )

    cuts, is_cut = [0, len(content)], bytearray(len(content) + 1)
    is_cut[0] = is_cut[-1] = 1
    for offset in sorted(offsets, key=hash_window):
        # The distances to the nearest cuts, capped at `max_bytes` to keep the search local.
        start = is_cut.rfind(1, max(0, offset - max_bytes), offset + 1)
        end = is_cut.find(1, offset, offset + max_bytes)
        left_bytes = offset - start if start >= 0 else max_bytes
        right_bytes = end - offset if end >= 0 else max_bytes
        if left_bytes + right_bytes > max_bytes and min(left_bytes, right_bytes) >= min_bytes:
            is_cut[offset] = 1
            cuts.append(offset)
    return sorted(cuts)


def _split_at_characters(content: bytes, max_bytes: int) -> list[str]:
    chunks, start = [], 0
    while start < len(content):
        chunks.append(content[start : start + max_bytes].decode(errors="ignore"))
        start += len(chunks[-1].encode())
    return chunks
