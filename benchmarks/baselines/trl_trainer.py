"""The workload on TRL's `GRPOTrainer`, through `sarl.integrations.trl`.

It samples with batched `transformers` `generate`, and not with sarl's engine.

It is configured for speed: no gradient checkpointing, no reference model, a fused optimiser,
small micro-batches with little padding, and the allocator settings that sarl uses.
"""

import copy
import os
import tempfile
import time
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workload import StepResult, Timing, TruncatingIndex, Workload

from sarl.config.settings import Settings
from sarl.integrations.trl import SearchEnvironment
from sarl.model.loading import select_device_and_dtype
from sarl.training.loss import get_loss_normalizer
from sarl.training.optimizer import BETA_2
from sarl.training.timer import get_peak_memory_gb
from sarl.utils import hardware


class TimedEnvironment(SearchEnvironment, TrainerCallback):
    """sarl's TRL integration, which also times each step and counts its tokens."""

    def __init__(self, workload: Workload, model: Any, dtype: torch.dtype) -> None:
        settings = workload.settings.dump_inference_settings()
        del settings["scale_advantages"]
        settings["method"] = "workload:AlwaysSearchGrpo"
        super().__init__(TruncatingIndex(workload.index), **settings)
        self.steps: list[StepResult] = []
        # `generate` is much faster on a bf16 copy of the weights than under autocast.
        self.sampling_model = model if dtype == torch.float32 else copy.deepcopy(model).to(dtype)
        for module in {model, self.sampling_model}:
            module.get_input_embeddings().register_forward_pre_hook(self._count_tokens)

    def _count_tokens(self, _: Any, inputs: tuple[torch.Tensor]) -> None:
        if torch.is_grad_enabled():
            self.steps[-1].training_tokens += inputs[0].numel()
        else:
            self.steps[-1].sampling_tokens += inputs[0].numel()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.steps.append(StepResult(time.perf_counter(), 0.0, 0, 0, 0))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps[-1].seconds = time.perf_counter() - self.steps[-1].seconds

    def get_sampling_model(self, trainer: GRPOTrainer) -> Any:
        return self.sampling_model

    def generate_rollouts(self, prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        if self.sampling_model is not trainer.model:
            self.sampling_model.load_state_dict(trainer.model.state_dict())
        rows = super().generate_rollouts(prompts, trainer)
        spans = (span for episode in rows["episode"] for span in episode.spans)
        self.steps[-1].episode_tokens += sum(len(span.tokens) for span in spans)
        return rows

    def compute_rewards(self, **columns: Any) -> list[float | None]:
        rewards = super().compute_rewards(**columns)
        self.steps[-1].reward = fmean(rewards)
        return rewards


def add_trl_adapter(model: Any, rank: int, **options: Any) -> Any:
    lora = LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    return get_peft_model(model, lora, **options)


def train_with_trl(
    model: Any, environment: Any, rows: list[dict[str, Any]], settings: Settings, micro_batch: int
) -> None:
    """Train on `rows` in order. `environment` samples, gives the rewards and is a callback."""
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    device, dtype = select_device_and_dtype(settings)
    with tempfile.TemporaryDirectory() as directory:
        config = GRPOConfig(
            output_dir=directory,
            use_cpu=device.type == "cpu",
            bf16=dtype == torch.bfloat16,
            gradient_checkpointing=False,  # transformers 5.17 lacks its new name.
            num_generations=settings.group_size,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=settings.questions_per_step
            * settings.group_size
            // micro_batch,
            max_steps=len(rows) // settings.questions_per_step,
            shuffle_dataset=False,
            beta=0.0,
            loss_type="dr_grpo",
            max_completion_length=get_loss_normalizer(1, settings),
            scale_rewards="none",
            optim="adamw_torch_fused",
            learning_rate=settings.learning_rate,
            lr_scheduler_type="constant",
            adam_beta2=BETA_2,
            weight_decay=settings.weight_decay,
            max_grad_norm=settings.max_grad_norm,
            seed=settings.seed,
            report_to="none",
            logging_strategy="no",
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            model,
            reward_funcs=environment.compute_rewards,
            args=config,
            train_dataset=Dataset.from_list(rows),
            processing_class=AutoTokenizer.from_pretrained(settings.model),
            rollout_func=environment.generate_rollouts,
            callbacks=[environment],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def time_trl(workload: Workload, micro_batch: int, attention: str) -> Timing:
    hardware.configure_allocator()
    settings = workload.settings
    device, dtype = select_device_and_dtype(settings)
    bf16 = dtype == torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(
        settings.model, dtype=torch.float32, attn_implementation=attention
    ).to(device)
    for module in (model.model.embed_tokens, model.lm_head):
        module.requires_grad_(False)
    if settings.lora_rank:
        model = add_trl_adapter(model, settings.lora_rank)
    environment = TimedEnvironment(workload, model, dtype)
    questions = (question for step in workload.get_step_batches() for question in step)
    rows = [{"prompt": question.question, "answers": question.answers} for question in questions]
    train_with_trl(model, environment, rows, settings, micro_batch)
    parameter_count = sum(
        parameter.numel() for parameter in model.parameters() if parameter.requires_grad
    )
    return Timing(
        environment.steps, "bf16" if bf16 else "fp32", parameter_count, get_peak_memory_gb()
    )
