"""The step loop: train, validate, log and save until a limit is reached.

Every rank runs it and sees the same metrics. Only the main rank writes them.
"""

from functools import partial
from operator import itemgetter
from pathlib import Path

from sarl.evaluation.records import Record
from sarl.runs.directory import VLLM_WEIGHTS_DIRECTORY, Run, TrainerState
from sarl.training import diagnostics
from sarl.training.checkpoints import finalize_checkpoint, get_checkpoint_path, write_checkpoint
from sarl.training.interrupts import SignalHandler, TrainingInterrupt
from sarl.training.metrics import (
    build_training_records,
    compute_step_metrics,
    format_step,
    format_teacher_step,
)
from sarl.training.question_sampler import QuestionSampler
from sarl.training.timer import StepTimer
from sarl.training.trackers import Tracker
from sarl.training.trainer import Trainer, Update
from sarl.training.validation import format_validation, validate_policy
from sarl.utils.errors import RemoteCallError, SarlError
from sarl.utils.logging import logger


class DivergenceError(SarlError):
    """Training has diverged or collapsed."""


class TrainingLoop:
    def __init__(
        self,
        run: Run,
        trainer: Trainer,
        question_sampler: QuestionSampler,
        state: TrainerState,
        tracker: Tracker,
    ) -> None:
        self.run, self.trainer, self.question_sampler = run, trainer, question_sampler
        self.state, self.tracker = state, tracker
        self.settings, self.process_group = run.settings, trainer.process_group
        self.signals = SignalHandler()
        self.recent_metrics = run.read("metrics")[-diagnostics.WINDOW :]
        self.validations = run.read("validation")
        self.timer = StepTimer(run, state.seconds, writes_log=self.process_group.is_main_process)
        self.saved_at = state.seconds

    def train(self) -> None:
        hint = f"continue with `sarl train --resume {self.run.path}`"
        training_session = self.trainer.training_session(
            self.run.path / VLLM_WEIGHTS_DIRECTORY, self.signals.raise_if_pending
        )
        try:
            with self.signals, training_session:
                try:
                    self._run_steps()
                except (TrainingInterrupt, RemoteCallError, DivergenceError):
                    self._save_checkpoint()
                    raise
        except TrainingInterrupt:
            logger.info(f"Stopped and saved at step {self.state.step}; {hint}")
            raise
        except RemoteCallError as error:
            raise RemoteCallError(f"{error}. Step {self.state.step} is saved; {hint}") from None
        except OSError as error:
            raise SarlError(
                f"{self.run.path} cannot be written ({error}). What was saved is intact; {hint}"
            ) from error

    def _run_steps(self) -> None:
        on_main = self.process_group.run_on_main_and_broadcast
        while True:
            is_done = on_main(self._has_reached_limit)
            if is_done or self.state.step % self.settings.validate_every == 0:
                self._validate()
            if is_done or on_main(self._is_save_due):
                self._save_checkpoint()
            if is_done:
                return
            self.process_group.run_and_sync_errors(self.signals.raise_if_pending)
            if self.state.step < self.settings.teacher_steps:
                self._run_teacher_step()
            else:
                self._run_step()

    def _is_save_due(self) -> bool:
        return self.timer.elapsed - self.saved_at >= 60 * self.settings.save_minutes

    def _has_reached_limit(self) -> bool:
        settings, step, timer = self.settings, self.state.step, self.timer
        if settings.minutes is None:
            default_steps = settings.teacher_steps + self.question_sampler.steps_per_epoch
            return step >= (settings.steps or default_steps)
        if settings.steps and step >= settings.steps:
            return True
        if not step:
            return False
        # Reserve time for a slow step, the final validation, and one that is due before them.
        validation_count = 1 + (step % settings.validate_every == 0)
        reserved_seconds = timer.estimate_duration("sampling", "training")
        reserved_seconds += validation_count * timer.estimate_duration("validation", "saving")
        return timer.elapsed + reserved_seconds > 60 * settings.minutes

    def _run_teacher_step(self) -> None:
        step, trainer, start_time = self.state.step + 1, self.trainer, self.timer.elapsed
        trainer.take_token_count()
        with self.timer.measure("sampling", step):
            batch, questions = trainer.demonstrate(self.question_sampler.get_step_questions(step))
        with self.timer.measure("training", step):
            update = trainer.train_teacher_step(step, batch, self.signals.block)
        if update and not update.applied:
            raise DivergenceError("the gradient is not finite. Try a lower `teacher_learning_rate`")
        texts = sorted(q.prompt_text for part in self.process_group.gather(questions) for q in part)
        row = {
            "step": step,
            "loss": update and update.loss,
            "grad_norm": update and update.grad_norm,
            "learning_rate": trainer.optimizer.get_learning_rate(step),
            "training_tokens": trainer.take_token_count(),
            "questions": texts,
        }
        self.process_group.run_on_main_and_broadcast(lambda: self.run.append("teacher", [row]))
        self.state.step = step
        self.signals.unblock()
        self.tracker("teacher", row)
        logger.info(f"{format_teacher_step(row)}  {self.timer.elapsed - start_time:.1f} s")

    def _run_step(self) -> None:
        step, trainer, start_time = self.state.step + 1, self.trainer, self.timer.elapsed
        trainer.take_token_count()
        with self.timer.measure("sampling", step):
            groups = trainer.sample(step, self.question_sampler.get_step_questions(step))
        token_counts = {"sampling_tokens": trainer.take_token_count()}
        with self.timer.measure("training", step):
            updates = trainer.train_step(step, groups, before_update=self.signals.block)
        token_counts["training_tokens"] = trainer.take_token_count()
        flags_by_rank = self.process_group.gather([group.has_signal for group in groups])
        signal_flags = [flag for flags in flags_by_rank for flag in flags]
        records = self.process_group.run_and_sync_errors(
            lambda: build_training_records(step, groups, trainer.agent.method)
        )
        row = self.process_group.gather_and_reduce(
            records, partial(self._log_step, step, signal_flags, updates, token_counts)
        )
        self.state.step = step
        self.signals.unblock()
        self.tracker("metrics", row)
        logger.info(f"{format_step(row)}  {self.timer.elapsed - start_time:.1f} s")
        self._check_training_health(row)

    def _log_step(
        self,
        step: int,
        signal_flags: list[bool],
        updates: list[Update],
        token_counts: dict[str, int],
        records: list[Record],
    ) -> Record:
        records.sort(key=itemgetter("group"))
        row = {"step": step, **compute_step_metrics(signal_flags, records, updates), **token_counts}
        row["learning_rate"] = self.trainer.optimizer.get_learning_rate(step)
        self.run.append("episodes", records)
        self.run.append("metrics", [row])
        return row

    def _check_training_health(self, row: Record) -> None:
        if row["failed"]:
            logger.warning(
                f"{row['failed']} episodes were dropped after a failed search, tool or verdict."
            )
        if row["nonfinite_updates"]:
            logger.warning("a gradient was not finite, and was not applied.")
        settings = self.trainer.settings  # unlike the run's, these hold a class passed as `method`
        already_reported = diagnostics.diagnose(self.recent_metrics, settings)
        self.recent_metrics = [*self.recent_metrics, row][-diagnostics.WINDOW :]
        for name, message in diagnostics.diagnose(self.recent_metrics, settings).items():
            if name not in already_reported:
                logger.warning(f"over the last {diagnostics.WINDOW} steps: {message}")
        self._raise_if_diverged(diagnostics.detect_gradient_failure(self.recent_metrics))

    def _validate(self) -> None:
        state, outcome = self.state, self.settings.outcome
        questions = self.question_sampler.validation
        if not questions or state.validated_step == state.step:
            return
        with self.timer.measure("validation", state.step):
            row = validate_policy(self.run, self.trainer, questions, state.step)
        self.validations.append(row)
        state.validated_step = state.step
        self.tracker("validation", row)
        logger.info(format_validation(row, outcome))
        # Step 0 is the baseline, not a candidate for the best model.
        if state.step and row[outcome] >= (state.best_score or 0):
            state.best_step, state.best_score = state.step, row[outcome]
            self._save_checkpoint()
        self._raise_if_diverged(diagnostics.detect_validation_collapse(self.validations, outcome))

    def _save_checkpoint(self) -> None:
        """Seeds and the data position follow from the step, so the state needs nothing more."""
        run, state, on_main = self.run, self.state, self.process_group.run_on_main_and_broadcast

        def write_state(staging: Path) -> None:
            state.log_sizes = run.flush_logs()
            state.write(staging / "model")

        path = get_checkpoint_path(run.path / "checkpoints", state)
        if state.step and not on_main(path.exists):
            state.seconds = self.timer.elapsed
            with self.timer.measure("saving", state.step):
                write_checkpoint(path, self.trainer.policy, self.trainer.optimizer, write_state)
                on_main(lambda: finalize_checkpoint(run, state))
        self.saved_at = self.timer.elapsed

    def _raise_if_diverged(self, diagnosis: str | None) -> None:
        if diagnosis:
            raise DivergenceError(f"{diagnosis}. The best trained weights are in {self.run.model}")
