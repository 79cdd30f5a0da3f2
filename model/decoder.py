"""The sampler's forward pass for Llama, Qwen2 and Qwen3, assembled from the kernels.

Projections that read the same input, such as Q, K and V, are fused into one matrix product.
qwen3_5.py extends it, and other architectures go through tools/any_decoder.py.
"""

import subprocess
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernels import start_triton
from kernels.attention import paged_attention
from kernels.gate import silu_gate
from kernels.norm import add_and_norm
from kernels.rope import rotate_and_cache
from model.settings import OWN_DECODER, UserError
from model.weights import Weights

BLOCK_SIZE = 16  # tokens in one block of the paged KV cache
_JOINED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj": ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
}
# cuDNN's attention is left out, because it builds a new plan for each new shape.
_PREFILL_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def unsupported(config: Any) -> str | None:
    """The feature of this model, if any, that this forward pass does not implement."""
    if config.model_type not in OWN_DECODER:
        return f"the {config.model_type} architecture"
    if "sliding_attention" in _layer_types(config):
        return "sliding-window attention"
    if config.rope_parameters["rope_type"] not in ("default", "linear", "llama3", "yarn"):
        return f"{config.rope_parameters['rope_type']} RoPE scaling"
    return None if config.hidden_act == "silu" else f"the {config.hidden_act} activation"


def check_triton(device: torch.device, triton: bool) -> None:
    """Triton builds its launcher with the machine's C compiler, when it is first used."""
    try:
        start_triton(device, triton)
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        raise UserError(
            f"Triton cannot start: {str(error).splitlines()[0][:200]}\nInstall a C compiler and "
            "Python's headers (build-essential, python3-dev), or run with --no-triton."
        ) from error


def cache_values_per_token(config: Any) -> int:
    layers = sum(kind != "linear_attention" for kind in _layer_types(config))
    return 2 * layers * config.num_key_value_heads * _head_dim(config)


@dataclass
class _Prompts:
    """A prefill's tokens are laid end to end, and padded into rows only where they mix."""

    padded: Tensor  # [batch, most new tokens] the token at each place of the rows
    real: Tensor  # the same shape; False for padding
    unpadded: Tensor  # [tokens] each token's place in the rows
    context: Tensor  # [batch, longest] where each sequence's keys and values are
    visible: Tensor | None  # [batch, 1, most new tokens, longest]; None if plainly causal


@dataclass
class Batch:
    """Where the tokens of one forward pass belong."""

    lengths: Tensor  # [batch] tokens in each sequence, these included
    slots: Tensor  # [batch] each sequence's recurrent state
    tables: Tensor  # [batch, blocks] its blocks of the KV cache
    places: Tensor  # [tokens] where each key and value goes
    prompts: _Prompts | None  # None in a decode step
    cos: Tensor  # [tokens, rotated pairs]
    sin: Tensor
    shared: dict[str, Tensor] = field(default_factory=dict)  # the mask that all layers reuse


