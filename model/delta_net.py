"""Qwen3.5's linear attention in the trainer, through our chunked form of the delta rule.

It takes the place of transformers' fallback, and of flash-linear-attention if that is installed.
"""

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from kernels.delta_chunks import chunked_gated_delta


def speed_up(lm: Any) -> None:
    for module in lm.modules():
        if type(module).__name__ == "Qwen3_5GatedDeltaNet":
            module.forward = functools.partial(_forward, module)


def _forward(layer: Any, hidden_states: Tensor, **options: Any) -> Tensor:
    """[rows, tokens, width] -> the same."""
    if any(options.get(name) is not None for name in ("cache", "cache_params", "attention_mask")):
        return type(layer).forward(layer, hidden_states, **options)  # such as in `generate`
    x, tokens = hidden_states, hidden_states.shape[1]
    qkv = F.silu(layer.conv1d(layer.in_proj_qkv(x).mT)[:, :, :tokens]).mT
    q, k, v = qkv.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=2)
    q, k = q.unflatten(2, (-1, layer.head_k_dim)), k.unflatten(2, (-1, layer.head_k_dim))
    v = v.unflatten(2, (-1, layer.head_v_dim))
    log_decay = -layer.A_log.float().exp() * F.softplus(layer.in_proj_a(x).float() + layer.dt_bias)
    out = chunked_gated_delta(q, k, v, log_decay, layer.in_proj_b(x).sigmoid())
    return layer.out_proj(layer.norm(out, layer.in_proj_z(x).view(out.shape)).flatten(2))
