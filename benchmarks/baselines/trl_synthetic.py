"""Synthetic episodes on TRL's `GRPOTrainer`, with a LoRA adapter in bf16.

It samples with one batched `generate` call a turn. The KV cache is kept between turns and the
adapter is merged meanwhile, both of which are faster than TRL's own tool loop.
"""

from typing import Any

import torch
from baselines.transformers_generate import create_turn_generator, run_episodes
from baselines.trl_trainer import add_trl_adapter, train_with_trl
from synthetic_episodes import SyntheticEpisodes, read_clock
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, TrainerCallback

from sarl.config.settings import Settings

MICRO_BATCH_EPISODES = 4
# cuDNN's attention builds a plan for each new context length, and so at each decoding step.
_SAMPLING_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class SyntheticEnvironment(TrainerCallback):
    def __init__(self, episodes: SyntheticEpisodes) -> None:
        self.episodes = episodes
        self.seconds: list[tuple[float, float]] = []
        """Each step's time in sampling and in training."""

    def generate_rollouts(self, prompts: list[str], trainer: Any) -> dict[str, Any]:
        episodes, model, self._start = self.episodes, trainer.model, read_clock()
        model.merge_adapter()
        generate_turn = create_turn_generator(model.get_base_model(), episodes, True, len(prompts))
        with sdpa_kernel(_SAMPLING_BACKENDS):
            contexts = run_episodes(episodes, generate_turn)
        model.unmerge_adapter()
        self._sampling_end, prompt_length = read_clock(), len(episodes.get_prompt(0))
        turn_mask = [1] * episodes.turn_tokens + [0] * episodes.passage_tokens
        mask = (turn_mask * episodes.turn_count)[: len(contexts[0]) - prompt_length]
        return {
            "prompt_ids": [context[:prompt_length] for context in contexts],
            "completion_ids": [context[prompt_length:] for context in contexts],
            "logprobs": None,
            "env_mask": [mask] * len(contexts),
        }

    def compute_rewards(self, prompts: list[str], **_: Any) -> list[float]:
        return [float(index % 2) for index in range(len(prompts))]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append((self._sampling_end - self._start, read_clock() - self._sampling_end))


def time_trl(
    settings: Settings, episodes: SyntheticEpisodes, step_count: int
) -> list[tuple[float, float]]:
    model = AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.bfloat16)
    model = add_trl_adapter(
        model.to(settings.device), settings.lora_rank, autocast_adapter_dtype=False
    )
    environment = SyntheticEnvironment(episodes)
    rows = [{"prompt": "a"}] * (step_count * settings.questions_per_step)
    micro_batch = min(MICRO_BATCH_EPISODES, episodes.episode_count)
    train_with_trl(model, environment, rows, settings, micro_batch)
    return environment.seconds
