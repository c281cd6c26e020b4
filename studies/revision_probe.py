"""On the policy's own first answers: how good is the assessment, and what does a revision do?

Each answer is assessed in an isolated context. Whatever the verdict, it is then revised twice:
after the whole assessment, and after a bare INCOMPLETE. One run therefore scores any verdicts.
"""

import copy
from dataclasses import replace

from depth_probe import get_option_probability

import sarl
from sarl.data.types import Question
from sarl.methods.assessor import VERDICTS, assess, format_feedback
from sarl.methods.sarl_plus import COMPLETE
from sarl.methods.teacher import Teacher


async def probe_revisions(
    rollout: sarl.Rollout, question: Question, method: sarl.Method
) -> dict[str, float]:
    """Return the first answer's scores, and those after each kind of feedback."""
    settings = method.settings
    teacher = Teacher(question, rollout.retriever, rollout.main.tokenizer, rollout.settings)
    await rollout.search_and_answer()
    episode = rollout.episode
    assessment = await assess(rollout, rollout.main.create_isolated_context(), settings)
    result = {
        "verdict": 0.0
        if assessment.garbled
        else get_option_probability(assessment.spans, COMPLETE),
        "evidence": int(teacher.has_evidence(episode.passages)),
        "f1": round(sarl.f1(episode.answer, question.answers), 3),
    }
    feedback_by_kind = {
        "text": format_feedback(replace(assessment, complete=False), settings),
        "bare": f"{VERDICTS[1]}\n{settings.feedback_request}",
    }
    for kind, feedback in feedback_by_kind.items():
        revision = _branch_rollout(rollout, kind)
        revision.append_feedback(feedback, settings.feedback == "user")
        await revision.search_and_answer()
        result[f"{kind}_found"] = int(
            teacher.adds_evidence(episode.passages, revision.episode.passages)
        )
        result[f"{kind}_f1"] = round(sarl.f1(revision.episode.answer, question.answers), 3)
    return result


def _branch_rollout(rollout: sarl.Rollout, seed_label: str) -> sarl.Rollout:
    """Return a copy that has turns left for one search and an answer."""
    branch, turns = copy.copy(rollout), list(rollout.episode.turns)
    branch.main = rollout.main.create_branch(seed_label)
    branch.episode = replace(rollout.episode, turns=turns, spans=branch.main.spans)
    branch.settings = rollout.settings.model_copy(update={"max_turns": len(turns) + 2})
    return branch
