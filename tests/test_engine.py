"""The engine against plain `transformers`: same log-probabilities, same gradients."""

import asyncio
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import make_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from sarl.agent.sampler import SamplingRequest
from sarl.config.settings import Settings
from sarl.inference.local.kv_cache import get_cache_capacity
from sarl.inference.local.scheduler import run_jobs
from sarl.model import logprobs
from sarl.model.artifacts import read_config
from sarl.model.branches import Branch
from sarl.model.kernels.attention import TreeBatch, tree_attention
from sarl.model.kernels.layout import plan_layout
from sarl.model.policy import Policy
from sarl.model.prefix_tree import Target, TrainingSequence, build_prefix_trees
from sarl.utils.errors import SarlError

REQUIRES_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=REQUIRES_GPU)]
FP32 = Settings(device="cpu", precision="fp32")


@pytest.fixture(scope="module", params=["llama", "qwen2", "qwen3"])
def directory(request, tmp_path_factory):
    return make_model(tmp_path_factory.mktemp(request.param), request.param)


def load_reference_model(directory):
    is_causal_lm = read_config(str(directory)).model_type != "mistral3"
    auto_class = AutoModelForCausalLM if is_causal_lm else AutoModelForImageTextToText
    return auto_class.from_pretrained(directory, attn_implementation="eager")


def compute_reference_logprobs(model, sequences):
    """Return the targets' log-probabilities from one padded batch with full logits."""
    width = max(len(sequence.tokens) for sequence in sequences)
    ids = torch.tensor(
        [sequence.tokens + [0] * (width - len(sequence.tokens)) for sequence in sequences]
    )
    mask = torch.tensor(
        [[n < len(sequence.tokens) for n in range(width)] for sequence in sequences]
    )
    scores = []
    for sequence, logits in zip(sequences, model(ids, attention_mask=mask).logits, strict=True):
        for target in sequence.targets:
            ids = list(target.allowed_token_ids or range(logits.shape[-1]))
            distribution = (logits[target.position - 1, ids] / target.temperature).log_softmax(-1)
            scores.append(distribution[ids.index(sequence.tokens[target.position])])
    return torch.stack(scores)


def sample_token_ids(rng, count):
    return [rng.randrange(2, 400) for _ in range(count)]


