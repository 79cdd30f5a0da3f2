"""Everything between DeltaNet's projection and the delta rule: a short convolution, two gates."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from kernels.backend import jit, power_of_two, tl, use_triton

_BLOCK = 512


def convolve_and_gate(
    qkv: Tensor, b: Tensor, a: Tensor, taps: Tensor, log_rate: Tensor, dt_bias: Tensor,
    history: Tensor, slots: Tensor, real: Tensor | None, *, triton: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """silu of a causal convolution over time, the decay and beta.

    qkv [batch, tokens, channels]; b, a [batch, tokens, heads]: views of one projection. taps
    [channels, taps] reach back into history[slots] [taps - 1, channels], which is moved on.
    `real` [batch, tokens] marks what is not padding. Without it, this is a decode step.
    """
    if real is not None or not use_triton(qkv, triton):
        real = torch.ones_like(b[:, :, 0], dtype=torch.bool) if real is None else real
        window = torch.cat([history[slots], qkv], dim=1)
        last = real.sum(1, keepdim=True) + torch.arange(history.shape[1], device=qkv.device)
        history[slots] = window.take_along_dim(last[:, :, None], dim=1)
        qkv = F.silu((window.unfold(1, taps.shape[1], 1) * taps).sum(3)).contiguous()
        log_decay = -log_rate.float().exp() * F.softplus(a.float() + dt_bias)
        return qkv, (log_decay * real[:, :, None]).exp(), b.float().sigmoid() * real[:, :, None]
    (batch, _, channels), heads = qkv.shape, b.shape[2]
    out, gates = qkv.new_empty(qkv.shape), b.new_empty(2, *b.shape, dtype=torch.float32)
    _convolution_kernel[(batch, -(-channels // _BLOCK))](
        qkv, b, a, taps, log_rate, dt_bias, history, slots, out, gates[0], gates[1], qkv.stride(0),
        CHANNELS=channels, TAPS=taps.shape[1], ROWS=power_of_two(taps.shape[1]), BLOCK=_BLOCK,
        HEADS=heads, COLUMNS=power_of_two(heads),
    )  # fmt: skip
    return out, gates[0], gates[1]


@jit
def _convolution_kernel(
    qkv: tl.tensor, b: tl.tensor, a: tl.tensor, taps: tl.tensor, log_rate: tl.tensor,
    dt_bias: tl.tensor, history: tl.tensor, slots: tl.tensor, out: tl.tensor, decay: tl.tensor,
    beta: tl.tensor, stride: int, CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, HEADS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, ages = tl.program_id(0), tl.arange(0, ROWS)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    real = channels < CHANNELS
    history += (tl.load(slots + sequence) * (TAPS - 1) + ages) * CHANNELS + channels
    window = tl.load(history, mask=real & (ages < TAPS - 1), other=0.0)
    newest = tl.load(qkv + sequence * stride + channels, mask=real, other=0.0)
    window = tl.where(ages == TAPS - 1, newest, window)
    weights = tl.load(taps + channels * TAPS + ages, mask=real & (ages < TAPS), other=0.0)
    x = tl.sum(window.to(tl.float32) * weights, 0)[None, :]
    x *= tl.sigmoid(x)
    tl.store(out + sequence * CHANNELS + channels, x.to(out.dtype.element_ty), mask=real)
    tl.debug_barrier()  # every row is read before the next one takes its place
    tl.store(history - CHANNELS, window, mask=real & (ages > 0) & (ages < TAPS))

    heads = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mine = heads < HEADS  # so the gates fall to the first program
    step = tl.load(a + sequence * stride + heads, mask=mine, other=0.0).to(tl.float32)
    step += tl.load(dt_bias + heads, mask=mine, other=0.0)
    step = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))  # softplus
    rate = tl.exp(tl.load(log_rate + heads, mask=mine, other=0.0).to(tl.float32))
    strength = tl.load(b + sequence * stride + heads, mask=mine, other=0.0).to(tl.float32)
    tl.store(decay + sequence * HEADS + heads, tl.exp(-rate * step), mask=mine)
    tl.store(beta + sequence * HEADS + heads, tl.sigmoid(strength), mask=mine)
