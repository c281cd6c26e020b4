"""Run the GPU path on a CPU: the kernels in Triton's interpreter, and CUDA graphs by replay."""

from contextlib import ExitStack, contextmanager
from functools import cache

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sarl.inference.local import cuda_graphs
from sarl.model.kernels import paged


@contextmanager
def emulate_gpu():
    """As TRITON_INTERPRET=1, but reversible and after Triton's import. It does not support bf16."""
    import triton.language as tl
    from triton.runtime import JITFunction, interpreter

    from sarl.model.kernels.triton_attention import compute_output

    interpret = cache(interpreter.InterpretedFunction)
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        # Once, for `tl` and `tl.core`. The interpreter would at each call, and would not undo it.
        for kernel in (compute_output, tl.sum):
            stack.callback(interpreter._patch_lang(kernel.fn).restore)
        patch.setattr(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope())
        patch.setattr(JITFunction, "__getitem__", lambda self, grid: interpret(self.fn)[grid])
        patch.setattr(JITFunction, "__call__", lambda self, *a, **k: interpret(self.fn)(*a, **k))
        patch.setattr(paged, "has_triton", lambda *_: True)
        patch.setattr(cuda_graphs, "CudaGraphCapturer", CudaGraphCapturer)
        yield


class CudaGraphCapturer(TorchDispatchMode):
    """Like a CUDA graph, a replay runs none of the model's Python and reuses the same buffers."""

    def __init__(self, device):
        super().__init__()

    def capture(self, function):
        self.calls = calls = []
        with self:
            output = function()

        def replay():
            for operator, arguments, options, recorded in calls:
                replayed = tree_leaves(operator(*arguments, **options))
                for old, new in zip(tree_leaves(recorded), replayed, strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)
            return output

        return replay

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        assert all(map(torch.is_tensor, tree_leaves(result))), (
            f"{operator} synchronizes with the GPU"
        )
        self.calls.append((operator, arguments, options or {}, result))
        return result
