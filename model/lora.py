"""LoRA (Hu et al., 2021): leave a linear layer's matrix W frozen, and learn a low-rank change.

    y = x W^T + (alpha / rank) (x A^T) B^T        A [rank, in], B [out, rank]

B starts at 0, so training starts from the model as it was. Every linear layer but the output head
gets a pair. The two terms are never merged while training: W is 16-bit, and would round away a
small change.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from cli import UserError
from model import freezing

ALPHA = 32  # with this fixed, the best learning rate barely depends on the rank
# transformers' fused state-space kernels read this layer's matrix, and would pass an adapter by.
_STATE_SPACE = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")

Changes = Mapping[str, tuple[Tensor, Tensor]]  # by layer: A, and B with its scale


def layers(lm: Any) -> dict[str, Any]:
    head = lm.get_output_embeddings()
    return {n: m for n, m in lm.named_modules() if freezing.is_linear(m) and m is not head}


def adapted(lm: Any) -> dict[str, Any]:
    return {name: layer for name, layer in layers(lm).items() if hasattr(layer, "lora_A")}


def attach(lm: Any, rank: int, device: torch.device, start: Changes, to_all: bool = False) -> None:
    """Adapters that begin as `start`, whose rank may be lower. At rank 0, they stay so."""
    least = max((len(down) for down, _ in start.values()), default=0)
    if 0 < rank < least:
        raise UserError(
            f"the model's adapters have rank {least}. Give --lora-rank {least} or more."
        )
    is_state_space = lm.config.model_type in _STATE_SPACE and not to_all
    chosen = {
        name: layer
        for name, layer in layers(lm).items()
        if name in start or not (is_state_space and name.endswith("out_proj"))
    }
    if not chosen:
        raise UserError(f"{lm.name_or_path} has no plain linear layer to adapt. Use --lora-rank 0.")
    draws = torch.Generator().manual_seed(0)  # all ranks, and a judge's average, must start alike
    for name, layer in chosen.items():
        (outputs, inputs), size = freezing.matrix(layer).shape, rank or least
        down = torch.empty(size, inputs).uniform_(-1, 1, generator=draws) / inputs**0.5
        up, layer.lora_scale = torch.zeros(outputs, size), ALPHA / size
        if name in start:
            a, b = start[name]
            down[: len(a)], up[:, : len(a)] = a, b / layer.lora_scale
        layer.lora_A, layer.lora_B = (nn.Parameter(m.to(device), bool(rank)) for m in (down, up))
        layer.forward = functools.partial(_forward, layer)


@torch.no_grad()
def merge(lm: Any, changes: Changes) -> None:
    """Add them to the weights, which become fp32."""
    for name, layer in layers(lm.float()).items():
        if name in changes:
            down, up = changes[name]
            freezing.matrix(layer).add_(up @ down)


def _forward(layer: Any, x: Tensor) -> Tensor:
    rows = freezing.rows(x)
    change = (rows @ layer.lora_A.T * layer.lora_scale) @ layer.lora_B.T
    return freezing.forward(layer, rows, change).view(*x.shape[:-1], change.shape[1])


def merged(layer: Any, weight: Tensor) -> Tensor:
    """The layer's whole `weight` with its change added, in fp32."""
    change = layer.lora_scale * layer.lora_B @ layer.lora_A
    return weight + (change if type(layer) is nn.Linear else change.T)
