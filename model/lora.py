"""LoRA (Hu et al., 2021): leave a linear layer's matrix W frozen, and learn a low-rank change.

    y = x W^T + (alpha / rank) (x A^T) B^T        A [rank, in], B [out, rank]

B starts at 0, so training starts from the model as it was. Every linear layer but the output head
gets a pair. The two terms are never merged while training: W is 16-bit, and would round away a
small change.
"""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from cli import UserError
from model import freezing

ALPHA = 32  # with this fixed, the best learning rate barely depends on the rank


def layers(lm: Any) -> dict[str, Any]:
    head = lm.get_output_embeddings()
    return {n: m for n, m in lm.named_modules() if type(m) in freezing.LINEAR and m is not head}


def attach(lm: Any, rank: int, device: torch.device) -> None:
    if not layers(lm):
        raise UserError(f"{lm.name_or_path} has no plain linear layer to adapt. Use --lora-rank 0.")
    draws = torch.Generator().manual_seed(0)  # all ranks, and a judge's average, must start alike
    for layer in layers(lm).values():
        outputs, inputs = freezing.matrix(layer).shape
        down = torch.empty(rank, inputs).uniform_(-1, 1, generator=draws) / inputs**0.5
        layer.lora_A = nn.Parameter(down.to(device))
        layer.lora_B = nn.Parameter(torch.zeros(outputs, rank, device=device))
        layer.lora_scale = ALPHA / rank
        layer.forward = functools.partial(_forward, layer)


def _forward(layer: Any, x: Tensor) -> Tensor:
    rows = freezing.rows(x)
    change = (rows @ layer.lora_A.T * layer.lora_scale) @ layer.lora_B.T
    return freezing.forward(layer, rows, change).view(*x.shape[:-1], change.shape[1])


def merged(layer: Any, weight: Tensor) -> Tensor:
    """The layer's whole `weight` with its change added, in fp32."""
    change = layer.lora_scale * layer.lora_B @ layer.lora_A
    return weight + (change if type(layer) is nn.Linear else change.T)


def save(lm: Any, folder: Path) -> None:
    """Write the adapters alone, as the `peft` library lays them out."""
    adapted, source = layers(lm), Path(lm.name_or_path)
    first = next(iter(adapted.values()))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(source.resolve()) if source.is_dir() else lm.name_or_path,
        "r": len(first.lora_A),
        "lora_alpha": ALPHA,
        "target_modules": sorted({name.rpartition(".")[2] for name in adapted}),
        "fan_in_fan_out": type(first) is not nn.Linear,
    }
    tensors = {
        f"base_model.model.{name}.{part}.weight": getattr(layer, part).detach().cpu()
        for name, layer in adapted.items()
        for part in ("lora_A", "lora_B")
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
