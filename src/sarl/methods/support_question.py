"""From a chat's last message to the question that the method `support` searches for."""

import re

from sarl.agent.auxiliary import run_auxiliary_prompt
from sarl.agent.loop import Rollout
from sarl.data.scoring import normalize_tokens
from sarl.data.types import History
from sarl.methods import support_prompts as prompts

# A longer message is neither classified as small talk nor assumed to depend on the chat.
MAX_SHORT_MESSAGE_WORDS = 10
EARLIER_MESSAGE_TOKENS = 96
_HISTORY_LINE = re.compile(r"\n(User|Assistant): (.*)")
_REFERENCE = re.compile(r"^(and|but|why|(what|how) about)\b|\b(its?|that|this|them|those|one)\b")


def split_history(prompt_text: str) -> tuple[str, History]:
    """Return the last message and the chat before it. This inverts `append_history`."""
    message, separator, lines = prompt_text.rpartition("\nEarlier in this chat:")
    if not separator or _HISTORY_LINE.sub("", lines):
        return prompt_text, ()
    return message, tuple((role.lower(), text) for role, text in _HISTORY_LINE.findall(lines))


async def is_small_talk(rollout: Rollout, message: str) -> bool:
    if len(normalize_tokens(message)) > MAX_SHORT_MESSAGE_WORDS:
        return False
    label = await run_auxiliary_prompt(rollout, prompts.TRIAGE, message, max_tokens=1)
    return normalize_tokens(label)[:1] == [prompts.SMALL_TALK]


async def resolve_follow_up(rollout: Rollout, message: str, history: History) -> str:
    """Return `message` as a question that is clear without `history`.

    A small model often returns the earlier question, or `message` unchanged. Then `message` is
    used, followed by the earlier question if it is short and has a word that refers back.
    """
    trim = rollout.main.tokenizer.trim
    latest = {role: trim(text, EARLIER_MESSAGE_TOKENS) for role, text in history}
    if not (earlier := latest.get("user")):
        return message
    text = f"{message}\nEarlier question: {earlier}"
    if rollout.settings.mode == "free" and "assistant" in latest:
        text += f"\nIts answer: {latest['assistant']}"
    max_tokens = len(rollout.main.tokenizer.encode_text(message)) + rollout.settings.query_tokens
    rewritten = await run_auxiliary_prompt(rollout, prompts.STANDALONE_QUESTION, text, max_tokens)
    words, rewritten_words = normalize_tokens(message), set(normalize_tokens(rewritten))
    new_words = set(words).difference(normalize_tokens(earlier))
    if rewritten_words & new_words and rewritten_words.difference(words):
        return rewritten
    refers_back = len(words) <= MAX_SHORT_MESSAGE_WORDS and _REFERENCE.search(" ".join(words))
    return f"{message} (after: {earlier})" if refers_back else message
