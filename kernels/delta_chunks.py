"""The gated delta rule of delta.py for training: matrix products over chunks, under autograd.

Within a chunk that starts from the state S, what each token writes is linear in S: u - w S. One
triangular solve gives u and w for all chunks at once. The chunk as a whole then maps S to
A S + B, so the only sequential work is one product a chunk.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = 64


@torch.autocast("cuda", enabled=False)
@torch.autocast("cpu", enabled=False)
def chunked_gated_delta(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """The outputs, from an empty state, in the shapes of `gated_delta`. It computes in fp32."""
    (batch, tokens, heads, value_dim), (key_heads, key_dim) = v.shape, q.shape[2:]
    # [chunks, batch, key heads, heads that share one, tokens of a chunk, dim]
    q, k, values, g, beta = (
        _chunks(x, key_heads) for x in (q, k, v, log_decay[..., None], beta[..., None])
    )
    q, k = (x * (x.square().sum(5, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    g = g.cumsum(4)  # the log of the decay since the chunk began
    identity = torch.eye(_CHUNK, device=v.device)
    future = torch.ones_like(identity, dtype=torch.bool).triu(1)
    between = (g - g.mT).masked_fill(future, -torch.inf).exp()  # from token j to token i

    # Each write corrects the earlier ones: (I + L) writes = beta (v - decayed k S).
    overlaps = k @ k.mT * between * beta  # L is the part below the diagonal
    solve = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)
    u, w = (solve * beta.mT) @ values, (solve * (beta * g.exp()).mT) @ k

    at_end = (k * (g[..., -1:, :] - g).exp()).mT
    kept = g[..., -1:, :].exp() * torch.eye(key_dim, device=v.device)
    maps, offsets = (kept - at_end @ w).flatten(1, 3), (at_end @ u).flatten(1, 3)
    states = [torch.zeros_like(offsets[0])]
    # unbind, since indexing would give each chunk a gradient as large as the whole.
    for a, b in zip(maps.unbind()[:-1], offsets.unbind(), strict=False):
        states.append(torch.baddbmm(b, a, states[-1]))
    state = torch.stack(states).unflatten(1, u.shape[1:4])

    out = (q * g.exp()) @ state + (q @ k.mT * between) @ (u - w @ state)
    out = (out * key_dim**-0.5).to(v.dtype).permute(1, 0, 4, 2, 3, 5)
    return out.reshape(batch, -1, heads, value_dim)[:, :tokens]


def _chunks(x: Tensor, key_heads: int) -> Tensor:
    x = F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % _CHUNK))
    x = x.unflatten(2, (key_heads, -1)).unflatten(1, (-1, _CHUNK)).permute(1, 0, 3, 4, 2, 5)
    return x.contiguous().float()
