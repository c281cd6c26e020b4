"""The report: one self-contained HTML file, whose policy allows only its own script."""

import base64
import hashlib
import os
from collections import Counter
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from sarl.evaluation.directory import MANIFEST, Evaluation
from sarl.evaluation.records import Record
from sarl.report.charts import MAX_POINTS, get_run_color, render_chart
from sarl.report.sample import dump_embedded_json, find_most_improved, sample_episodes
from sarl.runs.directory import Run
from sarl.utils.atomic_io import write_file_atomically
from sarl.utils.errors import SarlError

EPISODE_BYTES = 6_000_000
_TEMPLATE_DIRECTORY = Path(__file__).parent
_SIGNATURE = '<!doctype html>\n<meta name="generator" content="sarl report">'
# The title, the log, its keys, and whether the values are fractions.
CURVES = (
    ("Validation EM; F1 dotted", "validation", ("em", "f1"), True),
    (
        "Accuracy; last answers dotted",
        "metrics",
        ("first_accuracy", "final_accuracy"),
        True,
    ),
    ("Reward", "metrics", ("reward",), False),
    ("Recall of gold passages", "metrics", ("recall",), True),
    ("Searches", "metrics", ("searches",), False),
    ("Unique queries", "metrics", ("unique_queries",), False),
    ("Assessments", "metrics", ("assessments",), False),
    ("Accuracy of the assessor", "metrics", ("assessor_accuracy",), True),
    ("Wrong to right", "metrics", ("wrong_to_right",), True),
    ("Right to right", "metrics", ("right_to_right",), True),
    ("Wrong to wrong", "metrics", ("wrong_to_wrong",), True),
    ("Right to wrong", "metrics", ("right_to_wrong",), True),
)


def write_report(*directories: str | os.PathLike[str], out: str | os.PathLike[str]) -> Path:
    """Write a report on runs and saved evaluations. `out` may replace only an earlier report."""
    path, paths = Path(out), [Path(directory) for directory in directories]
    if path.exists() and not (path.is_file() and _is_report(path)):
        raise SarlError(f"{out} is already in use, and is not a report; choose another name")
    names = dict(zip(paths, _get_display_names(paths), strict=True))
    evaluations = {
        name: Evaluation(p).result() for p, name in names.items() if (p / MANIFEST).is_file()
    }
    runs = {name: Run(directory) for directory, name in names.items() if name not in evaluations}
    if not runs:
        raise SarlError("a report needs at least one run")
    logs = {log: [run.read(log) for run in runs.values()] for log in ("metrics", "validation")}
    episode_data = [
        _build_episode_data(name, run, EPISODE_BYTES // len(runs)) for name, run in runs.items()
    ]
    script = (_TEMPLATE_DIRECTORY / "browser.js").read_text(encoding="utf-8")
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATE_DIRECTORY), autoescape=True, undefined=StrictUndefined
    )
    page = environment.get_template("page.html").render(
        runs=[_summarize_run(index, *item) for index, item in enumerate(runs.items())],
        curves=[
            (title, render_chart(logs[log], keys, is_fraction))
            for title, log, keys, is_fraction in CURVES
        ],
        max_points=MAX_POINTS,
        evaluations=evaluations,
        data=dump_embedded_json(episode_data),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with write_file_atomically(path) as staged_file:
        staged_file.write_text(f"{_SIGNATURE}\n{page}", encoding="utf-8")
    return path


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE.encode()


def _get_display_names(paths: list[Path]) -> list[str]:
    """Return each path without the common parent directory, which is private."""
    resolved_paths = [path.resolve() for path in paths]
    common_parent = (
        os.path.commonpath([path.parent for path in resolved_paths]) if resolved_paths else ""
    )
    return [str(path.relative_to(common_parent)) for path in resolved_paths]


def _build_episode_data(name: str, run: Run, max_bytes: int) -> Record:
    episodes, total = sample_episodes(run, max_bytes)
    return {"name": name, "episodes": episodes, "total": total, "change": find_most_improved(run)}


def _summarize_run(run_index: int, name: str, run: Run) -> Record:
    metrics, validation, timings = map(run.read, ("metrics", "validation", "timings"))
    seconds: Counter[str] = Counter()
    for row in timings:
        seconds[row["activity"]] += row["seconds"]
    return {
        "name": name,
        "color": get_run_color(run_index),
        "method": run.settings.method,
        "model": Path(run.settings.model).name,
        "steps": len(metrics) + len(run.read("teacher")),
        "episodes": sum(row["n"] + row["failed"] for row in metrics),
        "validation": validation[:1] + validation[1:][-1:],
        "seconds": seconds,
        "peak_gb": max((row["peak_gb"] for row in timings), default=0),
    }
