"""The GPU path against plain `transformers`: on a CPU under Triton's interpreter, and on a GPU."""

import asyncio
from functools import cache, partial

import pytest
import torch
from fake_cuda import emulate_gpu
from test_engine import (
    DEVICES,
    REQUIRES_GPU,
    compute_gradients,
    compute_reference_gradients,
    compute_reference_logprobs,
    create_conversation_job,
    load_reference_model,
    sample_completions,
)
from tiny import make_model

import sarl
from sarl.agent.sampler import SamplingRequest
from sarl.config.settings import Settings
from sarl.inference.local import step_runner
from sarl.inference.local.backend import LocalBackend
from sarl.inference.local.kv_cache import get_bytes_per_token, get_cache_capacity
from sarl.inference.local.pipelined_engine import PipelinedEngine
from sarl.inference.local.scheduler import run_jobs
from sarl.model import compilation, gpu_check, micro_batch, path_selection
from sarl.model.kernels import paged
from sarl.model.policy import Policy
from sarl.utils.errors import SarlError

pytest.importorskip("triton", reason="only torch's CUDA builds include Triton")
# The interpreter's time is proportional to the numbers of layers and KV heads.
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(params=DEVICES)
def settings(request, monkeypatch):
    if request.param == "cuda":
        yield Settings(device="cuda", precision="bf16")
        return
    monkeypatch.setattr(step_runner, "GRAPH_TOKENS", (16,))
    monkeypatch.setattr(step_runner, "EAGER_FORWARD_TOKENS", 32)
    # Slow under the interpreter, so only its own test runs it.
    monkeypatch.setattr(path_selection, "check_triton_kernels", lambda *_: None)
    with emulate_gpu():
        yield Settings(device="cpu", precision="fp32")


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("small"), **SMALL)


@pytest.fixture
def policy(small_model, settings):
    return Policy(small_model, settings)


def is_close(actual, expected, settings):
    tolerance = 1e-4 if settings.precision == "fp32" else 0.1
    return (actual - expected).norm() <= tolerance * expected.norm()


def assert_matches_reference(results, directory, settings):
    sequences = [sequence for sequence, _ in results]
    expected = compute_reference_logprobs(load_reference_model(directory), sequences)
    sampled = torch.tensor([logprob for _, logprobs in results for logprob in logprobs])
    assert is_close(sampled - expected.mean(), expected - expected.mean(), settings)


@pytest.mark.parametrize(("architecture", "capacity"), [("qwen3", 100), ("gemma3_text", 9000)])
def test_sampling_matches_reference_logprobs(tmp_path, settings, architecture, capacity):
    is_gpu, shape = settings.device == "cuda", SMALL | {"num_hidden_layers": 2}
    policy = Policy(make_model(tmp_path, architecture, **shape), settings)
    assert policy.path.supports_cuda_graphs
    observation_tokens = 900 if is_gpu and capacity > 100 else 12
    jobs = [
        create_conversation_job(index, turns=2, observation_tokens=observation_tokens)
        for index in (range(200) if is_gpu else (0, 5))
    ]
    assert_matches_reference(run_jobs(policy, capacity, jobs), tmp_path, settings)


def test_pipelined_engine_stops_and_shares_tokens_as_the_cpu_engine(policy, small_model, settings):
    red, green = policy.tokenizer.encode_text(" red green")
    stopped = SamplingRequest([7], 200, 50.0, 0, ("red gr",), (red, green))
    requests = [stopped, stopped, SamplingRequest([7, 8, 9, 10], 3, 0.0, 0)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paged, "has_triton", lambda *_: False)
        expected = sample_completions(Policy(small_model, settings), requests)
    engine, results = PipelinedEngine(policy, 500, prefill_chunk_tokens=2), {}
    engine.add_request(4, SamplingRequest([20, 21, 22], 1, 0.0, 0))
    engine.step()  # a chunk of a prompt, and nothing to sample
    engine.release(4)
    for episode_id, request in enumerate([*requests, stopped]):
        engine.add_request(episode_id, request)
    engine.step()
    engine.release(3)  # while its token is in flight
    while len(results) < len(requests):
        results |= engine.step()
    assert [results[index].tokens for index in range(3)] == [c.tokens for c in expected]
    # The two equal completions share their slots, up to and including the stop token's.
    assert 500 - engine.cache.unpinned_count == 1 + len(results[0].tokens) + 5
    for episode_id in results:
        engine.release(episode_id)
    assert engine.cache.unpinned_count == 500


def test_decoding_replays_a_graph_and_overlaps_a_search(policy):
    calls, checks, is_decoded = [], [], asyncio.Event()
    policy.backbone.register_forward_pre_hook(lambda *_: calls.append(1))
    policy.tokenizer.end_ids = frozenset()

    async def decode(sampler):
        await sampler.sample(SamplingRequest([7], 8, 1.0, 0))
        is_decoded.set()

    with policy.interruptible(lambda *_: checks.append(1)):
        run_jobs(policy, 100, [lambda _: asyncio.wait_for(is_decoded.wait(), 60), decode])
    assert len(calls) <= 2  # the warm-up and the capture
    assert len(checks) >= 8


