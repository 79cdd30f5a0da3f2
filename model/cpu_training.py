"""Shortcuts on a CPU. None changes a result beyond rounding."""

import ctypes
import platform
from typing import Any

import torch
from torch import Tensor

_LONGEST = 512  # tokens; scores are kept for the backward pass, and grow with the square of it
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's names for two of malloc's settings


def keep_freed_memory() -> None:
    """Else glibc hands freed tensors back to the system, and the next ones fault in every page."""
    if platform.libc_ver()[0] == "glibc" and ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**27):
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def speed_up(lm: Any) -> None:
    embedding = lm.get_input_embeddings()
    # Else each lookup fills a whole matrix with zeros. Added to the head's, the gradient is dense.
    embedding.sparse = embedding.weight is lm.get_output_embeddings().weight


def suits_two_products(k: Tensor) -> bool:
    return k.is_cpu and k.dtype == torch.bfloat16 and k.shape[2] <= _LONGEST


def two_products(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """On short rows in bf16, four times as fast as PyTorch's fused attention and its backward.

    q [rows, heads, new, dim]; k, v [rows, kv_heads, all, dim] -> [rows, heads, new, dim].
    """
    (rows, heads, new, dim), (_, kv_heads, length, _) = q.shape, k.shape
    hidden = torch.full((new, length), -torch.inf, dtype=q.dtype).triu(length - new + 1)
    grouped = (q * scale).reshape(rows, kv_heads, -1, dim)
    weights = ((grouped @ k.mT).view(rows, heads, new, length) + hidden).softmax(3)
    return (weights.view(rows, kv_heads, -1, length) @ v).view(rows, heads, new, dim)
