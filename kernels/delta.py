"""The gated delta rule: Qwen3.5's linear attention, which keeps a fixed state in place of a cache.

For each token, with q and k of unit length:
    S = decay S;   S = S + k (beta (v - S'k))';   out = S'q / sqrt(key_dim)
The state stays in registers from token to token, so one kernel serves decoding and prefill.
"""

from __future__ import annotations

import torch
from torch import Tensor

from kernels.backend import jit, power_of_two, tl, use_triton

_VALUE_COLUMNS = 32  # columns of the state never mix, so programs divide them


def gated_delta(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, states: Tensor, slots: Tensor,
    *, triton: bool = True,
) -> Tensor:  # fmt: skip
    """Advance states[slots] in place over some tokens, and return outputs shaped like v.

    q, k [batch, tokens, key_heads, key_dim]; v [batch, tokens, heads, value_dim]: views of one
    tensor. decay, beta [batch, tokens, heads] and states [all slots, heads, key_dim, value_dim]
    are fp32. Decay 1 with beta 0 makes a token padding.
    """
    if not use_triton(q, triton):
        return _delta_torch(q, k, v, decay, beta, states, slots)
    (batch, tokens, heads, value_dim), (key_heads, key_dim) = v.shape, q.shape[2:]
    out = v.new_empty(v.shape)
    _delta_kernel[(batch, heads, -(-value_dim // _VALUE_COLUMNS))](
        q, k, v, decay.contiguous(), beta.contiguous(), states, slots, out,
        tokens, q.stride(0), q.stride(1), key_dim**-0.5,
        HEADS=heads, GROUP=heads // key_heads, KEY_DIM=key_dim, VALUE_DIM=value_dim,
        ROWS=power_of_two(key_dim), COLUMNS=_VALUE_COLUMNS,
    )  # fmt: skip
    return out


def _delta_torch(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, states: Tensor, slots: Tensor
) -> Tensor:
    q, k = (x.float().repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    q, k = (x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    state, outputs = states[slots], []
    for t in range(v.shape[1]):
        key = k[:, t, :, None]  # [batch, heads, 1, key_dim]
        state *= decay[:, t, :, None, None]
        state.addcmul_(key.mT, beta[:, t, :, None, None] * (v[:, t, :, None] - key @ state))
        outputs.append((q[:, t, :, None] @ state)[:, :, 0])
    states[slots] = state
    return (torch.stack(outputs, dim=1) * q.shape[3] ** -0.5).to(v.dtype)


@jit
def _delta_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, decay: tl.tensor, beta: tl.tensor, states: tl.tensor,
    slots: tl.tensor, out: tl.tensor, tokens: int, batch_stride: int, token_stride: int,
    scale: float, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows, columns = tl.arange(0, ROWS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    real_rows, real_columns = rows < KEY_DIM, columns < VALUE_DIM
    states += (tl.load(slots + sequence) * HEADS + head) * KEY_DIM * VALUE_DIM
    states += rows[:, None] * VALUE_DIM + columns[None, :]
    state = tl.load(states, mask=real_rows[:, None] & real_columns[None, :], other=0.0)
    source, gate = sequence * batch_stride, sequence * tokens * HEADS + head
    for _ in range(tokens):
        key_offsets = source + head // GROUP * KEY_DIM + rows
        query = tl.load(q + key_offsets, mask=real_rows, other=0.0).to(tl.float32)
        key = tl.load(k + key_offsets, mask=real_rows, other=0.0).to(tl.float32)
        value = tl.load(v + source + head * VALUE_DIM + columns, mask=real_columns, other=0.0)
        query *= tl.rsqrt(tl.sum(query * query) + 1e-6) * scale
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        state *= tl.load(decay + gate)
        surprise = value.to(tl.float32) - tl.sum(state * key[:, None], 0)
        state += key[:, None] * (tl.load(beta + gate) * surprise)[None, :]
        result = tl.sum(state * query[:, None], 0).to(out.dtype.element_ty)
        tl.store(out + gate * VALUE_DIM + columns, result, mask=real_columns)
        source += token_stride
        gate += HEADS
    tl.store(states, state, mask=real_rows[:, None] & real_columns[None, :])
