"""One frozen copy of a model's weights, for every role that reads it and does not change it.

Its matrices stay in 16 bits. Where products must be fp32 (a judge, training on a T4, a CPU
without bf16), a matrix is widened a slice at a time, forward and again backward, so no fp32 copy
is ever kept.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn

SMALL_MODEL = 2**28  # weights; so small a model costs 1 GiB in fp32, and is quicker so
CPU_SLICE, GPU_SLICE = 2**20, 2**26  # weights widened at once


@functools.cache
def cpu_has_bfloat16() -> bool:
    if torch.cpu._is_avx512_supported():  # oneDNN claims it for all of these, and emulates it
        return torch.cpu._is_avx512_bf16_supported()
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def product_dtype(dtype: torch.dtype, device: torch.device | str) -> torch.dtype:
    """On a CPU that only emulates bf16, its backward pass is 200 times slower than widening."""
    is_native = dtype == torch.bfloat16 and cpu_has_bfloat16()
    return dtype if torch.device(device).type != "cpu" or is_native else torch.float32


def storage_dtype(asked: torch.dtype, in_files: torch.dtype, weights: int) -> torch.dtype:
    return in_files if asked == torch.float32 and weights > SMALL_MODEL else asked


def is_linear(module: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer that stores its matrix transposed."""
    return type(module) is nn.Linear or type(module).__name__ == "Conv1D"


def is_frozen(lm: Any) -> bool:
    return not lm.get_input_embeddings().weight.requires_grad


def dtypes(lm: Any, asked: torch.dtype) -> dict[nn.Parameter, torch.dtype]:
    """How to store each parameter. Norms, biases and the like are small, and get fp32."""
    narrow = storage_dtype(asked, lm.get_input_embeddings().weight.dtype, lm.num_parameters())
    chosen = dict.fromkeys(lm.parameters(), torch.float32)
    for module in lm.modules():
        if is_linear(module) or isinstance(module, nn.Embedding):
            chosen[module.weight] = narrow
        elif _is_experts(module):
            chosen |= dict.fromkeys(module.parameters(recurse=False), narrow)
    return chosen


def another(lm: Any) -> Any:
    """New modules around the same parameters, so that each role can have adapters of its own."""
    return copy.deepcopy(lm, {id(parameter): parameter for parameter in lm.parameters()})


def widen_on_use(lm: Any) -> None:
    """Let the model compute in fp32, or in what autocast says, however its weights are stored."""
    for module in lm.modules():
        if is_linear(module):
            module.forward = functools.partial(forward, module)
        elif isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda _, ids, vectors: vectors.float())
        elif _is_experts(module):
            module.forward = functools.partial(_experts_forward, module)


def matrix(layer: Any) -> Tensor:
    """[out, in]"""
    return layer.weight if type(layer) is nn.Linear else layer.weight.T


def rows(x: Tensor) -> Tensor:
    """[..., in] -> [tokens, in], in the dtype of the products."""
    return x.flatten(0, -2).to(_autocast_dtype(x) or x.dtype)


def forward(layer: Any, x: Tensor, start: Tensor | None = None) -> Tensor:
    """start + x W^T + bias. `start` is overwritten."""
    flat, weight = rows(x), matrix(layer)
    if start is None:
        y = linear(flat, weight)
    elif flat.dtype == weight.dtype:
        y = start.addmm_(flat, weight.T)  # rounded once: a small `start` would else be lost in bf16
    else:
        y = start.add_(linear(flat, weight))
    if layer.bias is not None:
        y = y + layer.bias.to(y.dtype)
    return y.view(*x.shape[:-1], len(weight))


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x [tokens, in], weight [out, in] -> x W^T, in the dtype of x."""
    return x @ weight.T if x.dtype == weight.dtype else _Widened.apply(x, weight)


class _Widened(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        y = x.new_empty(len(x), len(weight))
        for part in _slices(weight):
            torch.mm(x, weight[part].to(x.dtype).T, out=y[:, part])
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None]:
        (weight,) = ctx.saved_tensors
        d_x = d_y.new_zeros(len(d_y), weight.shape[1])
        for part in _slices(weight):
            d_x.addmm_(d_y[:, part], weight[part].to(d_y.dtype))
        return d_x, None


def _slices(weight: Tensor) -> list[slice]:
    height = max(1, (CPU_SLICE if weight.is_cpu else GPU_SLICE) // weight.shape[1])
    return [slice(start, start + height) for start in range(0, len(weight), height)]


def _is_experts(module: nn.Module) -> bool:
    """transformers stacks a mixture's matrices, [experts, out, in], in a module of their own."""
    return type(module).__name__.endswith("Experts")


def _experts_forward(module: Any, x: Tensor, *routing: Any, **options: Any) -> Tensor:
    """The stacks are widened whole, for the length of this call."""
    stored, dtype = dict(module._parameters), _autocast_dtype(x) or x.dtype
    module._parameters |= {name: p.to(dtype) for name, p in stored.items() if p is not None}
    try:
        return type(module).forward(module, x, *routing, **options)
    finally:
        module._parameters |= stored


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = x.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None
