"""Gradient checkpointing, in only as many layers as memory requires.

A checkpointed layer keeps its input alone, and runs again in the backward pass: a third more work.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from model import freezing, placing, ranks

_SPARING_ROOM = 2**28  # bytes
# The families whose memory follows from their config. In any other, every layer is checkpointed.
KNOWN = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text")


class Recompute:
    def __init__(self, lm: Any, setting: str) -> None:
        self._setting, self._count, layers = setting, 0, placing.layers(lm)
        self._layers = len(layers)
        self._weights = max((sum(p.numel() for p in m.parameters()) for m in layers), default=0)
        for index, layer in enumerate(layers if setting != "off" else ()):
            layer.forward = functools.partial(self._run, index, layer.forward)

    def plan(self, lm: Any, tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        """Choose the layers for a pass over so many tokens."""
        self._count = self._layers
        config, frozen = lm.config.get_text_config(), freezing.is_frozen(lm)
        if self._setting == "auto" and torch.is_grad_enabled() and config.model_type in KNOWN:
            each = layer_bytes(config, self._weights, tokens, dtype.itemsize, frozen)
            self._count -= int(_room(lm, device) // each)

    def _run(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        from transformers.cache_utils import Cache

        # A cache would be added to twice.
        has_cache = any(isinstance(value, Cache) for value in kwargs.values())
        if index >= self._count or has_cache or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)


def layer_bytes(config: Any, weights: float, tokens: int, value_bytes: int, frozen: bool) -> float:
    """What a layer of so many weights keeps for the backward pass, unless it is checkpointed."""
    width, heads, mlp = config.hidden_size, config.num_attention_heads, config.intermediate_size
    head = getattr(config, "head_dim", None) or width // heads
    q, kv = heads * head, config.num_key_value_heads * head
    if placing.is_mixture(config):
        mlp = config.num_experts_per_tok * (config.moe_intermediate_size + width)
    # Norms work in fp32. They keep their input and, for their own weight's gradient, its multiple.
    normed = 2 * width + (q + kv) * (config.model_type not in ("llama", "qwen2", "mistral"))
    inputs = (2 if value_bytes == 4 else 5) * width  # in bf16, each projection casts its own
    per_token = 4 * normed * (2 - frozen) + value_bytes * (inputs + 3 * q + 2 * kv + 4 * mlp)
    if "linear_attention" in (getattr(config, "layer_types", None) or ()):
        per_token += 64 * config.linear_num_value_heads * config.linear_value_head_dim
    # Trained weights are cast to bf16, and frozen experts widened; autograd keeps those copies.
    is_copied = placing.is_mixture(config) and value_bytes == 4 if frozen else value_bytes == 2
    return tokens * per_token + is_copied * value_bytes * weights


def cpu_room(weights: int, frozen: bool) -> float:
    """Bytes for activations, where memory is shared with other programs. Whoever trains adapters
    on a large model does so to save memory, so that run takes little."""
    return _SPARING_ROOM if frozen and weights > freezing.SMALL_MODEL else ranks.host_memory() / 4


def _room(lm: Any, device: torch.device) -> float:
    if device.type != "cuda":
        return cpu_room(lm.num_parameters(), freezing.is_frozen(lm))
    cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    waiting = (p for p in lm.parameters() if p.requires_grad and p.grad is None)
    gradients = sum(ranks.local_part(p).nbytes for p in waiting)
    # The other half is for the logits, the layer at work, gathered weights and fragmentation.
    return max(0, torch.cuda.mem_get_info()[0] + cached - gradients) / 2
