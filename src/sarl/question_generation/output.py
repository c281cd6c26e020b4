"""Select questions from the log of attempts, and publish the train and dev files.

An attempt has `row`, `dev`, and either `question` or `rejected` (the reason). If it fell back to
a one-hop question, it has the reason in a key of `_FALLBACK_LABELS`.
"""

import json
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from sarl.data.logs import write_jsonl
from sarl.data.scoring import normalize_tokens
from sarl.evaluation.records import Record
from sarl.utils.atomic_io import write_file_atomically
from sarl.utils.errors import SarlError
from sarl.utils.logging import logger

_FALLBACK_LABELS = {
    "linked_rejected": "A hop to another document",
    "titled_rejected": "A hop within a document",
    "unanswerable_rejected": "An unanswerable version",
}


def deduplicate_questions(attempts: list[Record]) -> list[Record]:
    """Return the attempts that have a question, keeping the first for each set of words."""
    distinct: dict[frozenset[str], Record] = {}
    for attempt in attempts:
        if "question" in attempt:
            words = frozenset(normalize_tokens(attempt["question"]["question"]))
            distinct.setdefault(words, attempt)
    return list(distinct.values())


def select_questions(attempts: list[Record], count: int) -> list[Record]:
    """Return the first `count` distinct questions' attempts, and log why others were dropped."""
    distinct = deduplicate_questions(attempts)
    reasons = Counter(attempt["rejected"] for attempt in attempts if "rejected" in attempt)
    reasons["the question is a duplicate"] = len(attempts) - reasons.total() - len(distinct)
    dropped = _format_reasons(reasons)
    if not (selected := distinct[:count]):
        raise SarlError(f"no question passed validation, so try a larger model: dropped {dropped}")
    if dropped:
        logger.info(f"Dropped {dropped}")
    for key, label in _FALLBACK_LABELS.items():
        if failures := _format_reasons(Counter(a[key] for a in attempts if key in a)):
            logger.info(f"{label} failed for {failures}")
    kinds = Counter(attempt["question"]["kind"] for attempt in selected)
    logger.info(f"Kept {', '.join(f'{n} {kind}' for kind, n in kinds.most_common())}")
    return selected


def require_replaceable(path: Path, attempts: list[Record]) -> None:
    """Raise `SarlError` if `path` exists, unless an interrupted run wrote it from `attempts`."""
    if not path.exists():
        return
    logged = {
        json.dumps(a["question"], ensure_ascii=False).encode() for a in attempts if "question" in a
    }
    if not (logged and path.is_file() and logged.issuperset(path.read_bytes().splitlines())):
        raise SarlError(f"{path} is already in use; choose another output file")


def publish_questions(selected: list[Record], train_path: Path, dev_path: Path) -> dict[Path, int]:
    """Write both files in full before either is renamed. Return each file's question count."""
    counts = {}
    with ExitStack() as stack:
        for path, is_dev in ((train_path, False), (dev_path, True)):
            if rows := [attempt["question"] for attempt in selected if attempt["dev"] == is_dev]:
                write_jsonl(stack.enter_context(write_file_atomically(path)), rows)
                counts[path] = len(rows)
    return counts


def _format_reasons(reasons: Counter[str]) -> str:
    return "; ".join(f"{n} because {reason}" for reason, n in reasons.most_common() if n)
