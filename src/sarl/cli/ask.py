"""`sarl ask`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import sarl
from sarl.cli.output import print_json, print_line, print_lines, print_passage
from sarl.cli.parameters import AgentIndex, Endpoint, Json, Last, ModelOrRun
from sarl.cli.settings_flags import INFERENCE_FLAGS

if TYPE_CHECKING:
    from sarl.agent.episode import Episode

USAGE = "MODEL_OR_RUN QUESTION"
SETTINGS_FLAGS = INFERENCE_FLAGS
_NO_ANSWER_REASONS = {
    "turns": "the turn limit was reached (see --max-turns)",
    "context": "the context is full (see --max-context)",
    "invalid": "the last turn had no valid action",
}


def run_command(
    model_or_run: ModelOrRun,
    question: Annotated[str, Parameter(help="plain text")],
    /,
    *,
    index: AgentIndex = None,
    last: Last = False,
    endpoint: Endpoint = None,
    json: Json = False,
    **overrides: Any,
) -> None:
    agent = sarl.Agent.load(model_or_run, index, last=last, endpoint=endpoint, **overrides)
    episode = agent.ask(question)
    if json:
        print_json(
            {
                **episode.dump_response(),
                "ending": episode.ending,
                "finish_reason": episode.finish_reason,
                "turns": [asdict(turn) for turn in episode.turns],
            }
        )
        return
    (_print_cited_answer if episode.is_grounded else _print_turns)(episode)
    if not episode.answer:
        print(f"No answer: {_NO_ANSWER_REASONS.get(episode.ending, 'the answer was empty')}.")
    elif episode.finish_reason != "stop":
        limit_flag = "--answer-tokens" if agent.settings.mode == "guided" else "--turn-tokens"
        print(f"The answer was cut at a token limit (see {limit_flag} and --max-context).")


def _print_turns(episode: "Episode") -> None:
    for turn in episode.turns:
        if turn.reflection:
            print_line(f"Reflect: {turn.reflection}")
        if turn.thought:
            print_line(f"Think: {turn.thought}")
        print_line(f"{turn.action.title()}: {turn.text}")
        for passage in turn.passages:
            print_passage(passage)


def _print_cited_answer(episode: "Episode") -> None:
    for turn in episode.searches:
        print_line(f"Search: {turn.text}")
    print_lines(episode.answer and f"Answer: {episode.answer}")
    for number, passage in enumerate(episode.citations, 1):
        print_line(f"  [{number}] {passage.title} ({passage.link or passage.id})")
    if episode.confidence is not None:
        print(f"Confidence: {episode.confidence:.2f}")
