"""On the policy's own trajectories: what does it know about its search after each step?

The greedy policy is made to search at least `min_searches` times. After each search it drafts an
answer and gives a verdict on a branch. One run therefore scores any rule for stopping.
"""

import math
from itertools import accumulate

import sarl
from sarl.agent.episode import Span
from sarl.data.types import Question
from sarl.methods.assessor import assess_branch
from sarl.methods.sarl_plus import ANSWER, COMPLETE, DraftingRollout
from sarl.methods.teacher import Teacher


def get_option_probability(spans: list[Span], option_index: int) -> float:
    """Return the probability of one option of the last binary choice in `spans`."""
    [*_, choice] = (span for span in spans if span.allowed_token_ids)
    probability = math.exp(choice.logprobs[0])
    is_sampled = choice.tokens == [choice.allowed_token_ids[option_index]]
    return round(probability if is_sampled else 1 - probability, 4)


async def probe_depths(
    rollout: DraftingRollout, question: Question, method: sarl.Method, min_searches: int
) -> dict[str, list]:
    """Return lists with one element for each search. The policy answers once `stop` exceeds 0.5."""
    main, turns, stop = rollout.main, rollout.episode.turns, []
    while len(stop) < min_searches or max(stop) <= 0.5:
        preamble = await rollout.generate_preamble()
        turns.append(turn := await rollout.generate_action(preamble, ("search",), main))
        turn.action = "search"
        rollout.append_observation(await rollout.act(turn))
        await rollout.sample_action_type(("search", "answer"), choice := main.create_branch("stop"))
        stop.append(get_option_probability(choice.spans, ANSWER))
        draft = await rollout.generate_action(
            preamble, ("answer",), branch := main.create_branch("")
        )
        draft.action = "answer"
        turns.append(draft)
        await assess_branch(rollout, branch, method.settings)
        if rollout.remaining_turns == 1:
            break
    episode = rollout.episode
    teacher = Teacher(question, rollout.retriever, main.tokenizer, rollout.settings)
    shown = accumulate(turn.passages for turn in episode.searches)
    return {
        "stop": stop,
        "verdict": [get_option_probability(a.spans, COMPLETE) for a in episode.assessments],
        "evidence": [int(teacher.has_evidence(passages)) for passages in shown],
        "f1": [round(sarl.f1(answer, question.answers), 3) for answer in episode.answers],
    }
