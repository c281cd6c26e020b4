"""Write the tables of docs/results.md and studies/README.md, and the plot, from the results."""

import re
from pathlib import Path

import multi_hop_tables
import tables
from matplotlib.figure import Figure
from plan import MULTI_HOP, STUDY_DIRECTORY, Plan

DOCS = STUDY_DIRECTORY.parent / "docs"
PAGES = (DOCS / "results.md", STUDY_DIRECTORY / "README.md")
TABLES = {
    "equal episodes": lambda plan: tables.format_comparison_table(plan, "equal_episodes"),
    "equal time": lambda plan: tables.format_comparison_table(plan, "equal_time"),
    "tuning": lambda plan: tables.format_tuning_table(plan, "tuning"),
    "ablations": lambda plan: tables.format_tuning_table(plan, "ablations"),
    "probe": tables.format_probe_table,
    "cold": lambda plan: tables.format_comparison_table(plan, "equal_episodes", "cold"),
    "real": tables.format_real_questions_table,
    "real tuning": lambda plan: tables.format_tuning_table(plan, "real-tuning"),
    "long": tables.format_long_episodes_table,
}
# These tables are named "KIND PART", for a part of the multi-hop study's plan.
MULTI_HOP_TABLES = {
    "stopping": multi_hop_tables.format_stopping_table,
    "revisions": multi_hop_tables.format_revision_table,
    "systems": multi_hop_tables.format_systems_table,
}
_TABLE_PATTERN = re.compile(r"<!-- table: (.+?) -->\n.*?<!-- end -->", re.DOTALL)


def format_named_table(name: str, plan: Plan) -> str:
    if name in TABLES:
        return TABLES[name](plan)
    kind, part = name.split()
    return MULTI_HOP_TABLES[kind](Plan(plan.results_directory.parent / MULTI_HOP), part)


def fill_tables(page: str, plan: Plan) -> str:
    return _TABLE_PATTERN.sub(
        lambda m: f"<!-- table: {m[1]} -->\n{format_named_table(m[1], plan)}\n<!-- end -->", page
    )


def write_plot(plan: Plan, path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    by_episodes, by_time = figure.subplots(1, 2, sharey=True)
    for colour, (name, results) in enumerate(tables.read_results(plan, "world").items()):
        for seed, result in enumerate(results):
            rows, recipe = result["validation"], result["recipe"]
            per_step = recipe["questions_per_step"] * recipe["group_size"]
            scores = [row["multi_hop_em"] for row in rows]
            style = {"color": f"C{colour}", "marker": ".", "label": None if seed else name}
            by_episodes.plot([row["step"] * per_step for row in rows], scores, **style)
            by_time.plot([row["minutes"] for row in rows], scores, **style)
    by_episodes.set(xlabel="episodes", ylabel="validation EM, 2+ hops", ylim=(-0.02, 1))
    by_time.set(xlabel="processor minutes")
    figure.legend(*by_time.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    for axes in (by_episodes, by_time):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(fill_tables(page.read_text(encoding="utf-8"), Plan()), encoding="utf-8")
    write_plot(Plan(), DOCS / "study.png")
