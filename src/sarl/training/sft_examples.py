"""A warm-up's examples: replayed demonstrations, or those of the hindsight teacher."""

from collections.abc import Set
from pathlib import Path
from typing import NamedTuple

from sarl.agent.episode import Episode
from sarl.agent.tokenizer import Tokenizer
from sarl.config.settings import Settings, TrainingSettings
from sarl.evaluation.directory import Evaluation
from sarl.runs.directory import Run
from sarl.runs.trained_questions import get_question_key
from sarl.training.data import TrainingData
from sarl.training.demonstrations import read_demonstrations
from sarl.training.question_sampler import select_validation_keys
from sarl.training.replay import WeightedSequence, replay_demonstration
from sarl.training.teacher_sequences import build_teacher_sequences
from sarl.utils.errors import SarlError
from sarl.utils.logging import logger
from sarl.utils.progress import create_progress_bar


class Example(NamedTuple):
    question_key: int
    sequences: list[WeightedSequence]


def get_evaluation_limits(source: Path, settings: Settings) -> dict[str, int]:
    """Return the higher limits that keep every search, passage and thought of an evaluation."""
    stored, episodes = Evaluation(source).config["settings"], read_demonstrations(source)
    turns = [turn for episode in episodes for turn in episode.turns]
    limits = {
        "top_k": stored["top_k"],
        "max_turns": max(len(episode.turns) for episode in episodes),
        "passage_tokens": stored["passage_tokens"],
    }
    if any(turn.thought for turn in turns):
        limits["think_tokens"] = (
            stored["think_tokens"] or Settings.model_fields["think_tokens"].default
        )
    return {key: value for key, value in limits.items() if value > getattr(settings, key)}


def read_training_demonstrations(
    source: Path, settings: TrainingSettings, trained_keys: Set[int]
) -> list[Episode]:
    """Leave out the questions of a world that `train` validates on. A run has done so already."""
    demonstrations = read_demonstrations(source)
    if not source.is_dir() or Run.exists(source) or Evaluation.exists(source):
        return demonstrations
    keys = [get_question_key(episode.question) for episode in demonstrations]
    held_out = set(select_validation_keys(keys, settings.validation_size, trained_keys))
    return [e for key, e in zip(keys, demonstrations, strict=True) if key not in held_out]


async def build_replayed_examples(
    demonstrations: list[Episode], settings: Settings, tokenizer: Tokenizer
) -> list[Example]:
    examples = [
        Example(get_question_key(episode.question), sequences)
        for episode in demonstrations
        if (sequences := await replay_demonstration(episode, settings, tokenizer))
    ]
    if skipped_count := len(demonstrations) - len(examples):
        cause = "need more than max_turns, turn_tokens or max_context"
        if not examples:
            raise SarlError(f"all {skipped_count} demonstrations {cause}")
        logger.info(f"Left out {skipped_count} demonstrations that {cause}")
    return examples


async def build_teacher_examples(
    data: TrainingData, settings: Settings, tokenizer: Tokenizer
) -> list[Example]:
    """Demonstrate the training questions, which exclude those that `train` validates on."""
    questions = data.question_sampler.training
    examples = [
        Example(get_question_key(question.prompt_text), sequences)
        for question in create_progress_bar("demonstrating", "questions", len(questions), questions)
        if (
            sequences := await build_teacher_sequences(
                question, data.retriever, tokenizer, settings
            )
        )
    ]
    cause = "their gold passages, or a passage with a gold answer, within the episode's limits"
    if not examples:
        raise SarlError(f"for all {len(questions)} questions the teacher did not find {cause}")
    if skipped_count := len(questions) - len(examples):
        logger.info(f"Left out {skipped_count} questions: the teacher did not find {cause}")
    return examples
