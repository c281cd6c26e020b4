"""Run every trial that has no result yet, one on each core. It resumes after an interruption."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from plan import MULTI_HOP, STUDY_DIRECTORY, Plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="name prefixes of parts or trials")
    parser.add_argument("--data", type=Path, default=Path(), help="the real questions and corpus")
    parser.add_argument("--work", type=Path, default=Path("runs/study"), help="for the weights")
    parser.add_argument(
        "--study", type=Path, default=STUDY_DIRECTORY, help="holds plan.toml and results/"
    )
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--trial", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    (run_trial if options.trial else run_pending_trials)(options)


def run_trial(options: argparse.Namespace) -> None:
    from inputs import Inputs
    from multi_hop_trial import MultiHopTrialRunner
    from trial import TrialRunner

    plan = Plan(options.study)
    trial = plan.find_trial(options.trial)
    runner_class = MultiHopTrialRunner if trial.data == MULTI_HOP else TrialRunner
    runner_class(trial, Inputs(plan, options.work, options.data)).complete()


def run_pending_trials(options: argparse.Namespace) -> None:
    running: dict[str, subprocess.Popen] = {}
    failed: list[str] = []
    while True:
        for key in [key for key, process in running.items() if process.poll() is not None]:
            failed += [key] * bool(running.pop(key).returncode)
            print(f"{key} {'failed' if key in failed else 'is done'}", flush=True)
        # The plan is read again each time, so that trials can be added while others run.
        plan = Plan(options.study)
        selected = (
            trial for trial in plan.trials if trial.key.startswith(tuple(options.only) or "")
        )
        ready = [trial.key for trial in selected if plan.is_ready(trial)]
        for key in [key for key in ready if key not in (*running, *failed)]:
            if len(running) < options.workers:
                running[key] = _start_trial(key, options.work)
        if not running:
            sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
        time.sleep(1)


def _start_trial(key: str, work_directory: Path) -> subprocess.Popen:
    log = work_directory / f"{key.replace('/', '-')}.log"
    print(f"{key} is running; its progress is in {log}", flush=True)
    with log.open("a") as output:
        return subprocess.Popen(
            [sys.executable, *sys.argv, "--trial", key],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=output,
            stderr=output,
        )


if __name__ == "__main__":
    main()
