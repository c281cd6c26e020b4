"""Run synthetic episodes on a baseline, and `transformers`' `generate` as one baseline."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from synthetic_episodes import TURN_TOKENS, SyntheticEpisodes
from transformers import DynamicCache, GenerationConfig

# Maps every episode's context to the tokens of its next turn.
TurnGenerator = Callable[[list[list[int]]], list[list[int]]]
GENERATION_CONFIG = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=TURN_TOKENS)


def run_episodes(episodes: SyntheticEpisodes, generate_turn: TurnGenerator) -> list[list[int]]:
    """Return each episode's tokens."""
    expected = episodes.turn_tokens
    contexts = [episodes.get_prompt(index) for index in range(episodes.episode_count)]
    for turn_index in range(episodes.turn_count):
        for index, tokens in enumerate(generate_turn(contexts)):
            if len(tokens) != expected:
                raise SystemExit(f"a baseline sampled {len(tokens)} tokens, expected {expected}")
            contexts[index] += tokens + episodes.get_passage(index, turn_index)
    return contexts


def create_turn_generator(
    model: Any, episodes: SyntheticEpisodes, keep_cache: bool, batch_size: int
) -> TurnGenerator:
    """Contexts have equal lengths and no padding, so `generate` can keep its KV cache."""
    model.generation_config = copy.copy(GENERATION_CONFIG)
    model.generation_config.max_new_tokens = episodes.turn_tokens
    batch_starts = range(0, episodes.episode_count, batch_size)
    caches = [DynamicCache() if keep_cache else None for _ in batch_starts]

    @torch.inference_mode()
    def generate_turn(contexts: list[list[int]]) -> list[list[int]]:
        batches = torch.tensor(contexts, device=model.device).split(batch_size)
        outputs = [
            model.generate(ids, attention_mask=torch.ones_like(ids), past_key_values=cache)
            for ids, cache in zip(batches, caches, strict=True)
        ]
        return torch.cat(outputs)[:, len(contexts[0]) :].tolist()

    return generate_turn
