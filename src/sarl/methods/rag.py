"""Plain retrieval-augmented generation: one search for the question itself, then the answer."""

from types import MappingProxyType

from sarl.agent import protocol
from sarl.agent.episode import Turn
from sarl.agent.loop import Rollout
from sarl.agent.tools.search import SEARCH
from sarl.config.settings import EpisodeSettings
from sarl.methods.base import InferenceOnlyMethod
from sarl.methods.closed_book import AnsweringRollout


class ReadingRollout(AnsweringRollout):
    tools = (SEARCH,)

    @classmethod
    def build_instructions(cls, settings: EpisodeSettings) -> str:
        return (
            f"Read the passages, then answer in a few words{cls._describe_answer_tags(settings)}."
        )

    @classmethod
    def format_example(cls, question: str, turns: str) -> str:
        passages = protocol.wrap_observation("\n".join(protocol.parse_observations(turns)))
        search = protocol.wrap_in_tag("search", question)
        return f"{search}\n{passages}\n{super().format_example(question, turns)}"


class Rag(InferenceOnlyMethod):
    rollout_class = ReadingRollout
    defaults = MappingProxyType({**InferenceOnlyMethod.defaults, "max_turns": 2})

    async def infer(self, rollout: Rollout) -> None:
        rollout.episode.turns.append(turn := Turn("search", rollout.episode.question))
        rollout.renderer.append_action(rollout.main, turn)
        rollout.append_observation(await rollout.act(turn))
        await rollout.search_and_answer()

    @property
    def returns_first_answer(self) -> bool:
        return type(self).infer is Rag.infer
