"""A loaded model: its forward pass over a token tree, and its next-token distribution."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from sarl.agent.tokenizer import HuggingFaceTokenizer
from sarl.config.settings import Settings
from sarl.distributed.process_group import SINGLE_PROCESS
from sarl.model import architecture, artifacts, loading, size
from sarl.model.branches import Branch
from sarl.model.device import upload_array
from sarl.model.gpu_check import compile_checked_layers
from sarl.model.head import run_from_head
from sarl.model.kernels.norms import patch_rms_norm_backward
from sarl.model.padded import compute_padded_hidden_states
from sarl.model.path_selection import select_path
from sarl.model.rounding import round_into, round_to_dtype
from sarl.utils.atomic_io import translate_write_errors
from sarl.utils.logging import logger

Weights = dict[str, torch.Tensor]


class Policy:
    process_group = SINGLE_PROCESS
    check_interrupt: Callable[..., None] | None = None
    """Set by `interruptible`, for a CUDA graph's caller: a replay runs no hook."""

    def __init__(
        self, name: str, settings: Settings, trainable: bool = False, log_path: bool = True
    ) -> None:
        """Load a model, or a LoRA adapter over its base. The weights get the compute dtype.

        If `log_path` and the model takes the general path, one line says why.
        """
        self.device, self.dtype = loading.select_device_and_dtype(settings)
        self.precision, self.tokens_computed = loading.get_precision_name(settings), 0
        base = artifacts.get_adapter_base(name)
        self._directory = directory = artifacts.locate_model(base or name)
        trains_adapter = trainable and settings.lora_rank > 0
        model = loading.read_model(name, directory, self.dtype)
        self.hf_tokenizer: Any = loading.read_tokenizer(name, directory)
        self.text_model = text_model = architecture.find_text_model(model)
        self.config = text_model.config
        """The config of the text decoder."""
        self.tokenizer = HuggingFaceTokenizer(
            self.hf_tokenizer,
            loading.get_end_token_ids(model, self.hf_tokenizer),
            architecture.get_max_positions(self.config),
        )
        if base:
            model = loading.load_adapter(model, name, settings.lora_rank if trainable else None)
        elif trains_adapter:
            model = loading.add_adapter(text_model, name, settings)
        else:
            model.requires_grad_(False)
            frozen = set() if settings.train_embeddings else text_model.get_embedding_parameters()
            for parameter in text_model.get_text_parameters() - frozen:
                parameter.requires_grad_(trainable)
        self.model: Any = model.eval()
        self.has_adapter = bool(base or trains_adapter)
        self.trainable_parameters: Weights = {
            n: p for n, p in model.named_parameters() if p.requires_grad
        }
        self.master_weights: Weights = {}
        """This rank's shard of the trained weights, in fp32."""
        self._move_to_device()
        self.path = select_path(name, text_model, self.device, self.dtype)
        if log_path and not self.path.packed:
            logger.info(f"{name} runs on the general path: {self.path.general_reason}")
        if not (trainable and self._compile_layers()):
            patch_rms_norm_backward(self.backbone)

    @property
    def backbone(self) -> Any:
        return self.text_model.backbone

    @property
    def head(self) -> Any:
        return self.text_model.head

    @property
    def uses_triton(self) -> bool:
        return bool(self.path.packed and self.path.packed.uses_triton)

    @cached_property
    def layer_widths(self) -> list[int]:
        return size.list_layer_widths(self.text_model.model.config)

    def forward(
        self, branches: Sequence[Branch], kv_cache: list[torch.Tensor] | None
    ) -> torch.Tensor:
        """Return the last hidden state of each token of `branches`, as `(tokens, hidden_size)`.

        On the general path, each branch must be a whole sequence and `kv_cache` must be None.
        """
        self.tokens_computed += sum(len(branch.tokens) for branch in branches)
        if packed := self.path.packed:
            return packed.run(
                self.backbone, *packed.prepare_inputs(branches, kv_cache, self.device)
            )
        return compute_padded_hidden_states(self.text_model, branches, self.device)

    def compute_next_token_logprobs(
        self,
        hidden: torch.Tensor,
        temperature: float | torch.Tensor,
        allowed_token_ids: tuple[int, ...],
    ) -> torch.Tensor:
        """Return log-probabilities over `allowed_token_ids`, or the vocabulary if that is empty.

        `hidden` is `(tokens, hidden_size)`, and a `temperature` tensor is `(tokens, 1)`. The
        sampler and the loss both use this distribution.
        """
        transform = self.path.logit_transform
        columns = upload_array(allowed_token_ids, self.device) if allowed_token_ids else slice(None)
        if transform is None:
            logits = run_from_head(self.text_model, hidden).float()[:, columns]
        elif allowed_token_ids:
            logits = hidden.float() @ self.head.weight[columns].float().T
            logits = transform(
                logits if self.head.bias is None else logits + self.head.bias[columns]
            )
        else:
            logits = transform(self.head(hidden).float())
        is_scaled = isinstance(temperature, torch.Tensor) or temperature != 1
        return torch.log_softmax(logits / temperature if is_scaled else logits, -1)

    def get_unsharded_policy(self) -> "Policy":
        """Return a policy that has all weights, and so runs without collective operations."""
        return self

    def interruptible(self, check: Callable[..., None]) -> AbstractContextManager[Any]:
        """Return a context in which `check` is called before each forward pass."""
        stack = ExitStack()
        stack.enter_context(self.backbone.register_forward_pre_hook(check))
        stack.callback(setattr, self, "check_interrupt", self.check_interrupt)
        self.check_interrupt = check
        return stack

    @torch.no_grad()
    def copy_master_weights_to_model(self) -> None:
        for name, master in self.master_weights.items():
            round_into(
                self.get_local_shard(self.trainable_parameters[name]),
                master,
                self._get_shard_offset(name),
            )

    def get_local_shard(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return this rank's shard of a trained weight, or of its gradient."""
        return tensor

    def to_dtensor(self, name: str, shard: torch.Tensor) -> torch.Tensor:
        """Return the distributed tensor of a `shard` that is laid out like the weight `name`."""
        return shard

    def set_adapter_base(self, base: str) -> None:
        """Set the location of the base model that `save` records, if there is an adapter."""
        if self.has_adapter:
            self.model.active_peft_config.base_model_name_or_path = base

    def save(self, directory: Path, exact: bool = True) -> None:
        """Write a directory that plain `transformers`, or `peft`, loads.

        It holds the fp32 master weights if `exact`, and otherwise those in the compute dtype.
        """
        trained, dtype = self._trained_weights(exact), torch.float32 if exact else self.dtype

        def write_on_main() -> None:
            with translate_write_errors(directory):
                self._write_files(directory, trained, dtype)

        self.process_group.run_on_main_and_broadcast(write_on_main)

    def _write_files(self, directory: Path, trained: Weights, dtype: torch.dtype) -> None:
        weights = {name: trained.get(name, p.data) for name, p in self.model.named_parameters()}
        if self.has_adapter:
            self.model.save_pretrained(directory, state_dict=weights, save_embedding_layers=False)
        else:
            weights = {name: weight.to(dtype) for name, weight in weights.items()}
            buffers = dict(self.model.named_buffers())
            weights |= {name: buffers[name] for name in self.model.state_dict() if name in buffers}
            # One file, so that replacing a saved model is one rename.
            self.model.save_pretrained(directory, state_dict=weights, max_shard_size="10TB")
            self.model.config.dtype = self.config.dtype = dtype
            self.model.config.save_pretrained(directory)
            if self.text_model.is_multimodal:
                loading.copy_processor_files(self._directory, directory)
        self.hf_tokenizer.save_pretrained(directory)

    def _trained_weights(self, exact: bool) -> Weights:
        return self.master_weights if exact else {}

    def _get_shard_offset(self, name: str) -> int:
        return 0

    def _compile_layers(self) -> bool:
        """Return whether they were compiled. A layer that synchronizes would break the graph."""
        path = self.path
        if not (path.packed and path.supports_cuda_graphs and self.process_group.size == 1):
            return False
        return compile_checked_layers(self.text_model, path.packed, self.device, path.tolerance)

    def _move_to_device(self) -> None:
        """Load the text decoder. A vision or audio encoder stays on the CPU, only to be saved."""
        text_parameters = self.text_model.get_text_parameters()
        for name, parameter in self.model.named_parameters():
            if parameter in text_parameters or parameter.requires_grad:
                self._load_parameter(name, parameter)
        # The buffers are not cast: RoPE's frequencies must stay in fp32.
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device))

    def _load_parameter(self, name: str, parameter: torch.Tensor) -> None:
        # A copy: memory-mapped weights have an arbitrary alignment, which changes rounding.
        data = parameter.data.to(self.device, copy=True)
        if parameter.requires_grad:
            self.master_weights[name] = data = data.float()
        parameter.data = round_to_dtype(data, self.dtype)
