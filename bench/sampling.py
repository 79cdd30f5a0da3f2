"""Sampling, beside transformers' `generate`, its continuous batching (`generate_batch`) and, on a
CPU, llama.cpp if it is installed as llama_peer.py says.

8 prompts x 8 samples, with lengths fixed in advance: lognormal, median 64, cap 256.

    python bench/sampling.py
    python bench/sampling.py --prompts 128 --group-size 1 --context 1024 --fixed    # decoding
"""

import argparse
import importlib.util
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from typing import Any

import numpy as np
import torch
import transformers

from bench import racing
from model.decoder import cache_values_per_token
from sampler import Sampler, SamplerSettings


def _work(flags: argparse.Namespace) -> tuple[list[list[int]], list[int]]:
    """Prompts and the length of each one's reply."""
    ids = np.random.default_rng(0).integers(100, 1000, (flags.prompts, flags.context))
    prompts = ids.repeat(flags.group_size, axis=0).tolist()
    if flags.fixed:
        return prompts, [flags.median] * len(prompts)
    return prompts, racing.lognormal_lengths(len(prompts), flags.median, cap=4 * flags.median)


def _ours(clock: racing.Clock, flags: argparse.Namespace) -> None:
    prompts, lengths = _work(flags)
    longest, batch = flags.context + max(lengths), min(256, len(prompts))
    settings = SamplerSettings(cache_tokens=flags.cache_tokens)
    engine = Sampler(
        racing.load(flags, racing.SAMPLER_DTYPE),
        settings,
        stop_ids=[],
        max_length=longest,
        max_batch=batch,
        dtype=racing.SAMPLER_DTYPE,
        device=racing.DEVICE,
    )
    while clock.start():
        samples = [
            engine.add(p, seed, n) for seed, (p, n) in enumerate(zip(prompts, lengths, strict=True))
        ]
        first = engine.decode_steps
        engine.step()  # holds the prefill
        began, steps = clock.now(), engine.decode_steps
        while engine.busy:
            engine.step()
        clock.stop(
            tokens=sum(len(sample.tokens) for sample in samples),
            steps=engine.decode_steps - first,
            step_ms=round(1000 * (clock.now() - began) / max(1, engine.decode_steps - steps), 2),
        )
        engine.generate([], [])  # empties the cache, or the next lap would find its prompts there


def _generation(lengths: list[int]) -> Any:
    return transformers.GenerationConfig(
        do_sample=True, top_k=0, max_new_tokens=max(lengths), eos_token_id=-1, pad_token_id=0
    )


def _generate(clock: racing.Clock, flags: argparse.Namespace) -> None:
    """One batch, which runs until its longest reply ends: a sampler cannot know lengths ahead."""
    (prompts, lengths), lm = _work(flags), racing.load(flags, racing.SAMPLER_DTYPE)
    ids = torch.tensor(prompts, device=racing.DEVICE)
    while clock.start():
        out = lm.generate(
            ids, attention_mask=torch.ones_like(ids), generation_config=_generation(lengths)
        )
        clock.stop(tokens=sum(min(length, out.shape[1] - flags.context) for length in lengths))


def _generate_batch(clock: racing.Clock, flags: argparse.Namespace) -> None:
    """The manager behind `generate_batch`, which alone takes a length for each request."""
    (prompts, lengths), lm = _work(flags), racing.load(flags, racing.SAMPLER_DTYPE)
    page = 256 if racing.DEVICE == "cuda" else 32
    blocks = sum(-(-(flags.context + length) // page) + 1 for length in lengths)
    batching = transformers.ContinuousBatchingConfig(
        page_size=page, num_blocks=blocks, max_batch_tokens=flags.peer_batch_tokens
    )
    with lm.continuous_batching_context_manager(
        _generation(lengths), continuous_batching_config=batching
    ) as manager:
        while clock.start():
            for prompt, length in zip(prompts, lengths, strict=True):
                manager.add_request(prompt, max_new_tokens=length, eos_token_id=-1)
            clock.stop(
                tokens=sum(len(manager.get_result(timeout=900).generated_tokens) for _ in prompts)
            )


def _llama_cpp(clock: racing.Clock, flags: argparse.Namespace) -> None:
    from bench.llama_peer import Engine

    (prompts, lengths), lm = _work(flags), racing.load(flags, racing.SAMPLER_DTYPE)
    engine = Engine(lm, len(prompts), flags.prompts * flags.context + sum(lengths))
    # It must be running the same model.
    theirs = engine.logits({0: prompts[0]}, prefill=True)[0].softmax(0)
    expected = lm(torch.tensor(prompts[:1])).logits[0, -1].float().softmax(0)
    torch.testing.assert_close(theirs, expected, atol=0.02, rtol=0)
    del lm, expected
    while clock.start():
        clock.stop(tokens=sum(map(len, engine.generate(prompts, lengths))))


def _step_floors(flags: argparse.Namespace) -> list[float]:
    """Each decode step must read the weights and the live caches, and do its arithmetic."""
    lengths, config = np.array(_work(flags)[1]), racing.config(flags.model)
    weights = racing.parameters(flags.model)
    rate, bandwidth = racing.matrix_rate(flags.cpu_seconds), racing.bandwidth(flags.cpu_seconds)
    size, state_bytes = racing.SAMPLER_DTYPE.itemsize, 0
    if layers := (getattr(config, "layer_types", None) or []).count("linear_attention"):
        values = config.linear_key_head_dim * config.linear_value_head_dim
        state_bytes = 2 * 4 * layers * config.linear_num_value_heads * values  # in and out
    floors = []
    for step in range(1, lengths.max()):
        live = int((lengths > step).sum())
        cache_bytes = size * cache_values_per_token(config) * (flags.context + step)
        reading = (size * weights + live * (cache_bytes + state_bytes)) / bandwidth
        floors.append(max(reading, 2 * weights * live / rate))
    return floors


def main() -> None:
    parser = racing.parser(__doc__)
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--context", type=int, default=40, help="tokens in a prompt")
    parser.add_argument("--median", type=int, default=64, help="tokens in a reply")
    parser.add_argument("--cache-tokens", type=int, help="ours; by default the sampler's choice")
    parser.add_argument("--fixed", action="store_true", help="every reply has the median's length")
    parser.add_argument(
        "--peer-batch-tokens", type=int, default=8192 if racing.DEVICE == "cuda" else 256
    )
    flags = parser.parse_args()
    contenders = {"ours": _ours, "generate": _generate, "generate_batch": _generate_batch}
    suits_llama_cpp = racing.DEVICE == "cpu" and racing.config(flags.model).model_type == "llama"
    if suits_llama_cpp and importlib.util.find_spec("llama_cpp"):
        contenders["llama.cpp"] = _llama_cpp
    results = racing.race(contenders, flags)
    floors = _step_floors(flags)
    share = 1000 * float(np.mean(floors)) / max(results["ours"].counts["step_ms"], 1e-9)
    racing.report(results, "ours", sum(floors), decode_share_of_floor=share)


if __name__ == "__main__":
    main()
