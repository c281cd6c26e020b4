"""One rank of a training job. A new run is written only after all of its inputs are checked."""

from collections.abc import Set
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from sarl.config.settings import Settings
from sarl.distributed.process_group import ProcessGroup
from sarl.evaluation.judge import attach_judge
from sarl.model import artifacts
from sarl.model.policy import Policy
from sarl.runs.directory import INITIAL_MODEL_DIRECTORY, DataManifest, Run, TrainerState
from sarl.runs.initial_model import InitialModel, list_initial_model_candidates, pin_initial_model
from sarl.runs.model_source import describe_weights
from sarl.runs.trained_questions import (
    read_question_keys,
    read_trained_question_keys,
    write_question_keys,
)
from sarl.training.checkpoints import finalize_checkpoint, find_latest_checkpoint, load_optimizer
from sarl.training.configuration import TrainingConfiguration
from sarl.training.data import DataConfig, TrainingData
from sarl.training.loop import TrainingLoop
from sarl.training.question_sampler import QuestionSampler
from sarl.training.resume import pin_dependent_runs, verify_inputs
from sarl.training.trackers import open_tracker
from sarl.training.trainer import Trainer
from sarl.utils.atomic_io import lock_directory, require_unused
from sarl.utils.errors import SarlError
from sarl.utils.logging import logger

MAX_TEACHER_EPOCHS = 2


@dataclass(frozen=True)
class TrainingJob:
    path: Path
    settings: Settings
    data: DataConfig
    new_run: TrainingConfiguration | None
    """None for a resume."""


def require_new_run(path: Path) -> None:
    if Run.exists(path):
        raise SarlError(f"{path} already holds a run; use --resume, or choose another directory")
    require_unused(path)


def run_worker(job: TrainingJob, process_group: ProcessGroup) -> None:
    """Create or resume the run, and train it to its limit. Every rank must call this."""
    path, new_run = job.path, job.new_run
    on_main, on_all = process_group.run_on_main_and_broadcast, process_group.run_and_sync_errors
    with ExitStack() as main_rank_lock:

        def lock_run() -> None:
            main_rank_lock.enter_context(lock_directory(path, "trained"))

        if new_run:
            on_main(lambda: require_new_run(path))
            trained_keys = on_main(lambda: read_trained_question_keys(new_run.source))
        else:
            on_main(lock_run)
            trained_keys = on_main(lambda: read_question_keys(path))
        data = on_all(lambda: TrainingData(job.data, job.settings, trained_keys, bool(new_run)))
        if new_run:
            initial_model, inputs = on_main(lambda: _inspect_new_inputs(new_run, data))
            checkpoint, state = None, TrainerState()
            limit = MAX_TEACHER_EPOCHS * data.question_sampler.steps_per_epoch
            steps = {"teacher_steps": min(job.settings.teacher_steps, limit)}
            job = replace(job, settings=job.settings.model_copy(update=steps))
        else:
            initial_model, inputs = on_main(lambda: _relink_inputs(job, data))
            checkpoint, state = on_main(lambda: find_latest_checkpoint(Run(path)))
        settings = on_all(lambda: attach_judge(job.settings))
        settings = settings.model_copy(update={"model": initial_model.weights})
        weights = str(checkpoint / "model") if checkpoint else initial_model.weights
        trainer = Trainer(_load_policy(weights, settings, process_group), data.retriever, settings)
        if checkpoint:
            load_optimizer(checkpoint, trainer.policy, trainer.optimizer)

        def open_run() -> str:
            if new_run:
                _create_run(job, inputs, initial_model, trained_keys)
                lock_run()
            run = Run(path)
            run.truncate_logs(state)
            run.remove_temporary_files()
            if not new_run:
                model = run.settings.model
                run.update_manifest(job.settings.model_copy(update={"model": model}), inputs)
            if checkpoint:
                finalize_checkpoint(run, state)
            logger.info(new_run.description if new_run else f"Resuming after step {state.step}")
            return list_initial_model_candidates(run)[0].full_model

        trainer.policy.set_adapter_base(on_main(open_run))
        _run_training_loop(on_all(lambda: Run(path)), trainer, data.question_sampler, state)


def _inspect_new_inputs(
    new_run: TrainingConfiguration, data: TrainingData
) -> tuple[InitialModel, DataManifest]:
    weights, inputs = new_run.source.weights, data.build_manifest()
    model = InitialModel(weights, artifacts.get_adapter_base(weights))
    fingerprints = inputs.fingerprints | {"model": artifacts.compute_fingerprint(weights)}
    return model, replace(inputs, fingerprints=fingerprints, base_model=model.base)


def _relink_inputs(job: TrainingJob, data: TrainingData) -> tuple[InitialModel, DataManifest]:
    """Verify a resumed run's inputs and store their locations, which loading an adapter reads."""
    run = Run(job.path)
    model, inputs = verify_inputs(run, job.settings.model, data.build_manifest())
    pin_initial_model(model, run.path)  # runs of sarl 0.1.0 have no pinned model
    pin_dependent_runs(run)
    job.data.save_rows(run.path)
    is_pinned = (run.path / INITIAL_MODEL_DIRECTORY).is_dir()
    location = run.settings.model if is_pinned else model.weights
    run.update_manifest(run.settings.model_copy(update={"model": location}), inputs)
    return list_initial_model_candidates(run)[0], inputs


def _create_run(
    job: TrainingJob, inputs: DataManifest, initial_model: InitialModel, trained_keys: Set[int]
) -> None:
    def add_files(staging: Path) -> None:
        pin_initial_model(initial_model, staging)
        job.data.save_rows(staging)
        if trained_keys:
            write_question_keys(staging, trained_keys)

    Run.create(job.path, job.settings, inputs, add_files)


def _load_policy(weights: str, settings: Settings, process_group: ProcessGroup) -> Policy:
    if process_group.size == 1:
        return Policy(weights, settings, trainable=True)
    from sarl.model.sharding import ShardedPolicy

    policy = process_group.run_and_sync_errors(
        lambda: ShardedPolicy(weights, settings, process_group)
    )
    policy.shard()
    return policy


def _run_training_loop(
    run: Run, trainer: Trainer, question_sampler: QuestionSampler, state: TrainerState
) -> None:
    settings, policy, process_group = run.settings, trainer.policy, trainer.process_group
    workers = f"{process_group.size} workers on " if process_group.size > 1 else ""
    logger.info(
        f"Training {settings.model} with {settings.method} on {len(question_sampler.training)} "
        f"questions ({workers}{policy.device}, {policy.precision})"
    )
    if state.step < settings.teacher_steps:
        logger.info(f"Steps 1 to {settings.teacher_steps} imitate the hindsight teacher")
    with open_tracker(run, enabled=process_group.is_main_process) as tracker:
        loop = TrainingLoop(run, trainer, question_sampler, state, tracker)
        loop.train()
    best_weights = describe_weights(run, TrainerState.read(run.model))
    logger.info(f"Finished after step {state.step}. {run.model} holds {best_weights}")
    if state.best_score is not None:
        initial_score = loop.validations[0][settings.outcome]
        if state.best_score < initial_score:
            logger.warning(
                f"the starting model did better on validation, with {initial_score:.3f}."
            )
