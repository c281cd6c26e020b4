"""Check the GPU's engine, its CUDA graphs and compiled layers against an eager forward pass."""

from dataclasses import replace

import numpy as np
import torch

from sarl.agent.sampler import Completion, SamplingRequest
from sarl.inference.local.engine_protocol import StepResults
from sarl.inference.local.pipelined_engine import PipelinedEngine
from sarl.model import probe
from sarl.model.branches import Branch
from sarl.model.compilation import uncompile_layers
from sarl.model.policy import Policy
from sarl.utils.errors import SarlError
from sarl.utils.logging import logger

_SAMPLED_TOKENS, _CAPACITY = 4, 64
# For the same hidden states. A logit of 32 has a rounding error of up to 0.125 in bf16.
_LOGPROB_TOLERANCE = 0.25


def check_pipelined_engine(policy: Policy) -> None:
    """If sampling is wrong, turn off CUDA graphs and compilation. Raise if it is still wrong."""
    if not (reason := _describe_mismatch(policy)):
        return
    logger.warning(f"The model runs without CUDA graphs and compilation, which is slower: {reason}")
    policy.path = replace(policy.path, supports_cuda_graphs=False)
    uncompile_layers(policy.text_model.layers)
    if reason := _describe_mismatch(policy):
        raise SarlError(f'sampling on {policy.device} is wrong: {reason}; try precision = "fp32"')


def _describe_mismatch(policy: Policy) -> str:
    token_count = policy.tokens_computed
    try:
        _compare_with_forward_pass(policy)
    except Exception as error:
        return probe.describe_failure("the engine", error)
    finally:
        policy.tokens_computed = token_count
    return ""


def _compare_with_forward_pass(policy: Policy) -> None:
    engine, results = PipelinedEngine(policy, _CAPACITY), StepResults()
    prompts = probe.create_probe_tokens(policy.text_model, policy.device).tolist()
    for index, prompt in enumerate(prompts):
        engine.add_request(index, SamplingRequest(prompt, _SAMPLED_TOKENS, 1.0, index))
    while len(results) < len(prompts):
        results |= engine.step()
    for index, prompt in enumerate(prompts):
        if not isinstance(completion := results[index], Completion):
            raise completion
        tokens = prompt + completion.tokens[:-1]
        with torch.no_grad():  # so the layers run eagerly
            expected = policy.forward([Branch(tokens, np.arange(len(tokens)))], None)
            actual = engine.cache.hidden[engine.cache.match(tokens)]
            errors = probe.compute_relative_errors(actual, expected.float())
            sampled = slice(len(prompt) - 1, None)
            logprobs = policy.compute_next_token_logprobs(actual[sampled], 1.0, ()).cpu()
        for part in (errors, errors[sampled]):
            probe.require_error_below("its hidden states", part.mean(), 2 * policy.path.tolerance)
        chosen = logprobs[range(len(logprobs)), completion.tokens]
        error = (chosen - torch.tensor(completion.logprobs)).abs().mean()
        probe.require_error_below("its log-probabilities", error, _LOGPROB_TOLERANCE)