class Decoder:
    """The weights and the KV cache. Padding writes to block 0, which no sequence reads."""

    has_blocks = True  # its KV cache is paged
    can_rewind = True  # a sequence can start from the end of any cached block
    is_full = False  # sequences can join the batch at any time

    def __init__(self, lm: Any, dtype: torch.dtype, device: torch.device, triton: bool) -> None:
        check_triton(device, triton)
        self.config = config = lm.config
        self.triton = triton
        self.weights = Weights(lm, dtype, device, _JOINED, may_pack=True)
        self.refresh(lm)
        # On a CPU, attention reads the KV cache through a sparse product, which needs fp32.
        self.cache_dtype = torch.float32 if device.type == "cpu" else self.weights.dtype
        self.block_bytes = BLOCK_SIZE * cache_values_per_token(config) * self.cache_dtype.itemsize
        self.frequencies, self.rope_scale = _rope_frequencies(config, device)
        self.allocate(1)

    def allocate(self, blocks: int) -> None:
        """Replace the KV cache by an empty one."""
        self.caches: dict[int, Tensor] = {}  # [keys and values, kv_heads, blocks, BLOCK_SIZE, dim]
        torch.cuda.empty_cache()  # or the trainer's small tensors would pin the old one's memory
        shape = (2, self.config.num_key_value_heads, blocks, BLOCK_SIZE, _head_dim(self.config))
        for layer, kind in enumerate(_layer_types(self.config)):
            if kind != "linear_attention":
                self.caches[layer] = self.frequencies.new_zeros(shape, dtype=self.cache_dtype)

    def refresh(self, lm: nn.Module) -> None:
        self.weights.refresh(lm)

    def prefill(
        self, tokens: Tensor, lengths: Tensor, slots: Tensor, tables: Tensor, starts: Tensor | None
    ) -> Tensor:
        """Start sequences: tokens [batch, longest] -> next logits [batch, vocabulary].

        A row's first `starts` tokens are in its blocks, or are being put there by another row.
        """
        columns = torch.arange(tokens.shape[1], device=tokens.device)
        context = tables[:, columns // BLOCK_SIZE] * BLOCK_SIZE + columns % BLOCK_SIZE
        counts = lengths
        positions = columns.expand_as(tokens)
        visible = None
        if starts is not None:
            counts = lengths - starts
            positions = starts[:, None] + columns[: int(counts.max())]
            visible = columns <= positions[:, None, :, None]
        real = positions < lengths[:, None]
        ends = counts.cumsum(0)
        rows, offsets = real.nonzero(as_tuple=True)
        padded = ((ends - counts)[:, None] + columns[: real.shape[1]]) * real
        prompts = _Prompts(padded, real, rows * real.shape[1] + offsets, context, visible)
        positions = positions[rows, offsets]
        places = context[rows, positions]
        batch = Batch(lengths, slots, tables, places, prompts, *self._angles(positions))
        with sdpa_kernel(_PREFILL_ATTENTION):
            hidden = self._layers(tokens[rows, positions], batch)
        return self.weights.linear(hidden[ends - 1], "lm_head")

    @torch.inference_mode()  # a step is thousands of tiny operations, and this makes each cheaper
    def decode(self, tokens: Tensor, lengths: Tensor, slots: Tensor, tables: Tensor) -> Tensor:
        """Feed each sequence its last token [batch]. Nothing here needs a host sync."""
        positions = lengths - 1
        blocks = tables.gather(1, positions[:, None] // BLOCK_SIZE)[:, 0]
        places = (positions % BLOCK_SIZE).add_(blocks, alpha=BLOCK_SIZE)
        batch = Batch(lengths, slots, tables, places, None, *self._angles(positions))
        return self.weights.linear(self._layers(tokens, batch), "lm_head")

    def fork(self, slots: Tensor, to_slots: Tensor, blocks: Tensor, to_blocks: Tensor) -> None:
        """Copy what sequences with one prompt cannot share: its last, partly filled block."""
        for cache in self.caches.values():
            cache[:, :, to_blocks] = cache[:, :, blocks]

    def _angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions[:, None] * self.frequencies
        if self.rope_scale == 1:  # spares two kernel launches
            return angles.cos(), angles.sin()
        return angles.cos() * self.rope_scale, angles.sin() * self.rope_scale

    def _layers(self, tokens: Tensor, batch: Batch) -> Tensor:
        """tokens [tokens] -> their last hidden states, normed [tokens, width]."""
        x = F.embedding(tokens, self._tensor("embed_tokens.weight")).to(self.weights.dtype)
        update = None  # each norm first adds the last sublayer's output to x
        for layer in range(self.config.num_hidden_layers):
            name = f"layers.{layer}"
            update = self._attention(layer, self._norm(x, update, f"{name}.input_layernorm"), batch)
            normed = self._norm(x, update, f"{name}.post_attention_layernorm")
            gate, up = self._linear(normed, f"{name}.mlp.gate_up_proj").chunk(2, dim=1)
            update = self._linear(silu_gate(gate, up, triton=self.triton), f"{name}.mlp.down_proj")
        return self._norm(x, update, "norm")

    def _attention(self, layer: int, x: Tensor, batch: Batch) -> Tensor:
        out = self._attend(layer, *self._qkv(layer, x), batch)
        return self._linear(out.flatten(1), f"layers.{layer}.self_attn.o_proj")

    def _qkv(self, layer: int, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """x [tokens, width] -> q [tokens, heads, dim]; k, v [tokens, kv_heads, dim]."""
        kv_heads = self.config.num_key_value_heads
        projected = self._linear(x, f"layers.{layer}.self_attn.qkv_proj")
        heads = projected.view(len(x), -1, _head_dim(self.config))
        return heads[:, : -2 * kv_heads], heads[:, -2 * kv_heads : -kv_heads], heads[:, -kv_heads:]

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        name = f"layers.{layer}.self_attn"
        keys, values = self.caches[layer]
        norms = None
        if f"model.{name}.q_norm.weight" in self.weights.tensors:
            norms = self._tensor(f"{name}.q_norm.weight"), self._tensor(f"{name}.k_norm.weight")
        flat_keys, flat_values = keys.flatten(1, 2), values.flatten(1, 2)
        q = rotate_and_cache(
            q, k, v, norms, self.config.rms_norm_eps, batch.cos, batch.sin,
            flat_keys, flat_values, batch.places, triton=self.triton,
        )  # fmt: skip
        if prompts := batch.prompts:
            # Each query head gets its own keys: with a mask or in fp32, CUDA's fused kernels
            # do not take grouped heads.
            of_head = torch.arange(q.shape[1], device=q.device) // (q.shape[1] // len(keys))
            context = of_head[:, None], prompts.context[:, None]
            out = F.scaled_dot_product_attention(
                q[prompts.padded].transpose(1, 2), flat_keys[context], flat_values[context],
                prompts.visible, is_causal=prompts.visible is None,
            )  # fmt: skip
            return out.transpose(1, 2).flatten(0, 1)[prompts.unpadded].to(v.dtype)
        return paged_attention(
            q, keys, values, batch.tables, batch.lengths, triton=self.triton, shared=batch.shared
        ).to(v.dtype)

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return self.weights.linear(x, f"model.{name}")

    def _norm(self, x: Tensor, update: Tensor | None, name: str) -> Tensor:
        weight = self._tensor(f"{name}.weight")
        return add_and_norm(x, update, weight, self.config.rms_norm_eps, triton=self.triton)

    def _tensor(self, name: str) -> Tensor:
        return self.weights.tensors[f"model.{name}"]


def _rope_frequencies(config: Any, device: torch.device) -> tuple[Tensor, float]:
    """RoPE's radians per position for each pair of columns, and the factor on cos and sin."""
    rope = config.rope_parameters
    if rope["rope_type"] != "default":
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        return frequencies.to(device), scale
    rotated = int(_head_dim(config) * rope.get("partial_rotary_factor", 1))
    return (1 / rope["rope_theta"] ** (torch.arange(0, rotated, 2) / rotated)).to(device), 1.0


def _layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
