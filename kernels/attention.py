"""Grouped-query attention of one new token a sequence over a paged KV cache.

Decoding is bound by reading the cache, so the query heads that share a KV head share one program
and one read. When that makes too few programs to fill a GPU, each context is split among several
and a second kernel merges their results.
"""

from __future__ import annotations

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from kernels import jit, power_of_two, tl, use_triton

PROGRAMS_WANTED, _MAX_SPLITS = 512, 16
GATHERED_BYTES = 2**27  # of keys at a time, in PyTorch: the whole batch's can be gigabytes
DOT_DTYPE = torch.bfloat16  # fp32 and a T4's fp16 get no tensor cores, so they multiply and sum
_PRODUCTS = 4096  # that such a program holds at once: more would spill its registers
_TILE_BYTES = 16384  # of keys at a time: pipelined, keys and values must fit in shared memory


def paged_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    lengths: Tensor,
    *,
    triton: bool = True,
    shared: dict[str, Tensor] | None = None,
) -> Tensor:
    """queries [batch, heads, dim] -> [batch, heads, dim].

    keys, values [kv_heads, blocks, block_size, dim]. Sequence i attends to the first lengths[i]
    tokens of the blocks tables[i]. On a CPU, a step's first layer leaves its mask in `shared`.
    """
    if use_triton(queries, triton):
        return _attention_triton(queries, keys, values, tables, lengths)
    if keys.is_cpu and keys.dtype == torch.float32:
        return _attention_in_place(
            queries, keys, values, tables, lengths, {} if shared is None else shared
        )
    rows = max(1, GATHERED_BYTES // (tables.shape[1] * keys[:, 0].nbytes))
    parts = zip(queries.split(rows), tables.split(rows), lengths.split(rows), strict=True)
    return torch.cat([_attention_torch(q, keys, values, table, n) for q, table, n in parts])


def _attention_torch(
    queries: Tensor, keys: Tensor, values: Tensor, tables: Tensor, lengths: Tensor
) -> Tensor:
    (batch, heads, dim), kv_heads = queries.shape, len(keys)
    blocks = tables[:, None] + keys.shape[1] * torch.arange(kv_heads, device=keys.device)[:, None]
    keys, values = (
        cache.flatten(0, 1).index_select(0, blocks.flatten()).view(batch, kv_heads, -1, dim)
        for cache in (keys, values)
    )
    visible = torch.arange(keys.shape[2], device=keys.device) < lengths[:, None, None, None]
    grouped = queries.view(batch, kv_heads, -1, dim)  # a group's heads stand in for positions
    return F.scaled_dot_product_attention(grouped, keys, values, visible).reshape(batch, heads, dim)


def _attention_in_place(
    queries: Tensor, keys: Tensor, values: Tensor, tables: Tensor, lengths: Tensor,
    shared: dict[str, Tensor],
) -> Tensor:  # fmt: skip
    """On a CPU, gathering the cache costs more than attending. Two sparse products skip it."""
    batch, heads, dim = queries.shape
    if not shared:
        shared["mask"] = _sparse_mask(heads, keys, tables, lengths)
    mask, keys, values = shared["mask"], keys.view(-1, dim), values.view(-1, dim)
    scores = torch.sparse.sampled_addmm(mask, queries.reshape(-1, dim), keys.T, alpha=dim**-0.5)
    weights = scores.values().view(batch * heads, -1).softmax(1).flatten()
    rows, offsets = mask.col_indices(), mask.crow_indices()[:-1]
    out = F.embedding_bag(rows, values, offsets, mode="sum", per_sample_weights=weights)
    return out.view(batch, heads, dim)


def _sparse_mask(heads: int, keys: Tensor, tables: Tensor, lengths: Tensor) -> Tensor:
    """[batch x heads, rows of the cache]: 0 at a query's keys, and -inf at its padding."""
    kv_heads, blocks, block_size, _ = keys.shape
    positions = torch.arange(int(lengths.max()))
    places = tables[:, positions // block_size] * block_size + positions % block_size
    first_rows = torch.arange(heads) // (heads // kv_heads) * blocks * block_size
    rows = (places[:, None] + first_rows[:, None]).flatten()  # of the cache, for each query in turn
    offsets = torch.arange(len(tables) * heads + 1) * len(positions)
    mask = torch.where(positions < lengths[:, None, None], 0.0, -torch.inf).repeat(1, heads, 1)
    shape = len(tables) * heads, kv_heads * blocks * block_size
    with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
        return torch.sparse_csr_tensor(offsets, rows, mask.flatten(), shape, check_invariants=False)


def _attention_triton(
    queries: Tensor, keys: Tensor, values: Tensor, tables: Tensor, lengths: Tensor
) -> Tensor:
    (batch, heads, dim), (kv_heads, _, block_size, _) = queries.shape, keys.shape
    group, padded_dim = heads // kv_heads, max(16, power_of_two(dim))
    # The split depends on shapes alone, never on lengths, so that a CUDA graph can replay it.
    splits = min(_MAX_SPLITS, power_of_two(-(-PROGRAMS_WANTED // (batch * kv_heads))))
    use_dot, rows = keys.dtype == DOT_DTYPE, power_of_two(group)
    tile = min(64, _TILE_BYTES // (2 * padded_dim)) if use_dot else _PRODUCTS // (rows * padded_dim)
    out = queries.new_empty(batch, heads, dim)
    parts = out if splits == 1 else out.new_empty(batch, heads, splits, dim, dtype=torch.float32)
    log_sums = out.new_empty(batch, heads, splits, dtype=torch.float32)
    _attention_kernel[(batch, kv_heads, splits)](
        queries.contiguous(), keys, values, tables, lengths, parts, log_sums,
        keys.stride(0), tables.stride(0), dim**-0.5,
        GROUP=group, ROWS=max(16, rows) if use_dot else rows, DIM=dim, COLUMNS=padded_dim,
        BLOCK_SIZE=block_size, SPLITS=splits, TILE=max(16 if use_dot else 1, tile), DOT=use_dot,
    )  # fmt: skip
    if splits > 1:
        _merge_kernel[(batch * heads,)](
            parts, log_sums, out, DIM=dim, COLUMNS=padded_dim, SPLITS=splits
        )
    return out


@jit
def _attention_kernel(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, tables: tl.tensor, lengths: tl.tensor,
    parts: tl.tensor, log_sums: tl.tensor, head_stride: int, table_stride: int, scale: float,
    GROUP: tl.constexpr, ROWS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, SPLITS: tl.constexpr, TILE: tl.constexpr, DOT: tl.constexpr,
) -> None:  # fmt: skip
    sequence, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]  # padded for tl.dot
    heads = (sequence * tl.num_programs(1) + kv_head) * GROUP + rows
    real = (rows < GROUP)[:, None] & (columns < DIM)
    query = tl.load(queries + heads[:, None] * DIM + columns, mask=real, other=0.0)
    query = query if DOT else query.to(tl.float32)

    length = tl.load(lengths + sequence).to(tl.int32)
    span = tl.cdiv(length, SPLITS * TILE) * TILE
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(split * span, tl.minimum((split + 1) * span, length), TILE):
        positions = start + tl.arange(0, TILE)
        visible = positions < length
        blocks = tl.load(
            tables + sequence * table_stride + positions // BLOCK_SIZE, mask=visible, other=0
        )
        places = blocks.to(tl.int64) * BLOCK_SIZE + positions % BLOCK_SIZE
        offsets = kv_head.to(tl.int64) * head_stride + places[:, None] * DIM + columns
        key = tl.load(keys + offsets, mask=visible[:, None] & (columns < DIM), other=0.0)
        value = tl.load(values + offsets, mask=visible[:, None] & (columns < DIM), other=0.0)
        scores = tl.dot(query, tl.trans(key)) if DOT else tl.sum(query[:, None] * key[None], 2)
        scores = tl.where(visible[None, :], scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shrink, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
        total = total * shrink + tl.sum(weights, 1)
        weights = weights.to(query.dtype)
        added = tl.dot(weights, value) if DOT else tl.sum(weights[:, :, None] * value[None], 1)
        mixed = mixed * shrink[:, None] + added
        peak = new_peak

    total = tl.maximum(total, 1e-30)  # a split past the end of the context saw nothing
    part = heads * SPLITS + split
    result = (mixed / total[:, None]).to(parts.dtype.element_ty)
    tl.store(parts + part[:, None] * DIM + columns, result, mask=real)
    tl.store(log_sums + part, peak + tl.log(total), mask=rows < GROUP)


@jit
def _merge_kernel(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor,
    DIM: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    head, columns = tl.program_id(0), tl.arange(0, COLUMNS)
    part = head * SPLITS + tl.arange(0, SPLITS)
    log_sum = tl.load(log_sums + part)
    weights = tl.exp(log_sum - tl.max(log_sum))
    results = tl.load(
        parts + part[:, None] * DIM + columns[None, :], mask=columns[None, :] < DIM, other=0.0
    )
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * DIM + columns, merged.to(out.dtype.element_ty), mask=columns < DIM)
