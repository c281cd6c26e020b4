"""The think, search, answer loop that training, evaluation and serving share."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from sarl.agent import protocol
from sarl.agent.episode import Episode, Turn, ends_truncated
from sarl.agent.renderers import get_renderer
from sarl.agent.renderers.base import Renderer
from sarl.agent.sampler import Sampler
from sarl.agent.tokenizer import Tokenizer
from sarl.agent.tools.base import Tool
from sarl.agent.tools.function import load_function_tools
from sarl.agent.tools.search import SEARCH
from sarl.agent.transcript import ContextOverflowError, Transcript
from sarl.config.settings import EpisodeSettings, Examples
from sarl.data.types import Passage
from sarl.retrieval.retriever import Retriever, retrieve


async def retrieve_unseen(
    retriever: Retriever, query: str, top_k: int, shown: list[Passage], settings: EpisodeSettings
) -> list[Passage]:
    """Search. Unless `repeat_passages` is set, the next best replaces a passage in `shown`."""
    if settings.repeat_passages or not (shown_ids := {passage.id for passage in shown}):
        return await retrieve(retriever, query, top_k, settings.search_timeout)
    results = await retrieve(retriever, query, top_k + len(shown_ids), settings.search_timeout)
    return [passage for passage in results if passage.id not in shown_ids][:top_k]


class Rollout:
    """An episode in progress. It receives the question's text, never the gold answers.

    A method with other rules or tools subclasses it.
    """

    tools: ClassVar[tuple[Tool, ...]] = (SEARCH,)
    """The built-in tools that the prompt declares. The setting `tools` adds a user's."""
    offers_tools: ClassVar[bool] = True
    """If false, the policy can only answer."""
    reflection_tag: ClassVar[str] = ""
    """If set, the turn after a search starts with this field."""
    hint: ClassVar[str] = ""
    """If set, an invalid turn gets this observation instead of ending the episode."""

    def __init__(
        self,
        question: str,
        sampler: Sampler,
        tokenizer: Tokenizer,
        retriever: Retriever,
        settings: EpisodeSettings,
        temperature: float,
        seed: int,
    ) -> None:
        self.retriever, self.settings = retriever, settings
        self.main = Transcript(sampler, tokenizer, settings.max_context, temperature, seed)
        self.on_search: Callable[[Turn], None] = lambda turn: None
        self.on_answer: Callable[[str], None] = lambda prefix: None
        """A method may call this with a growing prefix of its final answer, for streaming."""
        self.renderer = self.get_renderer(tokenizer, settings)
        self.actions = (*(self.renderer.tools if self.offers_tools else ()), "answer")
        self.episode = Episode(question, self.main.spans, answer_suffix=self.renderer.answer_suffix)
        self.main.append_template_text(self.build_prompt(tokenizer, settings))
        self.main.append_untrusted_text("user", f" {protocol.escape_tags(question)}")
        self.main.append_template_text(self.renderer.question_suffix)

    @classmethod
    def get_renderer(cls, tokenizer: Tokenizer, settings: EpisodeSettings) -> Renderer:
        tools = cls.tools + (load_function_tools(settings) if cls.offers_tools else ())
        thinking = settings.mode == "free" or settings.think_tokens > 0
        return get_renderer(settings.format, tokenizer, tools, thinking)

    @classmethod
    def build_prompt(cls, tokenizer: Tokenizer, settings: EpisodeSettings) -> str:
        instructions, examples = cls.build_instructions(settings), cls.build_examples(settings)
        return cls.get_renderer(tokenizer, settings).build_prompt(instructions, examples)

    @classmethod
    def build_examples(cls, settings: EpisodeSettings) -> Examples:
        examples = tuple((q, cls.format_example(q, turns)) for q, turns in settings.examples)
        if settings.mode == "guided" and not settings.think_tokens:
            return tuple((q, protocol.remove_tag("think", turns)) for q, turns in examples)
        return examples

    @classmethod
    def build_instructions(cls, settings: EpisodeSettings) -> str:
        return settings.instructions

    @classmethod
    def format_example(cls, question: str, turns: str) -> str:
        """Rewrite a few-shot example's `turns` with this class's tags."""
        return turns

    @classmethod
    def parse_queries(cls, text: str) -> list[str]:
        """Return the queries in the argument of a search action."""
        return [text]

    @property
    def remaining_turns(self) -> int:
        return self.settings.max_turns - len(self.episode.turns)

    @property
    def can_search(self) -> bool:
        max_searches = self.settings.max_searches
        return max_searches is None or len(self.episode.searches) < max_searches

    async def search_and_answer(self) -> bool:
        """Run turns until an answer. Without one, set `episode.ending` and return False."""
        is_guided = self.settings.mode == "guided"
        try:
            while self.remaining_turns > 0:
                turn = await (self._run_guided_turn() if is_guided else self._run_free_turn())
                self.episode.turns.append(turn)
                if turn.action == "answer":
                    return True
                if turn.action == "invalid" and not self.hint:
                    self.episode.ending = "invalid"
                    return False
                if self.remaining_turns:
                    self.append_observation(await self._get_observation(turn))
            self.episode.ending = "turns"
        except ContextOverflowError:
            self.episode.ending = "context"
        return False

    def get_legal_actions(self, reflection: str) -> tuple[str, ...]:
        """Guided mode: return the actions that may follow this turn's `reflection`."""
        turns = self.episode.turns
        actions = tuple(a for a in self.actions if a != "search" or self.can_search)
        if self.remaining_turns == 1 or (not self.can_search and not self.settings.tools):
            return ("answer",)
        starts_pass = not turns or turns[-1].action == "answer"
        if self.settings.search_first and starts_pass and "search" in actions:
            return ("search",)
        return actions

    async def generate_reflection(self) -> str:
        """Guided mode: sample the field `reflection_tag`."""
        self.main.append_template_text(f"<{self.reflection_tag}>")
        return await self.main.generate_field(self.reflection_tag, self.settings.note_tokens)

    async def act(self, turn: Turn) -> str:
        """Execute the action of `turn`, and return the observation."""
        return await self.renderer.tools[turn.action].call(self, turn)

    async def search(self, turn: Turn, query: str) -> list[Passage]:
        """Retrieve passages, truncate them to `passage_tokens`, and record them in `turn`."""
        settings, trim = self.settings, self.main.tokenizer.trim
        shown = [passage for search in self.episode.searches for passage in search.passages]
        results = await retrieve_unseen(self.retriever, query, settings.top_k, shown, settings)
        passages = []
        for passage in results:
            title = trim(passage.title, settings.passage_tokens)
            text = trim(passage.text, settings.passage_tokens)
            if (title, text) != (passage.title, passage.text):
                turn.trimmed_ids.append(passage.id)
                turn.trimmed += 1
            passages.append(replace(passage, title=title, text=text))
        turn.queries.append(query)
        turn.passages += passages
        self.on_search(Turn("search", query, queries=[query], passages=passages))
        return passages

    def append_observation(self, observation: str) -> None:
        """Append the observation for the episode's last turn."""
        self.renderer.append_observation(self.main, self.episode.turns[-1].action, observation)

    def append_feedback(self, text: str, as_user_message: bool = True) -> None:
        """Append `text` as a user message, or else inside the assistant's message."""
        delimiters = self.renderer.delimiters
        if as_user_message or self.settings.format == "tools":
            prefix, suffix = delimiters.assistant_to_user, delimiters.user_to_assistant
        else:
            prefix, suffix = f"{delimiters.before_result}\n", f"\n{delimiters.after_result}"
        self.main.append_template_text(prefix)
        self.main.append_untrusted_text("assessor", f"Feedback: {protocol.escape_tags(text)}")
        self.main.append_template_text(suffix)

    async def generate_preamble(self) -> Turn:
        """Guided mode: sample the reflection and the thought that precede an action."""
        main, turns, preamble = self.main, self.episode.turns, Turn("invalid", "")
        if self.reflection_tag and turns and turns[-1].action == "search":
            preamble.reflection = await self.generate_reflection()
            main.append_template_text("\n")
        if self.settings.think_tokens:
            preamble.thought = await self.renderer.generate_thought(
                main, self.settings.think_tokens
            )
        return preamble

    async def sample_action_type(self, actions: tuple[str, ...], context: Transcript) -> str:
        """Guided mode: sample one of `actions`, and append its opening to `context`."""
        openings = [self.renderer.get_opening(action) for action in actions]
        action = actions[await context.sample_choice(openings, self.settings.choice_heat)]
        if self.settings.format == "tools" and actions == ("search",) and not self.episode.turns:
            self.episode.forced_call = context.spans[-1]
        return action

    async def generate_action(
        self, preamble: Turn, actions: tuple[str, ...], context: Transcript
    ) -> Turn:
        """Guided mode: sample one of `actions` and its argument. An empty argument is invalid."""
        settings, action = self.settings, await self.sample_action_type(actions, context)
        max_tokens, temperature_scale = settings.query_tokens, settings.query_heat
        if action == "answer":
            max_tokens, temperature_scale = settings.answer_tokens, 1.0
        text = await self.renderer.generate_argument(context, action, max_tokens, temperature_scale)
        return Turn(
            action if text else "invalid",
            text,
            preamble.thought,
            preamble.reflection,
            truncated=ends_truncated(context.spans),
        )

    async def _get_observation(self, turn: Turn) -> str:
        if turn.action == "search" and not self.can_search:
            return "No searches are left. Answer now."
        return self.hint if turn.action == "invalid" else await self.act(turn)

    async def _run_guided_turn(self) -> Turn:
        preamble = await self.generate_preamble()
        actions = self.get_legal_actions(preamble.reflection)
        return await self.generate_action(preamble, actions, self.main)

    async def _run_free_turn(self) -> Turn:
        return await self.renderer.generate_turn(
            self.main, self.actions, self.reflection_tag, self.settings.turn_tokens
        )
