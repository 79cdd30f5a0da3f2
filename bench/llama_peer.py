"""llama.cpp as a peer for sampling, at the best settings that we found. It takes Llama models.

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python gguf

That builds it for this CPU, which a ready-made package is not.
"""

import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from torch import Tensor

from kernels.draw import draw


class Engine:
    """One KV cache for all sequences, so that a group shares its prompt, and flash attention."""

    def __init__(self, lm: Any, sequences: int, cache_tokens: int) -> None:
        llama_cpp.llama_backend_init()
        loading = llama_cpp.llama_model_default_params()
        with tempfile.TemporaryDirectory() as folder:
            _write_gguf(lm, path := Path(folder) / "model.gguf")
            weights = llama_cpp.llama_model_load_from_file(bytes(path), loading)
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = cache_tokens
        options.n_seq_max = sequences
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.kv_unified = True
        options.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._context: Any = llama_cpp.llama_init_from_model(weights, options)
        self._memory: Any = llama_cpp.llama_get_memory(self._context)
        self._batch = llama_cpp.llama_batch_init(cache_tokens, 0, 1)
        self._vocab_size = lm.config.vocab_size

    def generate(self, prompts: Sequence[list[int]], lengths: Sequence[int]) -> list[list[int]]:
        """A completion of each length. A finished sequence leaves the batch and the cache."""
        llama_cpp.llama_memory_clear(self._memory, True)
        sequences = [list(prompt) for prompt in prompts]
        leader_of = [prompts.index(prompt) for prompt in prompts]
        leaders = sorted(set(leader_of))
        logits = self.logits({row: prompts[row] for row in leaders}, prefill=True)
        logits = logits[[leaders.index(leader) for leader in leader_of]]
        for row, leader in enumerate(leader_of):
            if row != leader:
                llama_cpp.llama_memory_seq_cp(self._memory, leader, row, -1, -1)
        running = list(range(len(prompts)))
        for drawn in itertools.count(1):
            # Our vectorised draw, in place of a call to its own for each sequence.
            tokens, _ = draw(logits, 1 - torch.rand(len(running)), 1.0, self._vocab_size)
            for row, token in zip(running, tokens.tolist(), strict=True):
                sequences[row].append(token)
                if lengths[row] == drawn:
                    llama_cpp.llama_memory_seq_rm(self._memory, row, -1, -1)
            if not (running := [row for row in running if lengths[row] > drawn]):
                break
            logits = self.logits({row: sequences[row] for row in running}, prefill=False)
        return [whole[len(prompt) :] for whole, prompt in zip(sequences, prompts, strict=True)]

    def logits(self, sequences: dict[int, list[int]], prefill: bool) -> Tensor:
        """Feed each sequence, or only its last token -> [sequences, vocabulary]."""
        batch, place = self._batch, 0
        for row, tokens in sequences.items():
            for position in range(0 if prefill else len(tokens) - 1, len(tokens)):
                batch.token[place], batch.pos[place] = tokens[position], position
                batch.n_seq_id[place], batch.seq_id[place][0] = 1, row
                batch.logits[place] = position == len(tokens) - 1
                place += 1
        batch.n_tokens = place
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        found: Any = llama_cpp.llama_get_logits(self._context)
        return torch.from_numpy(np.ctypeslib.as_array(found, (len(sequences), self._vocab_size)))


def _write_gguf(lm: Any, path: Path) -> None:
    """The matrices keep the model's dtype. There is no tokenizer, as only ids go in and out."""
    config = lm.config
    file = gguf.GGUFWriter(path, "llama")
    file.add_tokenizer_model("none")
    file.add_vocab_size(config.vocab_size)
    file.add_context_length(config.max_position_embeddings)
    file.add_block_count(config.num_hidden_layers)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in lm.named_parameters():
        weight = parameter.detach()
        if "q_proj" in name or "k_proj" in name:  # its RoPE turns neighbouring columns together
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        its_name: Any = names.get_name(name, try_suffixes=(".weight",))
        if weight.ndim == 2 and weight.dtype == torch.bfloat16:
            raw = weight.view(torch.uint8).numpy()
            file.add_tensor(its_name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            file.add_tensor(its_name, weight.float().numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