def create_conversation_job(index, turns=3, max_delay=0.0, observation_tokens=20):
    """Return a job that shares 40 prompt tokens with all jobs, and 9 more with three others."""

    async def job(sampler):
        rng = random.Random(index)
        sequence = TrainingSequence(
            sample_token_ids(random.Random(0), 40)
            + sample_token_ids(random.Random(100 + index // 4), 9),
            [],
        )
        sampled = []
        for _ in range(turns):
            for length, temperature, allowed_token_ids in ((1, 1.0, (5, 9, 11)), (6, 0.7, ())):
                seed = rng.getrandbits(32)
                request = SamplingRequest(
                    list(sequence.tokens),
                    length,
                    temperature,
                    seed,
                    allowed_token_ids=allowed_token_ids,
                )
                sample = await sampler.sample(request)
                positions = range(len(sequence.tokens), len(sequence.tokens) + len(sample.tokens))
                sequence.targets.extend(
                    Target(position, temperature, allowed_token_ids) for position in positions
                )
                sequence.tokens.extend(sample.tokens)
                sampled += sample.logprobs
            await asyncio.sleep(random.random() * max_delay)
            sequence.tokens.extend(sample_token_ids(rng, rng.randint(1, observation_tokens)))
        return sequence, sampled

    return job


def sample_completions(policy, requests):
    return run_jobs(policy, 4096, [lambda s, r=request: s.sample(r) for request in requests])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("capacity", "observation_tokens"), [(20_000, 20), (130, 20), (20_000, 400)]
)
def test_cached_sampling_matches_reference_logprobs(
    directory, device, capacity, observation_tokens
):
    policy = Policy(directory, Settings(device=device, precision="fp32"))
    results = run_jobs(
        policy,
        capacity,
        [create_conversation_job(n, observation_tokens=observation_tokens) for n in range(12)],
    )
    expected = compute_reference_logprobs(
        load_reference_model(directory), [sequence for sequence, _ in results]
    )
    sampled = torch.tensor([logprob for _, logprobs in results for logprob in logprobs])
    torch.testing.assert_close(sampled, expected, rtol=1e-4, atol=1e-5)


def compute_gradients(policy, sequences, weights, max_tokens):
    weights = weights.to(policy.device)
    logprobs.backward(policy, sequences, max_tokens, lambda n, scores: (scores * weights[n]).sum())
    return {name: p.grad.cpu().float() for name, p in policy.trainable_parameters.items()}


def compute_reference_gradients(directory, sequences, weights):
    model = load_reference_model(directory)
    (compute_reference_logprobs(model, sequences) * weights).sum().backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def sample_weighted_sequences(policy):
    jobs = [
        create_conversation_job(n, observation_tokens=300 if n == 5 else 20)
        for n in (0, *range(12))
    ]
    sequences = [sequence for sequence, _ in run_jobs(policy, 20_000, jobs)]
    sequences.append(
        TrainingSequence(sequences[3].tokens, sequences[3].targets[:4])
    )  # a prefix of another
    count = sum(len(sequence.targets) for sequence in sequences)
    return sequences, torch.randn(count, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("max_tokens", [10_000, 250, 30], ids=["whole", "split", "checkpointed"])
def test_tree_gradients_match_padded_batch(directory, device, max_tokens):
    policy = Policy(directory, Settings(device=device, precision="fp32"), trainable=True)
    sequences, weights = sample_weighted_sequences(policy)
    actual = compute_gradients(policy, sequences, weights, max_tokens)
    for name, expected in compute_reference_gradients(directory, sequences, weights).items():
        assert (actual[name] - expected).norm() <= 1e-4 * expected.norm(), name


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_gradients_approximate_fp32_with_fp32_master_weights(model, device):
    policy = Policy(model, Settings(device=device, precision="bf16"), trainable=True)
    assert {parameter.dtype for parameter in policy.model.parameters()} == {torch.bfloat16}
    assert {master.dtype for master in policy.master_weights.values()} == {torch.float32}
    assert policy.backbone.rotary_emb.inv_freq.dtype == torch.float32
    sequences, weights = sample_weighted_sequences(policy)
    actual = compute_gradients(policy, sequences, weights, 10_000)
    for name, expected in compute_reference_gradients(model, sequences, weights).items():
        assert (actual[name] - expected).norm() <= 0.1 * expected.norm(), name


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
        {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
)
def test_accepted_rope_scalings_are_exact(tmp_path, rope):
    directory = make_model(tmp_path, rope_parameters=rope | {"rope_theta": 10_000.0})
    policy = Policy(directory, FP32)
    sequences, _ = sample_weighted_sequences(policy)
    expected = compute_reference_logprobs(load_reference_model(directory), sequences)
    torch.testing.assert_close(
        logprobs.compute_logprobs(policy, sequences, 500), expected, rtol=1e-4, atol=1e-5
    )


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), min_size=1, max_size=12),
    st.integers(1, 40),
)
def test_trees_contain_every_sequence_and_every_prefix_once(token_lists, max_tokens):
    sequences = [TrainingSequence(tokens, [Target(len(tokens) - 1)]) for tokens in token_lists]
    actual = {}
    for tree in build_prefix_trees(sequences, max_tokens):
        flat = [token for branch in tree.branches for token in branch.tokens]
        prefixes = {
            int(slot): tuple(flat[s] for s in branch.path[: depth + 1])
            for branch in tree.branches
            for depth, slot in enumerate(branch.path)
        }
        assert len(set(prefixes.values())) == tree.size
        actual |= {
            leaf.target_index: [*prefixes[leaf.slot], leaf.token] for leaf in tree.loss_positions
        }
    assert actual == dict(enumerate(token_lists))


