"""A GRPO step on one GPU, beside TRL's `GRPOTrainer` and the hardware's floor.

The model has Qwen2.5's shape, random bf16 weights and a LoRA adapter; nothing is downloaded. Every
episode is trained on. The first step includes compilation, and the last one is compared.
"""

import argparse
import gc
import tempfile
from collections.abc import Callable

import torch
from baselines.trl_synthetic import time_trl
from synthetic_episodes import GROUP_SIZE, SyntheticEpisodes, read_clock
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

from sarl.config.settings import Settings
from sarl.inference.local.backend import LocalBackend
from sarl.model import logprobs, size
from sarl.model.artifacts import read_config
from sarl.model.packed import get_token_shape
from sarl.model.policy import Policy
from sarl.training.advantages import Batch
from sarl.training.batch_loss import BatchLoss
from sarl.training.optimizer import Optimizer

CONFIG_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "vocab_size", "tie_word_embeddings"),
)
# "tiny" is for testing this script.
SHAPES = {
    "0.5B": (896, 4864, 24, 14, 2, 151_936, True),
    "3B": (2048, 11008, 36, 16, 2, 151_936, True),
    "7B": (3584, 18944, 28, 28, 4, 152_064, False),
    "tiny": (32, 64, 1, 2, 1, 30_000, True),
}
MAX_SAMPLER_GAP = 0.1
# Each step's time in sampling and in training.
StepSeconds = list[tuple[float, float]]


def write_model(shape: tuple, device: str, directory: str) -> None:
    config = Qwen2Config(**dict(zip(CONFIG_FIELDS, shape, strict=True)), eos_token_id=None)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    backend = Tokenizer(models.BPE({"a": 0}, []))
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(directory)


def time_sarl(settings: Settings, episodes: SyntheticEpisodes, step_count: int) -> StepSeconds:
    load_start = read_clock()
    policy = Policy(settings.model, settings, trainable=True)
    optimizer, backend = Optimizer(policy, settings), LocalBackend(policy, settings)
    print(f"sarl: loading, compilation and checks take {read_clock() - load_start:.0f} s")
    if policy.device.type == "cuda" and not policy.path.supports_cuda_graphs:
        raise SystemExit("the check at load turned off the GPU path")
    seconds = []
    for step in range(1, step_count + 1):
        start, rollouts = read_clock(), episodes.sample_from(backend)
        sampling_end, batch = read_clock(), Batch()
        for index, (row, sampled) in enumerate(rollouts):
            batch.add_sampled(row, [index % 2 - 0.5] * len(sampled), sampled)
        loss = BatchLoss(
            *(batch, len(rollouts), settings, policy.device),
            reference_logprobs=None,
            old_logprobs=None,
            needs_importance_correction=False,
        )
        local_loss = logprobs.backward(policy, batch.rows, None, loss, loss.entropies)
        gap = loss.reduce_metrics(local_loss, policy.process_group, True).sampler_gap
        optimizer.update(step)
        seconds.append((sampling_end - start, read_clock() - sampling_end))
        print(f"sarl: step {step} has a sampler_gap of {gap:.3f}, limit {MAX_SAMPLER_GAP}")
        if not gap <= MAX_SAMPLER_GAP:
            raise SystemExit("the log-probabilities of sampling and training differ")
    return seconds


def measure_rate(function: Callable[[], object], work: int) -> float:
    """Return `work` per second, for the fastest of several calls."""
    durations = []
    for _ in range(10):
        start = read_clock()
        function()
        durations.append(read_clock() - start)
    return work / min(durations)


def estimate_floor(settings: Settings, episodes: SyntheticEpisodes, width: int) -> StepSeconds:
    """Count the linear layers' arithmetic and decoding's memory reads, at the measured rates."""
    matrix = torch.randn(width, width, device=settings.device, dtype=torch.bfloat16)
    buffer = matrix.repeat(8, 1)
    flop_rate = measure_rate(lambda: matrix @ matrix, 2 * width**3)
    byte_rate = measure_rate(buffer.clone, 2 * buffer.nbytes)
    print(f"The device does {flop_rate / 1e12:.0f} TFLOP/s and {byte_rate / 1e12:.1f} TB/s")
    config, count = read_config(settings.model), episodes.episode_count
    layer_size = size.count_model_parameters(config) - size.count_embedding_parameters(config)
    head_size, prompt_length = config.vocab_size * config.hidden_size, len(episodes.get_prompt(0))
    decode_steps = episodes.turn_count * episodes.turn_tokens
    passage_length = (episodes.turn_count - 1) * episodes.passage_tokens
    prefill_tokens = count / GROUP_SIZE * prompt_length + count * passage_length
    mean_context = prompt_length + (passage_length + decode_steps) / 2
    cache_size = count * mean_context * torch.Size(get_token_shape(config)).numel()
    prefill = 2 * layer_size * prefill_tokens / flop_rate
    decode = decode_steps * 2 * (layer_size + head_size + cache_size) / byte_rate
    # A frozen weight needs no gradient, so the backward pass costs as much as the forward pass.
    sampled_flops = 4 * (layer_size + head_size) * count * decode_steps
    return [(prefill + decode, 2 * prefill + sampled_flops / flop_rate)]


def report_steps(name: str, seconds: StepSeconds) -> float:
    """Print each step, and return the last one's seconds."""
    for sampling, training in seconds:
        total = sampling + training
        print(f"{name}: {total:.2f} s, of which sampling {sampling:.2f}, training {training:.2f}")
    if torch.cuda.is_initialized():
        print(f"{name}: peak memory {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="3B")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--episodes", type=int, default=128)
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    is_tiny = options.shape == "tiny"
    episodes = SyntheticEpisodes(options.episodes, *((2, 5, 3) if is_tiny else (4, 400, 96)))
    print(torch.cuda.get_device_name() if options.device == "cuda" else "CPU", torch.__version__)
    with tempfile.TemporaryDirectory() as directory:
        write_model(SHAPES[options.shape], options.device, directory)
        group_size = min(GROUP_SIZE, options.episodes)
        settings = Settings(
            **{"model": directory, "device": options.device, "precision": "bf16", "lora_rank": 16},
            **{"group_size": group_size, "questions_per_step": options.episodes // group_size},
        )
        floor = report_steps("floor", estimate_floor(settings, episodes, 64 if is_tiny else 8192))
        seconds = report_steps("sarl", time_sarl(settings, episodes, options.steps))
        trl_seconds = report_steps("TRL", time_trl(settings, episodes, options.steps))
    print(
        f"sarl takes {seconds / floor:.2f} of the floor, {seconds / trl_seconds:.2f} of TRL's time"
    )


if __name__ == "__main__":
    main()
