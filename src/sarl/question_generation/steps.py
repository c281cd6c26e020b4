"""The model calls that question generation is made of, and their prompt templates."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from sarl.agent import protocol
from sarl.agent.auxiliary import PromptTemplate
from sarl.config.settings import Examples
from sarl.data.types import Passage
from sarl.inference.text_generation import TextGenerator
from sarl.utils.toml import read_toml_model

QUESTION_TOKENS, ANSWER_TOKENS, PASSAGE_TOKENS = 48, 16, 384
# The steps that write a few words. The others write a question.
_ANSWER_STEPS = ("picker", "answerer", "product_namer")


class _PromptConfig(BaseModel, extra="forbid"):
    instructions: str
    examples: Examples = ()


class _PromptFile(BaseModel, extra="forbid"):
    """A `--prompts` file. Each key is a step."""

    picker: _PromptConfig | None = None
    asker: _PromptConfig | None = None
    how_to: _PromptConfig | None = None
    answerer: _PromptConfig | None = None
    follower: _PromptConfig | None = None
    composer: _PromptConfig | None = None
    product_namer: _PromptConfig | None = None
    product_rewriter: _PromptConfig | None = None


def read_templates(override_file: Path | None) -> dict[str, PromptTemplate]:
    """Return each step's template: from `override_file` if it has one, else the default."""
    files = filter(None, (Path(__file__).with_name("prompts.toml"), override_file))
    return {
        step: PromptTemplate(
            prompt.instructions, "answer" if step in _ANSWER_STEPS else "search", prompt.examples
        )
        for file in files
        for step, prompt in read_toml_model(file, _PromptFile)
        if prompt
    }


@dataclass(frozen=True)
class StepRunner:
    text_generator: TextGenerator
    templates: dict[str, PromptTemplate]

    async def run_step(self, step: str, *lines: str | Passage, seed: int | None = None) -> str:
        """Return the output of `step` for the input `lines`. It is greedy without a `seed`."""
        text = "\n".join(map(self._format_line, lines))
        max_tokens = ANSWER_TOKENS if step in _ANSWER_STEPS else QUESTION_TOKENS
        return await self.text_generator.generate(self.templates[step], text, max_tokens, seed)

    def _format_line(self, line: str | Passage) -> str:
        if isinstance(line, str):
            return line
        text = protocol.format_passages([line])
        return f"Passage: {self.text_generator.tokenizer.trim(text, PASSAGE_TOKENS)}"