def test_sampling_never_computes_a_token_twice(model):
    policy = Policy(model, FP32)
    sequences = [
        sequence
        for sequence, _ in run_jobs(
            policy, 20_000, [create_conversation_job(n, 32) for n in range(8)]
        )
    ]
    [tree] = build_prefix_trees(sequences, 10**6)
    assert policy.tokens_computed == tree.size


@pytest.mark.parametrize("turns", [8, 16, 32])
def test_recomputation_is_bounded_when_cache_holds_third_of_batch(model, turns):
    policy, capacity = Policy(model, FP32), 80 * turns
    sequences = [
        sequence
        for sequence, _ in run_jobs(
            policy, capacity, [create_conversation_job(n, turns) for n in range(16)]
        )
    ]
    [tree] = build_prefix_trees(sequences, 10**6)
    assert tree.size > 3 * capacity
    assert policy.tokens_computed < 1.6 * tree.size


@given(
    st.lists(st.tuples(st.integers(0, 99), st.integers(0, 300), st.integers(1, 90)), max_size=9),
    st.sampled_from([None, 1, 7, 64, 100]),
)
def test_each_token_attends_only_to_its_ancestors_within_window(forks, window):
    branches, size = [Branch([0] * 70, np.arange(70))], 70
    for parent, depth, count in forks:
        prefix = branches[parent % len(branches)].path[:depth]
        branches.append(Branch([0] * count, np.concatenate([prefix, size + np.arange(count)])))
        size += count
    expected = torch.zeros(size, size)
    for branch in branches:
        for position in range(branch.start, len(branch.path)):
            visible = branch.path[: position + 1][-(window or size) :]
            expected[branch.path[position], visible] = 1 / len(visible)
    # Equal scores and one-hot values: the output is then the weights themselves.
    zeros, values = torch.zeros(1, 1, size, size), torch.eye(size)[None, None]
    tree = TreeBatch(plan_layout(branches, 1, 1, size, values, window), torch.arange(size), None)
    actual, _ = tree_attention(
        None, zeros, zeros, values, None, scaling=1.0, tree=tree.select_layer(0)
    )
    torch.testing.assert_close(actual[0, :, 0], expected)


def test_masks_grow_linearly_with_the_context():
    def count_mask_elements(length):
        branch = Branch([0] * length, np.arange(length))
        return sum(
            b.mask.numel() for b in plan_layout([branch], 1, 1, length, torch.ones(1)).blocks
        )

    assert count_mask_elements(32_000) < 8 * count_mask_elements(8_000)


def test_packed_weights_are_refreshed_after_update(model):
    policy, request = (
        Policy(model, Settings(precision="bf16")),
        SamplingRequest([7, 8, 9], 1, 0.0, 0),
    )
    [before] = sample_completions(policy, [request])
    policy.head.weight.mul_(4)
    [after] = sample_completions(policy, [request])
    sequence = TrainingSequence([7, 8, 9, *after.tokens], [Target(3)])
    assert after.logprobs != pytest.approx(before.logprobs, abs=0.5)
    assert after.logprobs == pytest.approx(
        logprobs.compute_logprobs(policy, [sequence], 99).tolist(), abs=0.1
    )


def test_batches_do_not_depend_on_timing(model):
    policy = Policy(model, FP32)
    first, second = (
        run_jobs(
            policy, 20_000, [create_conversation_job(n, max_delay=max_delay) for n in range(12)]
        )
        for max_delay in (0, 0.02)
    )
    assert first == second


def test_sample_frequencies_match_probabilities(model):
    policy, allowed_token_ids = Policy(model, FP32), (5, 9, 11)
    requests = [
        SamplingRequest([7, 8], 1, 1.0, seed, allowed_token_ids=allowed_token_ids)
        for seed in range(3000)
    ]
    sampled_ids = [sample.tokens[0] for sample in sample_completions(policy, requests)]
    sequences = [
        TrainingSequence([7, 8, token], [Target(2, 1.0, allowed_token_ids)])
        for token in allowed_token_ids
    ]
    expected = compute_reference_logprobs(load_reference_model(model), sequences).exp().tolist()
    assert [sampled_ids.count(token) / 3000 for token in allowed_token_ids] == pytest.approx(
        expected, abs=0.03
    )


