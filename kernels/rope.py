"""Everything between the QKV projection and attention, in one launch: norm, RoPE, cache write."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from kernels import jit, power_of_two, tl, use_triton


def rotate_and_cache(
    q: Tensor, k: Tensor, v: Tensor, norms: tuple[Tensor, Tensor] | None, eps: float,
    cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, places: Tensor, *, triton: bool = True,
) -> Tensor:  # fmt: skip
    """Write the rotated keys and the values into the cache; return the queries in its dtype.

    q [tokens, heads, dim]; k, v [tokens, kv_heads, dim]: views of one projection. `norms` are the
    RMSNorm weights of q and k, in models that have them. cos, sin [tokens, half] turn the first
    2 x half columns. keys, values [kv_heads, cache tokens, dim] are written at places [tokens].
    """
    if not use_triton(q, triton):
        if norms:
            q, k = (F.rms_norm(x, x.shape[2:], w, eps) for x, w in zip((q, k), norms, strict=True))
        rotated = torch.cat([q, k], dim=1).float()
        _rotate_in_place(rotated, cos[:, None], sin[:, None])
        q, k = rotated.to(keys.dtype).split_with_sizes([q.shape[1], k.shape[1]], dim=1)
        keys.index_copy_(1, places, k.transpose(0, 1))
        values.index_copy_(1, places, v.to(values.dtype).transpose(0, 1))
        return q
    (tokens, heads, dim), kv_heads = q.shape, k.shape[1]
    out, group = q.new_empty(q.shape), heads // kv_heads
    _rope_kernel[(tokens, kv_heads)](
        q, k, v, *(norms or (None, None)), cos, sin, keys, values, places, out,
        q.stride(0), q.stride(1), keys.stride(0), eps,
        GROUP=group, ROWS=power_of_two(group), DIM=dim, COLUMNS=power_of_two(dim),
        HALF=cos.shape[1], num_warps=2,
    )  # fmt: skip
    return out


def _rotate_in_place(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """RoPE turns each pair of columns (a, b) into (a cos - b sin, b cos + a sin)."""
    half = cos.shape[2]
    a, b, _ = x.split_with_sizes([half, half, x.shape[2] - 2 * half], dim=2)
    a_sin = a * sin
    a.mul_(cos).addcmul_(b, sin, value=-1)
    b.mul_(cos).add_(a_sin)


@jit
def _rope_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, keys: tl.tensor, values: tl.tensor, places: tl.tensor,
    out: tl.tensor, token_stride: int, q_head_stride: int, cache_stride: int, eps: float,
    GROUP: tl.constexpr, ROWS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each token and KV head, with that head's group of queries."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    turns = columns < 2 * HALF
    cosine = tl.load(cos + token * HALF + columns % HALF, mask=turns, other=1.0)
    sine = tl.load(sin + token * HALF + columns % HALF, mask=turns, other=0.0)
    sine = tl.where(columns < HALF, -sine, sine)

    heads, real = kv_head * GROUP + rows, (rows < GROUP) & (columns < DIM)
    q += token * token_stride + heads * q_head_stride
    query = _rotate(q, q_norm, columns, real, cosine, sine, eps, DIM, HALF)
    out += (token * tl.num_programs(1) * GROUP + heads) * DIM + columns
    tl.store(out, query.to(out.dtype.element_ty), mask=real)

    source = token * token_stride + kv_head * DIM
    target = kv_head * cache_stride + tl.load(places + token) * DIM + columns
    key = _rotate(k + source, k_norm, columns, columns < DIM, cosine, sine, eps, DIM, HALF)
    tl.store(keys + target, key.to(keys.dtype.element_ty), mask=columns < DIM)
    tl.store(values + target, tl.load(v + source + columns, mask=columns < DIM), mask=columns < DIM)


@jit
def _rotate(
    head: tl.tensor, norm: tl.tensor, columns: tl.tensor, real: tl.tensor, cosine: tl.tensor,
    sine: tl.tensor, eps: float, DIM: tl.constexpr, HALF: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    partners = tl.where(columns < HALF, columns + HALF, columns - HALF)
    x = tl.load(head + columns, mask=real, other=0.0).to(tl.float32)
    partner = tl.load(head + partners, mask=real, other=0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
        x *= scale * tl.load(norm + columns, mask=columns < DIM, other=0.0)
        partner *= scale * tl.load(norm + partners, mask=columns < DIM, other=0.0)
    return x * cosine + partner * sine