def test_expert_routing_is_not_captured_in_a_graph(tmp_path, settings):
    policy = Policy(make_model(tmp_path, "qwen3_moe", **SMALL), settings)
    assert policy.uses_triton
    assert not policy.path.supports_cuda_graphs
    results = run_jobs(policy, 100, [create_conversation_job(0, turns=1)])
    assert_matches_reference(results, tmp_path, settings)


def test_compiled_gradients_match_reference_with_one_graph(tmp_path, settings, monkeypatch, caplog):
    model = make_model(tmp_path, "mistral", **SMALL | {"num_hidden_layers": 2})
    with monkeypatch.context() as patch:
        patch.setattr(paged, "has_triton", lambda *_: False)
        jobs = [create_conversation_job(index, turns=1) for index in (0, 5)]
        sequences = [sequence for sequence, _ in run_jobs(Policy(model, settings), 500, jobs)]
    weights = torch.randn(sum(len(sequence.targets) for sequence in sequences))
    expected_gradients = compute_reference_gradients(model, sequences, weights)
    torch.compiler.reset()
    if settings.device == "cpu":  # Inductor's C++ takes a minute, and is not what a GPU runs.
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
        uncached = cache(compilation._compile_forward.__wrapped__)
        monkeypatch.setattr(compilation, "_compile_forward", uncached)
    policy = Policy(model, settings, trainable=True)
    for max_tokens in (None, 30):  # one tree, then checkpointed layers
        policy.model.zero_grad()
        with torch.compiler.set_stance("fail_on_recompile"):
            actual = compute_gradients(policy, sequences, weights, max_tokens)
        for name, expected in expected_gradients.items():
            assert is_close(actual[name], expected, settings), name
    assert all("forward" in vars(layer) for layer in policy.text_model.layers), caplog.text


@pytest.mark.parametrize("kernel_name", [None, "accumulate_key_value_gradient"])
def test_wrong_gradient_kernel_is_detected_at_load(small_model, settings, monkeypatch, kernel_name):
    launch = paged._launch
    monkeypatch.setattr(path_selection, "check_triton_kernels", gpu_check.check_triton_kernels)
    monkeypatch.setattr(
        paged,
        "_launch",
        lambda name, *a: launch(name, *a[:-2], a[-2] * (1.05 if name == kernel_name else 1), a[-1]),
    )
    policy = Policy(small_model, settings)
    assert policy.path.packed
    assert policy.uses_triton == (kernel_name is None)


def test_wrong_compilation_is_detected_at_load(small_model, settings, monkeypatch):
    monkeypatch.setattr(compilation, "_compile_forward", lambda: lambda layer, x, **_: 0 * x)
    policy = Policy(small_model, settings, trainable=True)
    assert "forward" not in vars(policy.text_model.layers[0])


def test_stale_graph_input_is_detected_at_load(policy, settings, monkeypatch):
    LocalBackend(policy, settings)
    assert policy.path.supports_cuda_graphs
    run_step = step_runner.StepRunner._run_step

    def run_with_constant_tokens(runner, tokens, *inputs):
        return run_step(runner, tokens.clamp(min=0), *inputs)

    monkeypatch.setattr(step_runner.StepRunner, "_run_step", run_with_constant_tokens)
    LocalBackend(policy, settings)
    assert not policy.path.supports_cuda_graphs
    assert policy.tokens_computed == 0


def test_wrong_sampling_is_refused_at_load(policy, settings, monkeypatch):
    monkeypatch.setattr(step_runner, "get_logit_temperature", lambda _: 0.1)
    with pytest.raises(SarlError, match="is wrong: its log-probabilities differ"):
        LocalBackend(policy, settings)


def test_batch_sizes_follow_free_memory(policy, settings, monkeypatch):
    get_capacity = partial(get_cache_capacity, policy.config, policy.dtype, settings)
    token_bytes = get_bytes_per_token(policy.config, policy.dtype)
    capacities = [get_capacity(count * token_bytes) for count in (10, 20_000, 10**9)]
    assert capacities == pytest.approx([4096, 10_000, 128 * 4096], abs=1)
    budgets = []
    for free_bytes in (1, 2**22, 2**23, 2**40):
        monkeypatch.setattr(micro_batch, "get_free_bytes", lambda _, count=free_bytes: count)
        budgets.append(micro_batch.select_micro_batch_tokens(policy))
    assert budgets == pytest.approx([256, budgets[1], 2 * budgets[1], 16_384], abs=1)


@REQUIRES_GPU
def test_training_resumes_on_cuda(train, tmp_path):
    # With a KL penalty every step updates the weights, even if its advantages are 0.
    options = {"device": "cuda", "precision": "bf16", "lora_rank": 4, "kl_weight": 0.01}
    metrics = sarl.resume(train(out=tmp_path, steps=2, **options), steps=4).read("metrics")
    assert [row["step"] for row in metrics if row["sampler_gap"] < 0.1] == [1, 2, 3, 4]
