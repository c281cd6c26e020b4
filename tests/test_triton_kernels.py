"""The Triton kernels against dense PyTorch, interpreted or on a GPU, and their compilation."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from fake_cuda import emulate_gpu
from test_engine import DEVICES

from sarl.model.branches import Branch
from sarl.model.kernels import fused_head, paged

triton = pytest.importorskip("triton", reason="only torch's CUDA builds include Triton")
# What a block may use on sm_86 and sm_89, the least of the supported GPUs.
MAX_SHARED_BYTES = 99 * 1024
POINTER_TYPES = {
    "*bf16": "query key_values output d_output d_query logits d_logits",
    "*fp32": "logsumexp output_dots d_key_values logprobs entropies d_logprobs",
    "*i32": "key_slots tiles",
    "*i64": "tokens",
}


@pytest.fixture(params=DEVICES)
def create_input(request):
    is_gpu, generator = request.param == "cuda", torch.Generator().manual_seed(0)
    dtype = torch.bfloat16 if is_gpu else torch.float32
    with nullcontext() if is_gpu else emulate_gpu():
        yield lambda *shape: torch.randn(shape, generator=generator).to(request.param, dtype)


def assert_matches_with_gradients(kernel, reference, inputs):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    results = []
    for outputs in (kernel(*inputs), reference(*(tensor.double() for tensor in inputs))):
        weights = torch.randn(outputs[0].shape, generator=torch.Generator().manual_seed(1))
        results.append([*outputs, *torch.autograd.grad(outputs[0], inputs, weights.to(outputs[0]))])
    tolerance = 1e-5 if inputs[0].dtype == torch.float32 else 0.01
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window"), [(3, 1, 80, None), (2, 2, 256, 7), (2, 1, 128, 70)]
)
def test_attention_matches_dense_attention(create_input, heads, kv_heads, head_dim, window):
    slots = np.random.default_rng(0).permutation(160)
    # A root, a fork inside its second key tile, and one decoded token. Other slots are unused.
    paths = slots[:135], np.r_[slots[:70], slots[135:150]], np.r_[slots[:128], slots[150]]
    branches = [Branch([0] * count, path) for count, path in zip((135, 15, 1), paths, strict=True)]
    inputs = create_input(151, heads, head_dim), create_input(2 * kv_heads, 160, head_dim)
    inputs[1][:, slots[151:]] = torch.nan
    device, mask = inputs[0].device, torch.zeros(151, 160, dtype=torch.bool)
    prefixes = (b.path[: end + 1] for b in branches for end in range(b.start, len(b.path)))
    for row, prefix in enumerate(prefixes):
        mask[row, prefix[-(window or 160) :]] = True
    arrays = paged.plan_tiles(branches, heads // kv_heads, needs_gradient=True)
    metadata = paged.PagedMetadata(*(torch.from_numpy(array).to(device) for array in arrays))

    def attend_densely(query, key_values):
        key, value = key_values.nan_to_num().repeat_interleave(heads // kv_heads, 0).chunk(2)
        scores = (0.1 * query.transpose(0, 1) @ key.mT).masked_fill(~mask.to(device), -torch.inf)
        return [(scores.softmax(-1) @ value).transpose(0, 1)]

    assert_matches_with_gradients(
        lambda *tensors: [paged.paged_attention(*tensors, metadata, 0.1, window)],
        attend_densely,
        inputs,
    )


def test_fused_head_matches_log_softmax(create_input):
    logits = create_input(3, 9001) * 4 + torch.arange(9001).to(create_input(1)) / 1000
    tokens = torch.tensor([0, 4096, 9000], device=logits.device)

    def score_densely(logits):
        logprobs = (logits / 0.7).log_softmax(-1)
        return logprobs[range(3), tokens], -(logprobs.exp() * logprobs).sum(-1)

    assert_matches_with_gradients(
        lambda logits: fused_head.score_targets(logits, tokens, 1 / 0.7), score_densely, [logits]
    )


def compile_kernel(kernel, options, capability):
    """Compile as a launch on aligned bf16 tensors would."""
    types = {name: kind for kind, names in POINTER_TYPES.items() for name in names.split()}
    types |= {"scale": "fp32", "slot_count": "i32", "window": "i32"}
    constants = {name: value for name, value in options.items() if name.isupper()}
    signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
    alignments = {
        (parameter.num,): [["tt.divisibility", 16]]
        for parameter in kernel.params
        if signature[parameter.name].startswith("*") and not parameter.do_not_specialize
    }
    return triton.compile(
        triton.compiler.ASTSource(kernel, signature, constants, alignments),
        triton.backends.compiler.GPUTarget("cuda", capability, 32),
        {name: value for name, value in options.items() if name not in constants},
    )


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile(capability):
    from sarl.model.kernels import triton_attention, triton_head

    for name in ("compute_output", "compute_query_gradient", "accumulate_key_value_gradient"):
        options = paged.get_launch_options(name, 16, 2, 128)
        compiled = compile_kernel(getattr(triton_attention, name), options, capability)
        assert ("wgmma" if capability == 90 else "mma.sync") in compiled.asm["ptx"]
        assert capability == 90 or compiled.metadata.shared <= MAX_SHARED_BYTES
    for kernel in (triton_head.compute_logprobs, triton_head.compute_logit_gradient):
        options = fused_head.LAUNCH_OPTIONS | {"VOCAB_SIZE": 151_936}
        assert compile_kernel(kernel, options, capability).asm["cubin"]
