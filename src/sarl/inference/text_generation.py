"""Text generation from prompt templates on any backend, outside the agent loop."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from sarl.agent.auxiliary import PromptTemplate, generate_from_template
from sarl.agent.sampler import Sampler
from sarl.agent.tokenizer import Tokenizer
from sarl.agent.transcript import ContextOverflowError, Transcript
from sarl.config.settings import EpisodeSettings
from sarl.inference.backend import Backend
from sarl.utils.errors import RemoteCallError
from sarl.utils.progress import create_progress_bar


@dataclass(frozen=True)
class TextGenerator:
    """One job's access to a backend. Each call has a new context."""

    sampler: Sampler
    tokenizer: Tokenizer
    settings: EpisodeSettings

    async def generate(
        self, template: PromptTemplate, text: str, max_tokens: int, seed: int | None = None
    ) -> str:
        """Return the template's field for `text`: greedy, or with a `seed` at temperature 1.

        `max_tokens` limits the field in guided mode. In free mode `turn_tokens` limits the reply.
        """
        temperature, max_context = float(seed is not None), self.settings.max_context
        context = Transcript(self.sampler, self.tokenizer, max_context, temperature, seed or 0)
        is_guided = self.settings.mode == "guided"
        max_tokens = max_tokens if is_guided else self.settings.turn_tokens
        return await generate_from_template(context, template, text, max_tokens, is_guided)


def generate_texts[Item, Result](
    backend: Backend,
    settings: EpisodeSettings,
    items: Sequence[Item],
    generate: Callable[[TextGenerator, Item], Awaitable[Result]],
    on_result: Callable[[Item, Result | None, str], None],
    description: str,
) -> None:
    """Run `generate` concurrently for each of `items`.

    Args:
        generate: Makes one or more calls for an item.
        on_result: Called as each item finishes, with the item, its result and an empty string.
            After a failed call or a context overflow it gets the item, None and the cause.
        description: The label of the progress bar.
    """

    async def run_item(item: Item, sampler: Sampler) -> None:
        result, cause = None, ""
        try:
            result = await generate(TextGenerator(sampler, backend.tokenizer, settings), item)
        except RemoteCallError as error:
            cause = str(error)
        except ContextOverflowError:
            limit = min(settings.max_context, backend.tokenizer.max_positions)
            cause = f"the prompt and the reply exceed the context limit of {limit} tokens"
        on_result(item, result, cause)
        progress_bar.update()

    with create_progress_bar(description, "prompts", len(items)) as progress_bar:
        backend.run_jobs([partial(run_item, item) for item in items])
