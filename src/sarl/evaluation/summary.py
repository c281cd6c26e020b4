"""An evaluation's metrics: overall, by dataset, by benchmark group and by hop count."""

import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from sarl.data.scoring import SCORES, SCORING_VERSION
from sarl.evaluation.grounding import GROUNDING_METRICS
from sarl.evaluation.intervals import compute_score_interval
from sarl.evaluation.records import (
    BEHAVIOR_METRICS,
    Record,
    is_question_overflow,
    mean,
    summarize,
)

# The paper's benchmark groups. A dataset matches if one word of its name is listed.
BENCHMARK_GROUPS = {
    "single-hop": {"nq", "triviaqa", "popqa"},
    "multi-hop": {"hotpotqa", "2wiki", "2wikimultihopqa", "musique", "bamboogle"},
    "deep-research": {"frames", "gaia", "browsecomp"},
}
# These lie in [0, 1] and get confidence intervals.
ACCURACY_METRICS = (*SCORES, "judge", "outcome", *GROUNDING_METRICS)


def summarize_evaluation(records: Sequence[Record]) -> Record:
    datasets = group_records(records, "dataset")
    overflows = {row["key"]: row["id"] for row in records if is_question_overflow(row)}
    return {
        **_compute_metrics([records]),
        "datasets": {name: _compute_metrics([rows]) for name, rows in datasets.items()},
        "groups": {
            group: _compute_metrics([datasets[name] for name in names])
            for group, names in assign_benchmark_groups(datasets).items()
        },
        "hops": {
            str(hops): _compute_metrics([rows])
            for hops, rows in group_records(records, "hops").items()
        },
        "overflowed_ids": sorted(overflows.values()),
        "scoring_version": SCORING_VERSION,
    }


def group_records(records: Sequence[Record], field: str) -> dict[Any, list[Record]]:
    """Group `records` by `field`, in sorted order. Those whose value is None are dropped."""
    groups = defaultdict(list)
    for record in records:
        if record[field] is not None:
            groups[record[field]].append(record)
    return dict(sorted(groups.items()))


def assign_benchmark_groups(datasets: dict[str, list[Record]]) -> dict[str, list[str]]:
    """Return the dataset names of each non-empty group, and of "average" if there are several."""
    assignments = {name: _find_benchmark_group(name, rows) for name, rows in datasets.items()}
    groups = {
        group: [name for name in datasets if assignments[name] == group]
        for group in BENCHMARK_GROUPS
    }
    groups["average"] = list(datasets) if len(datasets) > 1 else []
    return {group: names for group, names in groups.items() if names}


def compute_question_means(records: Sequence[Record], metric: str) -> dict[str, float]:
    """Map each question key to the mean of `metric` over the samples that have it."""
    scored = [row for row in records if not row["error"] and row.get(metric) is not None]
    return {
        key: fmean(row[metric] for row in rows)
        for key, rows in group_records(scored, "key").items()
    }


def _find_benchmark_group(dataset: str, records: list[Record]) -> str | None:
    words = set(re.split(r"[\W_]+", dataset.lower()))
    for group, benchmarks in BENCHMARK_GROUPS.items():
        if words & benchmarks:
            return group
    hop_counts = {record["hops"] for record in records}
    if hop_counts == {1}:
        return "single-hop"
    return None if hop_counts & {1, None} else "multi-hop"


def _compute_metrics(datasets: Sequence[Sequence[Record]]) -> Record:
    """Macro-average over `datasets`, and over the questions within each."""
    records = [record for rows in datasets for record in rows]
    scored = [record for record in records if not record["error"]]
    metrics: Record = summarize(records) | {
        "episodes": len(scored),
        "n": len({record["key"] for record in scored}),
        "intervals": {},
        "judge_failed": sum(bool(record.get("judge_error")) for record in records),
        "overflowed": len({record["key"] for record in records if is_question_overflow(record)}),
        "context_filled": sum(record["ending"] == "context" for record in scored),
        "truncated_answers": sum(
            bool(record["answer"]) and record["finish_reason"] == "length" for record in scored
        ),
        "trimmed_episodes": sum(bool(record["trimmed_passages"]) for record in scored),
    }
    for metric in (*ACCURACY_METRICS, *BEHAVIOR_METRICS):
        question_means = (compute_question_means(rows, metric) for rows in datasets)
        values = [list(means.values()) for means in question_means if means]
        metrics[metric] = mean(map(fmean, values))
        if metric in ACCURACY_METRICS and values:
            metrics["intervals"][metric] = list(compute_score_interval(values))
    return metrics
