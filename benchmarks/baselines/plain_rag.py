"""Plain RAG: one search, then one reply in which the model cites passages or declines to answer.

It has the passages, the answer request and the citation parser of `support`, and no verdict.
"""

import re
from types import MappingProxyType

from sarl.agent.episode import Turn
from sarl.methods.support import Support
from sarl.methods.support_prompts import INSTRUCTIONS
from sarl.methods.support_reader import Reader

# Any wording of a refusal counts, not only the requested one.
REFUSAL = re.compile(
    r"\bI (?:do not|don.t) know|\bI.m sorry|\b(?:cannot|can.t) (?:be )?answer|\bno information"
    r"|\b(?:passages?|documentation|documents?)\b[^.]{0,30}\b(?:do|does)(?: not|n.t)\b"
    r"|\bnot (?:\w+ly )?(?:mentioned|provided|specified|covered|available|stated) in the\b",
    re.IGNORECASE,
)


class PlainRag(Support):
    defaults = MappingProxyType(
        {
            **Support.defaults,
            "instructions": f"{INSTRUCTIONS} If it lacks the answer, reply only: I don't know.",
        }
    )

    async def infer(self, rollout) -> None:
        question, turns = rollout.episode.question, rollout.episode.turns
        turns.append(search := Turn("search", question))
        passages = await rollout.search(search, question)
        turns.append(answer := await Reader(rollout, question).write_answer(passages))
        if REFUSAL.search(answer.text):
            answer.abstained, answer.cited_ids = True, []
