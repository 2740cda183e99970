"""Where a network runs, and the library defaults that would go wrong there."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from omop_prognosis.training import ranks


def device_type() -> str:
    """`cuda`, `mps` (an Apple GPU, which several processes cannot share) or `cpu`."""
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() and ranks.count() == 1 else "cpu"


def load_network(kind: Any, folder: Path, **config: Any) -> Any:
    """`from_pretrained`, without the kernels that `transformers` would fetch from the hub once it is on a GPU."""
    return kind.from_pretrained(folder, use_safetensors=True, use_kernels=False, **config)


@contextmanager
def gpu_settings() -> Iterator[None]:
    """Attention without cuDNN, which builds a plan for each length of batch, and LSTMs without its TF32."""
    attention = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(attention), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
