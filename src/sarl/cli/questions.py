"""`sarl questions`."""

from typing import Annotated, Any

from cyclopts import Parameter

import sarl
from sarl.cli.output import print_line
from sarl.cli.parameters import Endpoint, LocalIndex
from sarl.cli.settings_flags import SettingsFlags, resolve_overrides

USAGE = "INDEX --out FILE"
SETTINGS_FLAGS = SettingsFlags(
    kinds=("engine",), has_preset=False, resolve=lambda _: resolve_overrides({"preset": "none"})
)


def run_command(
    index: LocalIndex,
    /,
    *,
    out: Annotated[
        str,
        Parameter(
            metavar="FILE", help="JSONL; questions on held-out documents go to FILE with -dev added"
        ),
    ],
    count: Annotated[int, Parameter(help="the number of questions to keep")] = 500,
    model: Annotated[
        str, Parameter(metavar="MODEL", help="the model that generates the questions")
    ] = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    endpoint: Endpoint = None,
    two_hop_share: Annotated[
        float, Parameter(help="the fraction of attempts that try a second hop")
    ] = 0.5,
    unanswerable_share: Annotated[
        float, Parameter(help="the fraction of one-hop questions to rewrite as unanswerable ones")
    ] = 0.15,
    dev_share: Annotated[float, Parameter(help="the fraction of documents held out")] = 0.2,
    prompts: Annotated[
        str | None, Parameter(metavar="FILE.toml", help="custom instructions and examples")
    ] = None,
    seed: Annotated[int, Parameter(help="the random seed for the order of the passages")] = 0,
    **overrides: Any,
) -> None:
    question_counts = sarl.write_questions(
        index,
        out,
        count=count,
        model=model,
        endpoint=endpoint,
        two_hop_share=two_hop_share,
        unanswerable_share=unanswerable_share,
        dev_share=dev_share,
        prompts=prompts,
        seed=seed,
        **overrides,
    )
    for path, question_count in question_counts.items():
        print_line(f"Wrote {question_count} questions to {path}")
