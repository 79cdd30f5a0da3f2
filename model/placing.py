"""Put a model's weights on this rank's device: whole, or as `sharding.py` spreads them."""

import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from model import freezing, loading, ranks
from model.compute import Compute

_copies: weakref.WeakValueDictionary[tuple[object, ...], Any] = weakref.WeakValueDictionary()


def layers(lm: Any) -> list[nn.Module]:
    return [m for m in lm.modules() if type(m).__name__ in (lm._no_split_modules or ())]


def frozen_copy(name: str, compute: Compute, sharded: bool) -> Any:
    """The one frozen copy of a model. It lives for as long as anything refers to it."""
    ranks.start(compute.device)
    written = [file.stat().st_mtime_ns for file in sorted(Path(name).glob("*.safetensors"))]
    key = name, *written, compute.device, compute.dtype
    if compute.lora_rank and (*key, False) in _copies:
        sharded = False  # a whole one is there already, and costs nothing more
    lm = _copies.get((*key, sharded))
    if lm is None:
        # transformers stacks a mixture's experts in memory, which a machine can afford only once.
        with ranks.in_turn(if_=sharded and is_mixture(loading.load_config(name))):
            lm = _copies[*key, sharded] = loading.load_pretrained(name)
            freeze(lm, compute, sharded and ranks.count() > 1)
    return lm


def is_mixture(config: Any) -> bool:
    return bool(getattr(config, "num_experts_per_tok", None))


def freeze(lm: Any, compute: Compute, sharded: bool = False) -> None:
    """On a CPU, a weight that is already in its dtype stays mapped from its file."""
    placed = {}
    for parameter, dtype in freezing.dtypes(lm, getattr(torch, compute.dtype)).items():
        if sharded and parameter.ndim > 1:
            from model.sharding import own_rows

            placed[parameter] = own_rows(parameter.detach(), compute.device, dtype)
        else:
            placed[parameter] = parameter.detach().to(compute.device, dtype)
    replace(lm, placed)
    for buffer in lm.buffers():
        buffer.data = buffer.to(compute.device)


def place(model: Any) -> None:
    """Trained weights become fp32, and are sharded if there are other ranks."""
    is_frozen = freezing.is_frozen(model.lm)
    if ranks.count() > 1:
        from model import sharding

        (sharding.shard_frozen if is_frozen else sharding.shard_trained)(model)
    elif not is_frozen:
        model.to(model.device, torch.float32)


def replace(model: nn.Module, frozen: dict[Any, Tensor]) -> None:
    """Put these tensors in place of the parameters that they stand under."""
    new = {old: nn.Parameter(tensor, requires_grad=False) for old, tensor in frozen.items()}
    for module in model.modules():
        module._parameters |= {name: new[p] for name, p in module._parameters.items() if p in new}
