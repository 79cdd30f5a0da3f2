"""Put a model's weights on this rank's device: whole, or sharded over the ranks by FSDP2."""

import functools
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Shard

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
        mesh = _mesh(compute.device) if sharded and ranks.count() > 1 else None
        # transformers stacks a mixture's experts in memory, which a machine can afford only once.
        with ranks.in_turn(if_=sharded and is_mixture(loading.load_config(name))):
            lm = _copies[*key, sharded] = loading.load_pretrained(name)
            freeze(lm, compute, mesh)
    return lm


def is_mixture(config: Any) -> bool:
    return bool(getattr(config, "num_experts_per_tok", None))


def freeze(lm: Any, compute: Compute, mesh: DeviceMesh | None = None) -> None:
    """On a CPU, a weight that is already in its dtype stays mapped from its file."""
    placed = {}
    for parameter, dtype in freezing.dtypes(lm, getattr(torch, compute.dtype)).items():
        if mesh and parameter.ndim > 1:
            placed[parameter] = _own_rows(parameter.detach(), mesh, dtype)
        else:
            placed[parameter] = parameter.detach().to(compute.device, dtype)
    _replace(lm, {old: nn.Parameter(new, requires_grad=False) for old, new in placed.items()})
    for buffer in lm.buffers():
        buffer.data = buffer.to(compute.device)


def place(model: Any) -> None:
    """Trained weights become fp32, and are sharded if there are other ranks."""
    if freezing.is_frozen(model.lm):
        _shard_frozen(model)
    elif ranks.count() == 1:
        model.to(model.device, torch.float32)
    else:
        precision = MixedPrecisionPolicy(param_dtype=model.dtype, reduce_dtype=torch.float32)
        _shard(model, mp_policy=precision)


def _shard_frozen(model: Any) -> None:
    """FSDP is set up on empty stand-ins, and then given the shards that other roles also use."""
    shards = [p for p in model.parameters() if isinstance(p, DTensor)]
    if not shards:
        return
    stored = model.state_dict(keep_vars=True)
    whole = {p for p in model.parameters() if not isinstance(p, DTensor)}  # adapters and norms
    empty = {p: torch.empty(p.shape, dtype=p.dtype, device="meta") for p in shards}
    _replace(model, {p: nn.Parameter(t, requires_grad=False) for p, t in empty.items()})
    _shard(model, ignored_params=whole)
    model.load_state_dict(stored, assign=True)


def _shard(model: Any, **options: Any) -> None:
    units, embedding = layers(model.lm), model.lm.get_input_embeddings()
    if embedding.weight is not model.lm.get_output_embeddings().weight:
        units.append(embedding)  # a unit of its own, so it is not gathered with the head
    mesh = _mesh(model.device.type)
    for unit in [*units, model]:  # one at a time: no rank ever holds the whole in fp32
        if not freezing.is_frozen(model.lm):
            unit.float()
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, **options)
    register_fsdp_forward_method(model, "_logprobs")
    register_fsdp_forward_method(model, "_logits")


def _own_rows(weight: Tensor, mesh: DeviceMesh, dtype: torch.dtype) -> Tensor:
    each = -(-len(weight) // ranks.count())
    rows = weight[ranks.rank() * each :][:each].to(mesh.device_type, dtype, copy=True).contiguous()
    stride = torch.empty(weight.shape, device="meta").stride()
    return DTensor.from_local(rows, mesh, [Shard(0)], shape=weight.shape, stride=stride)


@functools.cache
def _mesh(device: str) -> DeviceMesh:
    return init_device_mesh(device, (ranks.count(),))


def _replace(model: nn.Module, new: dict[Any, nn.Parameter]) -> None:
    for module in model.modules():
        module._parameters |= {name: new[p] for name, p in module._parameters.items() if p in new}
