"""The multi-hop study's training and validation questions, drawn from the training files."""

import random
from dataclasses import replace
from pathlib import Path

from sarl.data.logs import write_jsonl
from sarl.data.questions import read_questions
from sarl.methods.teacher import is_guessable
from sarl.runs.trained_questions import get_question_key
from sarl.utils.atomic_io import create_directory_atomically

# The number of validation questions of each set. None of them is guessable.
VALIDATION_COUNTS = {"nq": 30, "hotpotqa": 40, "2wiki": 40, "musique": 25}
# Training keeps this fraction of the single-hop and the guessable questions.
EASY_QUESTION_FRACTION = 0.3


def write_splits(data_directory: Path, output_directory: Path) -> None:
    """Write train.jsonl and validation.jsonl. A tenth of each set is never trained on."""
    training, validation, rng = [], [], random.Random(0)
    for dataset, count in VALIDATION_COUNTS.items():
        questions = read_questions(data_directory / f"{dataset}-train.jsonl")
        questions.sort(key=lambda question: get_question_key(question.prompt_text))
        held_out_count = len(questions) // 10
        held_out = [q for q in questions[:held_out_count] if not is_guessable(q)]
        validation += [replace(question, dataset=dataset) for question in held_out[:count]]
        for question in questions[held_out_count:]:
            is_easy = dataset == "nq" or is_guessable(question)
            if rng.random() < (EASY_QUESTION_FRACTION if is_easy else 1):
                training.append(question)
    with create_directory_atomically(output_directory) as staging:
        for name, questions in (("train", training), ("validation", validation)):
            write_jsonl(staging / f"{name}.jsonl", [question.to_row() for question in questions])
