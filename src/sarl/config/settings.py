"""The settings that all methods share. Flags and TOML keys are generated from these classes."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, model_validator

from sarl.config import prompts

Examples = tuple[tuple[str, str], ...]
RetrieverKind = Literal["auto", "bm25", "dense", "hybrid"]
JUDGE_OUTCOME = "judge"


class SettingsGroup(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
    _objects: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def objects(self) -> Mapping[str, Any]:
        """The Python objects behind settings such as `method`, by key. They are never stored."""
        return self._objects

    def attach_objects(self, **objects: Any) -> Self:
        """Return a copy that also has `objects`."""
        settings = self.model_copy()
        settings._objects = self._objects | objects
        return settings


class EngineSettings(SettingsGroup):
    """Where the model runs, and its memory budget."""

    device: str = Field(
        "auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu, cuda or cuda:N"
    )
    precision: Literal["auto", "fp32", "bf16"] = Field(
        "auto", description="compute type; auto is bf16 where the device has it"
    )
    cache_gb: float | None = Field(
        None,
        gt=0,
        description="KV cache size in GB; if unset, 2 or half of the free GPU memory, "
        "and at least one context",
    )
    vllm: str = Field("", description="comma-separated URLs of vLLM servers to sample from")


class EpisodeSettings(SettingsGroup):
    """How an episode runs, in training and at inference."""

    format: Literal["tags", "tools"] = Field(
        "tags", description="actions are tags in the text, or the model's native tool calls"
    )
    tools: str = Field("", description="tool format: comma-separated module:function tools")
    mode: Literal["guided", "free"] = Field(
        "guided", description="who writes an action's syntax: the loop (guided) or the model"
    )
    max_turns: int = Field(32, ge=1, description="searches and answers, across all revisions")
    max_searches: int | None = Field(None, ge=1, description="searches, across all revisions")
    max_context: int = Field(8192, ge=1, description="tokens in a context, or the model's limit")
    turn_tokens: int = Field(512, ge=1, description="free mode: tokens in a turn or an assessment")
    think_tokens: int = Field(64, ge=0, description="guided mode: tokens in a thought; 0 for none")
    query_tokens: int = Field(32, ge=1, description="guided mode: tokens in a query")
    answer_tokens: int = Field(32, ge=1, description="guided mode: tokens in an answer")
    note_tokens: int = Field(48, ge=1, description="guided mode: tokens in a summary or a note")
    query_heat: float = Field(
        1.0, ge=0, description="guided mode: multiplies the training temperature in queries"
    )
    choice_heat: float = Field(
        1.0, ge=0, description="guided mode: multiplies the training temperature in actions"
    )
    search_first: bool = Field(False, description="guided mode: each pass starts with a search")
    retriever: RetrieverKind = Field(
        "auto", description="how an index is searched; auto is hybrid if it has vectors, else bm25"
    )
    top_k: int = Field(3, ge=1, description="passages for each search")
    passage_tokens: int = Field(512, ge=1, description="tokens shown of each passage")
    repeat_passages: bool = Field(
        True, description="if false, the next best passage replaces one that was shown"
    )
    search_timeout: float = Field(
        30, gt=0, description="timeout in seconds for each search attempt"
    )
    instructions: str = Field(prompts.INSTRUCTIONS, description="the policy's system prompt")
    examples: Examples = Field(prompts.EXAMPLES, description="few-shot [question, turns] pairs")


class MethodSettings(SettingsGroup):
    """The method, and how its episodes are rewarded."""

    method: str = Field("sarl-plus", description="one of sarl's methods, or module:Class")
    outcome: str = Field(
        "em",
        pattern=r"^(em|f1|cover_em|squad_em|squad_f1|judge|[\w.]+:[\w.]+|.*:.+#[0-9a-f]+)$",
        description="an answer's score: em, f1, cover_em, squad_em, squad_f1, judge, "
        "or module:function",
    )
    threshold: float = Field(0.5, gt=0, le=1, description="the minimum outcome of a correct answer")
    repeat_cost: float = Field(0.0, ge=0, description="reward penalty for each repeated query")
    scale_advantages: bool = Field(
        False, description="divide advantages by the group's standard deviation"
    )
    mask_overlong: bool = Field(
        False, description="episodes that reach max_turns or max_context carry no loss"
    )
    teach_stopping: bool = Field(
        True, description="sarl-plus and warm-up: supervise the choice to search or answer"
    )

    @classmethod
    def from_settings(cls, settings: BaseModel) -> Self:
        """Return this group, with the values that `settings` has for its fields."""
        return cls(**{name: value for name, value in settings if name in cls.model_fields})


class TrainingSettings(SettingsGroup):
    """What is trained, how, and for how long."""

    model: str = Field(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        description="a Hugging Face name, a model directory or a run",
    )
    steps: int | None = Field(None, ge=1, description="stop after this step")
    minutes: float | None = Field(
        None, gt=0, description="stop within this time; with neither limit, after one epoch"
    )
    seed: int = Field(0, description="seeds the question order and all sampling")
    questions_per_step: int = Field(16, ge=1, description="groups in a step")
    group_size: int = Field(5, ge=2, description="episodes for each question")
    mini_batches: int = Field(1, ge=1, description="updates that a step is split into")
    temperature: float = Field(1.0, gt=0, description="sampling temperature in training")
    learning_rate: float = Field(1e-6, gt=0, description="AdamW's peak learning rate")
    warmup_steps: int = Field(0, ge=0, description="steps of linear learning rate warm-up")
    decay_steps: int | None = Field(
        None, ge=1, description="the learning rate is divided by 1 + step / decay_steps"
    )
    teacher_steps: int = Field(
        0, ge=0, description="the first steps imitate the hindsight teacher, for at most 2 epochs"
    )
    teacher_learning_rate: float = Field(
        1e-5, gt=0, description="the peak learning rate of teacher steps and of a warm-up"
    )
    teacher_assessments: float = Field(
        0.0, ge=0, le=1, description="the fraction of demonstrations with written assessments"
    )
    momentum: float = Field(0.9, ge=0, lt=1, description="AdamW's first beta")
    weight_decay: float = Field(0.01, ge=0, description="AdamW's weight decay")
    max_grad_norm: float = Field(0.5, gt=0, description="the gradient is clipped to this norm")
    clip_low: float = Field(0.2, ge=0, le=1, description="the PPO ratio's clip range below 1")
    clip_high: float = Field(0.28, ge=0, description="the PPO ratio's clip range above 1")
    importance_cap: float = Field(
        2.0, ge=1, description="with vLLM: the cap on a token's importance weight"
    )
    kl_weight: float = Field(0.0, ge=0, description="weight of the k3 KL to the starting model")
    lora_rank: int = Field(0, ge=0, description="train LoRA adapters of this rank; 0 trains all")
    train_embeddings: bool = Field(True, description="without LoRA: train embeddings and head too")
    micro_batch_tokens: int | None = Field(
        None, ge=1, description="tokens in a backward pass; if unset, 2048 or what fits the GPU"
    )
    validation_size: int = Field(200, ge=0, description="questions held out; at most a fifth")
    validate_every: int = Field(50, ge=1, description="steps between validations")
    judge: str = Field("", description='the model that judges answers if outcome is "judge"')
    judge_endpoint: str = Field(
        "", description="the URL of the judge's server; its key is SARL_JUDGE_API_KEY"
    )
    track: Literal["none", "tensorboard", "wandb"] = Field(
        "none", description="also send the metrics to tensorboard or wandb"
    )
    save_minutes: float = Field(5, ge=0, description="time between checkpoints")


class Settings(TrainingSettings, MethodSettings, EpisodeSettings, EngineSettings):
    """All groups under flat keys.

    The keys that a method declares are extras here, as JSON values, so that a stored run opens
    without importing its method. `Method.settings` holds them typed.
    """

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _validate_mini_batches(self) -> Self:
        if self.mini_batches > self.questions_per_step:
            raise ValueError(
                f"mini_batches = {self.mini_batches} cannot exceed "
                f"questions_per_step = {self.questions_per_step}"
            )
        return self

    @model_validator(mode="after")
    def _validate_tools(self) -> Self:
        if self.tools and self.format != "tools":
            raise ValueError(f'tools = {self.tools!r} needs format = "tools"')
        return self

    def dump_inference_settings(self) -> dict[str, Any]:
        """Return the episode and method settings as JSON values."""
        excluded = {*TrainingSettings.model_fields, *EngineSettings.model_fields}
        return self.model_dump(mode="json", exclude=excluded)
