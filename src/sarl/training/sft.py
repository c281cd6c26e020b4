"""The warm-up: supervised fine-tuning on demonstrations."""

import hashlib
import math
import os
import random
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from sarl.api.defaults import read_explicit_settings
from sarl.config.resolution import Config
from sarl.config.settings import TrainingSettings
from sarl.data.memory_rows import RowSource
from sarl.data.questions import Columns
from sarl.evaluation.directory import Evaluation
from sarl.inference.local.scheduler import run_sync
from sarl.methods import can_abstain
from sarl.model import artifacts, logprobs
from sarl.model.policy import Policy
from sarl.retrieval.retriever import Index
from sarl.runs.directory import TrainerState
from sarl.runs.trained_questions import read_trained_question_keys
from sarl.training.checkpoints import load_optimizer
from sarl.training.configuration import resolve_training_configuration
from sarl.training.data import DataConfig, TrainingData
from sarl.training.interrupts import SignalHandler, TrainingInterrupt
from sarl.training.optimizer import Optimizer
from sarl.training.sft_examples import (
    Example,
    build_replayed_examples,
    build_teacher_examples,
    get_evaluation_limits,
    read_training_demonstrations,
)
from sarl.training.sft_output import WarmupOutput
from sarl.utils.errors import SarlError
from sarl.utils.logging import logger


def warm_up(
    source: RowSource,
    out: str | os.PathLike[str],
    *,
    index: Index | None = None,
    columns: Columns = None,
    preset: str | None = None,
    config: Config = None,
    **overrides: Any,
) -> Path:
    """Fine-tune on a file of trajectories, a run, an evaluation or a world, into `out`.

    With `index`, `source` holds questions, as in `train`, and the hindsight teacher demonstrates
    them. If an earlier call with the same arguments was interrupted, continue from its checkpoint.
    """
    configuration = resolve_training_configuration(preset, config, overrides, is_warm_up=True)
    if can_abstain(configuration.settings):
        raise SarlError(
            f"{configuration.settings.method} has no warm-up: `sarl train` supervises it directly"
        )
    if index is None and Evaluation.exists(path := _get_single_path(source)):
        limits = get_evaluation_limits(path, configuration.settings)
        explicit = read_explicit_settings(config, overrides)
        if limits := {key: value for key, value in limits.items() if key not in explicit}:
            logger.info(f"To keep the evaluation's episodes whole, using {limits}")
            configuration = resolve_training_configuration(preset, config, limits | overrides, True)
    settings, weights = configuration.settings, configuration.source.weights
    with WarmupOutput(Path(out), settings).open() as output:
        trained_keys = read_trained_question_keys(configuration.source)
        if index is None:
            episodes = read_training_demonstrations(path, settings, trained_keys)
            build_examples = partial(build_replayed_examples, episodes)
        else:
            data_config = DataConfig.from_arguments(source, index, None, columns)
            data = TrainingData(data_config, settings, trained_keys)
            build_examples = partial(build_teacher_examples, data)
        checkpoint = output.latest_checkpoint
        policy = Policy(str(checkpoint / "model") if checkpoint else weights, settings, True)
        examples = run_sync(build_examples(settings, policy.tokenizer))
        state = output.restore_state(
            {
                "model": artifacts.compute_fingerprint(weights),
                "demonstrations": hashlib.sha256(repr(examples).encode()).hexdigest(),
            }
        )
        base = None
        if policy.has_adapter:
            base = output.pin_base(artifacts.get_adapter_base(weights) or weights)
            policy.set_adapter_base(base)
        optimizer = Optimizer(policy, settings)
        logger.info(configuration.description)
        if checkpoint:
            load_optimizer(checkpoint, policy, optimizer)
            logger.info(f"Resuming after step {state.step}")
        logger.info(
            f"Warming up {settings.model} for {settings.method} on {len(examples)} demonstrations"
        )
        with SignalHandler() as signals:
            _train(policy, optimizer, examples, settings, state, output, signals)
            for batch in islice(_iterate_batches(examples, settings), state.step):
                trained_keys.update(example.question_key for example in batch)
            output.publish(policy, base, trained_keys)
    return Path(out)


def _get_single_path(source: RowSource) -> Path:
    paths = source if isinstance(source, list | tuple) else [source]
    if len(paths) != 1 or not isinstance(paths[0], str | os.PathLike):
        raise SarlError("give one source of demonstrations, or questions with --index")
    return Path(paths[0])


def _iterate_batches(
    examples: list[Example], settings: TrainingSettings
) -> Iterator[list[Example]]:
    """Yield batches without end, shuffled anew in each epoch."""
    rng, queue = random.Random(settings.seed), list[Example]()
    batch_size = min(settings.questions_per_step, len(examples))
    while True:
        if len(queue) < batch_size:
            queue += rng.sample(examples, len(examples))
        batch, queue = queue[:batch_size], queue[batch_size:]
        yield batch


def _train(
    policy: Policy,
    optimizer: Optimizer,
    examples: list[Example],
    settings: TrainingSettings,
    state: TrainerState,
    output: WarmupOutput,
    signals: SignalHandler,
) -> None:
    """Advance `state` to the step or time limit. Save every `save_minutes` and on a signal."""
    steps_per_epoch = math.ceil(len(examples) / settings.questions_per_step)
    max_steps = settings.steps or (math.inf if settings.minutes else steps_per_epoch)
    max_seconds = 60 * (settings.minutes or math.inf)
    start_time, saved_at = time.monotonic() - state.seconds, state.seconds
    batches = islice(_iterate_batches(examples, settings), state.step, None)
    try:
        while state.step < max_steps and state.seconds < max_seconds:
            if state.seconds - saved_at >= 60 * settings.save_minutes:
                output.save_checkpoint(policy, optimizer, state)
                saved_at = state.seconds
            with policy.interruptible(signals.raise_if_pending):
                loss = _accumulate_gradient(policy, next(batches), settings.micro_batch_tokens)
            if not math.isfinite(optimizer.update(state.step + 1)):
                raise SarlError("the gradient is not finite; try a lower learning_rate")
            state.step, state.seconds = state.step + 1, time.monotonic() - start_time
            logger.info(f"step {state.step:4}  loss {loss:.3f}")
    except TrainingInterrupt:
        output.save_checkpoint(policy, optimizer, state)
        logger.info(f"Stopped and saved at step {state.step}; run the same command to continue")
        raise


def _accumulate_gradient(
    policy: Policy, batch: list[Example], micro_batch_tokens: int | None
) -> float:
    """Backpropagate the weighted mean cross-entropy of the batch's targets, and return it."""
    rows = [row for example in batch for row in example.sequences]
    weights = torch.tensor([weight for row in rows for weight in row.weights], device=policy.device)
    return logprobs.backward(
        policy,
        [row.sequence for row in rows],
        micro_batch_tokens,
        lambda indices, scores: -(weights[indices] * scores).sum() / len(weights),
    )