def test_greedy_sampling_matches_generate(directory):
    prompt = sample_token_ids(random.Random(1), 30)
    [sample] = sample_completions(Policy(directory, FP32), [SamplingRequest(prompt, 12, 0.0, 0)])
    expected = load_reference_model(directory).generate(torch.tensor([prompt]), max_new_tokens=12)
    assert prompt + sample.tokens == expected[0].tolist()


def test_stop_string_ending_inside_token_keeps_token(model):
    policy = Policy(model, FP32)
    red, green = policy.tokenizer.encode_text(" red green")
    [sample] = sample_completions(
        policy, [SamplingRequest([7], 200, 5.0, 0, ("red gr",), (red, green))]
    )
    assert sample.finish_reason == "stop"
    assert sample.tokens[-2:] == [red, green]
    assert policy.tokenizer.decode(sample.tokens).count("red gr") == 1


def test_kv_cache_is_not_reused_after_weight_update(model):
    policy, request = (
        Policy(model, FP32),
        SamplingRequest([7, 8, 9], 1, 1.0, 0, allowed_token_ids=(5, 6)),
    )
    [before] = sample_completions(policy, [request])
    policy.backbone.layers[0].mlp.down_proj.weight.mul_(3)
    [after] = sample_completions(policy, [request])
    sequence = TrainingSequence([7, 8, 9, *after.tokens], [Target(3, 1.0, (5, 6))])
    assert after.logprobs != pytest.approx(before.logprobs, abs=1e-3)
    assert after.logprobs == pytest.approx(
        logprobs.compute_logprobs(policy, [sequence], 99).tolist(), abs=1e-5
    )


def test_head_runs_only_at_sampled_positions_and_in_chunks(model):
    policy, sizes = Policy(model, FP32, trainable=True), []
    policy.head.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))
    sequence = TrainingSequence(
        sample_token_ids(random.Random(0), 1000),
        [Target(position) for position in range(700, 1000)],
    )
    logprobs.backward(policy, [sequence], 2000, lambda _, scores: scores.sum())
    assert sum(sizes) == 300
    assert max(sizes) <= logprobs.HEAD_POSITIONS < 300


def test_default_kv_cache_fits_max_context(model, monkeypatch):
    monkeypatch.setattr("sarl.inference.local.kv_cache.DEFAULT_GB", 0.001)
    assert get_cache_capacity(read_config(model), torch.float32, FP32) == 4096


def test_kv_cache_smaller_than_max_context_is_rejected(model):
    with pytest.raises(SarlError, match="cannot hold one episode of 4096 tokens"):
        get_cache_capacity(read_config(model), torch.float32, Settings(cache_gb=0.001))


def test_missing_weights_raise_instead_of_being_initialized(tmp_path):
    config = Path(make_model(tmp_path)) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 3}))
    with pytest.raises(SarlError, match=r"weights lack model\.layers\.2"):
        Policy(str(tmp_path), FP32)


def test_loading_executes_no_model_code(tmp_path):
    directory = Path(make_model(tmp_path))
    (directory / "custom.py").write_text(f"open({str(directory / 'ran')!r}, 'w')")
    (directory / "custom_generate").mkdir()
    (directory / "custom_generate" / "generate.py").write_text(
        (directory / "custom.py").read_text()
    )
    config = json.loads((directory / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    (directory / "config.json").write_text(json.dumps(config))
    Policy(str(directory), FP32)
    assert not (directory / "ran").exists()

    torch.save(load_reference_model(directory).state_dict(), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    with pytest.raises(SarlError, match="no safetensors"):
        Policy(str(directory), FP32)
