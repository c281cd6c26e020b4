"""Transfers between host and device that do not wait for queued kernels, and free GPU memory."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def stage_array(array: ArrayLike, device: torch.device) -> Tensor:
    """Return `array` as a host tensor that can be copied to `device` asynchronously."""
    tensor = torch.from_numpy(np.asarray(array))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload_array(array: ArrayLike, device: torch.device) -> Tensor:
    return stage_array(array, device).to(device, non_blocking=True)


class Download:
    """A copy of `tensors` to the host, which starts when the kernels queued so far have run."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        device = tensors[0].device
        self._event = (
            torch.cuda.current_stream(device).record_event() if tensors[0].is_cuda else None
        )

    def wait_for_lists(self) -> list[list[Any]]:
        if self._event is not None:
            self._event.synchronize()
        return [copy.tolist() for copy in self._copies]


def get_free_bytes(device: torch.device) -> int:
    """Return the GPU memory that is free or only cached by torch's allocator. It is 0 on a CPU."""
    if device.type != "cuda":
        return 0
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes
