"""Parse a question, its gold answers and its history from the field's file formats."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from sarl.data.inline_passages import INLINE_ID_PREFIX, parse_inline_passages
from sarl.data.readers.rows import Row, Schema, parse_list
from sarl.data.types import MAX_QUESTION_CHARACTERS, History, Question

QUESTION_SCHEMA = Schema(
    {
        "question": ("question", "questions", "prompt", "query"),
        # Beside a column that is named as gold, `answer` is usually some system's prediction.
        "answers": (
            *("golden_answers", "gold_answers", "gold_answer", "ground_truth", "ground_truths"),
            *("expected_answer", "correct_answer", "reference_answer"),
            *("answers", "possible_answers", "final_answer", "reward_model", "reward_spec"),
            "answer",
        ),
        "id": ("id", "question_id", "questionid", "query_id", "task_id"),
        "gold_ids": ("gold_ids", "gold_id"),
        "dataset": ("dataset", "data_source"),
        "history": ("history",),
    },
    key="question",
)
_ALIAS_COLUMNS = ("answer_aliases", "aug_answer")
_ALIAS_SEPARATOR = "<|answer_split|>"  # DeepResearcher's
# The keys of an answer that is an object: TriviaQA's, SQuAD's, and verl's reward.
_ANSWER_KEYS = ("value", "aliases", "text", "ground_truth", "target")
_MAX_ANSWER_DEPTH = 4


class UnusableRowError(Exception):
    """A row is well formed, but cannot be asked or scored. The message completes "3 rows ..."."""


def parse_question(
    row: Row, default_dataset: str, need_answers: bool, keep_unanswerable: bool = False
) -> Question:
    """Return the row's question, or raise `UnusableRowError`.

    Args:
        row: A row with `QUESTION_SCHEMA`.
        default_dataset: The `dataset` of a row without one. Its directories prefix a default id.
        need_answers: Whether a row without a gold answer is unusable.
        keep_unanswerable: Whether a row that is marked unanswerable is usable. It has no golds.
    """
    row.require_columns("question")
    gold_ids = _parse_gold_ids(row)
    text, history = _parse_prompt(row)
    answers = _parse_answers(row, row.get("answers"))
    if "answers" not in row.schema.mapped_fields:
        answers += _parse_answers(row, [row.get(column) for column in _ALIAS_COLUMNS])
    if (is_unanswerable := _is_marked_unanswerable(row)) and not keep_unanswerable:
        raise UnusableRowError("marked unanswerable")
    _check_usable(row, text, is_scorable=bool(answers) or is_unanswerable or not need_answers)
    question = Question(
        id=row.get_id() or f"{Path(default_dataset).parent / Path(row.source).name}:{row.number}",
        question=text,
        answers=tuple(dict.fromkeys(answers)),
        gold_ids=tuple(dict.fromkeys(gold_ids)),
        dataset=row.get_text("dataset") or default_dataset,
        history=history,
        metadata=row.get_other_columns(excluded=_list_passage_columns(row, gold_ids)),
    )
    if len(question.prompt_text) > MAX_QUESTION_CHARACTERS:
        raise row.create_error(
            f"the question is over the limit of {MAX_QUESTION_CHARACTERS} characters"
        )
    if is_unanswerable:
        return replace(question, answers=(), gold_ids=(), unanswerable=True)
    return question


def _list_passage_columns(row: Row, gold_ids: list[str]) -> tuple[str, ...]:
    """HotpotQA's and MuSiQue's passages are a corpus, too large to keep with each question."""
    has_passages = any(gold_id.startswith(INLINE_ID_PREFIX) for gold_id in gold_ids)
    is_text = isinstance(row.get("context"), str) and "supporting_facts" not in row.fields
    return ("context", "paragraphs") if has_passages and not is_text else ()


def _is_marked_unanswerable(row: Row) -> bool:
    return (
        row.get_text("unanswerable").lower() in ("true", "yes", "1")
        or row.get_text("is_impossible").lower() == "true"
        or row.get_text("answerable").lower() == "false"
        or row.get("source") == "compose_chain_qa_invalid"  # ASearcher's
    )


def _check_usable(row: Row, question_text: str, is_scorable: bool) -> None:
    if row.find_column("final_answer") and row.get_text("file_name"):  # GAIA's
        raise UnusableRowError("in need of an attached file")
    if not question_text:
        raise UnusableRowError("with no question")
    if not is_scorable:
        raise UnusableRowError("with no answer")


def _parse_prompt(row: Row) -> tuple[str, History]:
    """Return the question's text and the chat history before it."""
    history, value = _parse_history(row, row.get_json("history")), row.get("question")
    if not (isinstance(value, list) and row.find_column("question") == "prompt"):
        return row.get_text("question"), history
    extra_info = row.fields.get("extra_info")
    if isinstance(extra_info, dict) and extra_info.get("question"):
        return row.convert_to_text("question", extra_info["question"]), history
    if not (messages := _parse_history(row, value)):
        return "", history
    # Search-R1 puts its instructions and the question in one message.
    last_message = messages[-1][1]
    return last_message.partition("Question:")[2].strip() or last_message, history + messages[:-1]


def _parse_history(row: Row, messages: Any) -> History:
    """Parse chat messages or [user, assistant] pairs. System messages are dropped."""
    if not isinstance(messages or [], list):
        raise row.create_error('"history" must be a list of messages')
    history: list[tuple[str, object]] = []
    for message in messages or []:
        if isinstance(message, list) and len(message) == 2:
            history += zip(("user", "assistant"), message, strict=True)
        elif isinstance(message, dict) and message.get("role") in ("user", "assistant", "system"):
            history.append((message["role"], message.get("content")))
        else:
            raise row.create_error(
                'a message needs "content", and "role" of user, assistant or system'
            )
    return tuple(
        (role, row.convert_to_text("history", text)) for role, text in history if role != "system"
    )


def _parse_answers(row: Row, value: object, depth: int = 0) -> list[str]:
    if depth > _MAX_ANSWER_DEPTH:
        raise row.create_error('"answers" is nested too deeply')
    if isinstance(value, dict):
        fields = row.create_child(value).fields
        if not (value := [fields[key] for key in _ANSWER_KEYS if key in fields]):
            raise row.create_error(f'"answers" is an object with none of {", ".join(_ANSWER_KEYS)}')
    if isinstance(value, list):
        return [answer for item in value for answer in _parse_answers(row, item, depth + 1)]
    texts = (row.convert_to_text("answers", item) for item in parse_list(value))
    aliases = (alias.strip() for text in texts for alias in text.split(_ALIAS_SEPARATOR))
    return [alias for alias in aliases if alias]


def _parse_gold_ids(row: Row) -> list[str]:
    if not row.find_column("gold_ids"):
        if "supporting_facts" not in row.fields and not isinstance(row.get("context") or "", str):
            return []  # "context" means something else, or no passage is marked as gold
        return [passage.id for passage, is_gold in parse_inline_passages(row) if is_gold]
    value = row.get("gold_ids")
    if isinstance(value, str) and value.lstrip().startswith("[") and "'" not in value:
        value = row.get_json("gold_ids")
    gold_ids = (row.convert_to_id("gold_ids", item) for item in parse_list(value))
    return [gold_id for gold_id in gold_ids if gold_id]
