"""Train and score one trial. After an interruption it resumes from its last checkpoint."""

import json
import math
import shutil

from inputs import Inputs
from plan import PRESET, Trial, write_result
from probe import run_probe

import sarl
from sarl.data.logs import stream_log
from sarl.evaluation.records import mean
from sarl.methods import find_method
from sarl.methods.base import InferenceOnlyMethod
from sarl.runs.directory import TrainerState
from sarl.training.loop import DivergenceError

# Two trials took equal time if they are this close.
TIME_TOLERANCE = 0.05
CURVES = ("first_accuracy", "final_accuracy", "searches", "assessor_accuracy", "groups_with_signal")
SCORES = ("hops", "em", "f1", "searches", "recall", "premature")


class TrialRunner:
    def __init__(self, trial: Trial, inputs: Inputs) -> None:
        self.trial, self.data = trial, inputs.get_data(trial.data)
        self.settings = trial.settings | {"model": inputs.get_model(trial.settings["model"])}
        self.directory = trial.get_directory(inputs.work_directory)
        self.run_directory, self.milestones_path = (
            self.directory / "run",
            self.directory / "milestones.json",
        )
        if self.milestones_path.exists() and not (self.run_directory / "checkpoints").exists():
            shutil.rmtree(self.directory)  # it has finished before, and is being repeated
        self.result = (
            json.loads(self.milestones_path.read_text()) if self.milestones_path.exists() else {}
        )

    def complete(self) -> None:
        """Run whatever remains of the trial, and save its result."""
        options = dict(self.settings)
        model = options.pop("model")
        if self.trial.part == "probe":
            self.trial.save_result(run_probe(model, self.data.train, self.data.index, options))
        elif issubclass(find_method(options["method"]), InferenceOnlyMethod):
            dev = self._evaluate_dev(
                model, "dev", **options | {"temperature": 0.0, "preset": PRESET}
            )
            self.trial.save_result({"equal_episodes": {"dev": dev}})
        else:
            self._train_to_milestones()

    def _train_to_milestones(self) -> None:
        """Train to the planned step count, and to the reference trial's training time."""
        steps, reference = self.settings["steps"], self.trial.time_reference
        minutes = reference and reference.read_result()["equal_episodes"]["minutes"]
        while True:
            step, spent = self._read_progress()
            stopped = "stopped" in self.result
            if step >= steps or stopped:
                self._record_milestone("equal_episodes")
            if minutes and (spent >= minutes * (1 - TIME_TOLERANCE) or stopped):
                self._record_milestone("equal_time")
            target_steps = [] if "equal_episodes" in self.result else [steps]
            if minutes and "equal_time" not in self.result:
                target_steps.append(self._estimate_step(minutes))
            if not target_steps:
                break
            self._train(min(target_steps))
        self.trial.save_result(self.result | self._summarize_history(sarl.Run(self.run_directory)))
        shutil.rmtree(self.run_directory / "checkpoints")

    def _read_progress(self) -> tuple[int, float]:
        """Return the last saved and validated step, and the CPU minutes up to it."""
        if (
            not sarl.Run.exists(self.run_directory)
            or not (run := sarl.Run(self.run_directory)).checkpoints
        ):
            return 0, 0.0
        step = TrainerState.read(run.checkpoints[-1] / "model").validated_step or 0
        return step, get_cpu_minutes(run, step)

    def _estimate_step(self, minutes: float) -> int:
        """Estimate the step at `minutes`. Step time drifts, so at most double the step count."""
        (step, spent), every = self._read_progress(), self.settings["validate_every"]
        if not step:
            return every
        earlier = step // 2
        minutes_per_step = (spent - get_cpu_minutes(sarl.Run(self.run_directory), earlier)) / (
            step - earlier
        )
        return step + min(step, math.ceil((minutes - spent) / minutes_per_step))

    def _train(self, steps: int) -> None:
        try:
            if sarl.Run.exists(self.run_directory):
                sarl.resume(self.run_directory, steps=steps)
            else:
                settings = self.settings | {"steps": steps, "preset": PRESET, "teacher_steps": 0}
                sarl.train(self.data.train, self.data.index, self.run_directory, **settings)
        except DivergenceError as error:
            self.result["stopped"] = str(error).partition(". ")[0]

    def _record_milestone(self, name: str) -> None:
        """Record the cost so far, and score the weights that did best on validation."""
        if name in self.result:
            return
        run, (step, minutes) = sarl.Run(self.run_directory), self._read_progress()
        metrics, best = run.read("metrics")[:step], TrainerState.read(run.model).step
        milestones = (self.result.get(other, {}) for other in ("equal_episodes", "equal_time"))
        dev = next(
            (milestone["dev"] for milestone in milestones if milestone.get("best_step") == best),
            None,
        )
        if self.trial.dev_questions and not dev:
            dev = self._evaluate_dev(run, f"dev-{best}")
        self.result[name] = {
            "steps": step,
            "episodes": sum(row["n"] for row in metrics),
            "minutes": round(minutes, 3),
            "tokens": sum(row["sampling_tokens"] + row["training_tokens"] for row in metrics),
            "best_step": best,
            "dev": dev,
        }
        write_result(self.milestones_path, self.result)

    def _evaluate_dev(self, model, name: str, **options) -> dict[str, list]:
        output_directory, limit = self.directory / name, self.trial.dev_questions
        sarl.evaluate(
            model, self.data.dev, self.data.index, out=output_directory, limit=limit, **options
        )
        records = sorted(
            stream_log(output_directory / "episodes.jsonl"), key=lambda record: record["id"]
        )
        columns = {name: [round_score(record[name]) for record in records] for name in SCORES}
        return {"kind": [_get_category(record) for record in records], **columns}

    def _summarize_history(self, run: sarl.Run) -> dict:
        metrics, validations = run.read("metrics"), {}
        for record in run.stream("validation_episodes"):
            validations.setdefault(record["step"], []).append(record)
        revised = [record for record in run.stream("episodes") if record["revised"]]
        return {
            "validation": [
                {
                    "step": step,
                    "minutes": round(get_cpu_minutes(run, step), 2),
                    **{n: round_score(mean(r[n] for r in rows)) for n in ("em", "f1", "searches")},
                    **{
                        f"multi_hop_{n}": round_score(mean(r[n] for r in rows if r["hops"] != 1))
                        for n in ("em", "f1")
                    },
                }
                for step, rows in validations.items()
            ],
            "revised": len(revised),
            "repairs": sum(record["transition"] == "wrong_to_right" for record in revised),
            "breaks": sum(record["transition"] == "right_to_wrong" for record in revised),
            "most_searches": max(record["searches"] for record in run.stream("episodes")),
            **{name: [round_score(row[name], 2) for row in metrics] for name in CURVES},
        }


def get_cpu_minutes(run: sarl.Run, step: int) -> float:
    """Return the CPU minutes of sampling and training up to `step`."""
    rows = (row for row in run.stream("timings") if row["activity"] in ("sampling", "training"))
    return sum(row["processor_seconds"] for row in rows if row["step"] <= step) / 60


def _get_category(record: dict) -> str:
    """Return the data set, or a separate category if the answer is one of two options."""
    if not record["dataset"].startswith(("world", "nq")):
        if record["answers"][0].lower() in ("yes", "no"):
            return "yes/no"
        if sarl.cover_exact_match(record["question"], record["answers"]):
            return "comparison"
    return record["dataset"].partition("-")[0]


def round_score(value: float | None, digits: int = 3) -> float | None:
    if value is None:
        return None
    return int(value) if value == int(value) else round(value, digits)
