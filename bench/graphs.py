"""Decoding under CUDA graphs, without them, and without Triton: speed, and the gap to transformers.

python bench/graphs.py --random --model Qwen/Qwen3-0.6B
"""

import argparse
import functools
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

from bench import racing
from grpo import GAP_BOUNDS
from sampler import Sampler, SamplerSettings


@torch.no_grad()
def _contend(clock: racing.Clock, flags: argparse.Namespace, graphs: bool, triton: bool) -> None:
    lm, settings = racing.load(flags), SamplerSettings(no_graphs=not graphs)
    engine = Sampler(
        lm,
        settings,
        stop_ids=[],
        max_length=192,
        max_batch=24,
        dtype=racing.SAMPLER_DTYPE,
        device=racing.DEVICE,
        triton=triton,
    )

    def sample() -> list:
        lengths = enumerate(racing.lognormal_lengths(40, median=32, cap=128))
        samples = [
            engine.add(range(100, 110 + seed // 4), seed, length) for seed, length in lengths
        ]
        while engine.busy:
            engine.step()
        return samples

    gaps = []
    for s in sample():
        logits = lm(torch.tensor([s.prompt + s.tokens], device=lm.device)).logits[
            0, len(s.prompt) - 1 : -1
        ]
        expected = logits.float().log_softmax(1)[range(len(s.tokens)), s.tokens]
        gaps.append((expected.cpu() - torch.tensor(s.logprobs)).abs())
    while clock.start():
        sample()
        clock.stop(logprob_gap=torch.cat(gaps).mean().item())


def main() -> None:
    paths = {"ours": (True, True), "--no-graphs": (False, True), "--no-triton": (False, False)}
    contenders = {
        name: functools.partial(_contend, graphs=g, triton=t) for name, (g, t) in paths.items()
    }
    results = racing.race(dict(contenders), racing.parser(__doc__).parse_args())
    racing.report(results, "ours")
    agreeing = [
        result.counts["logprob_gap"] <= GAP_BOUNDS[racing.PRECISION] for result in results.values()
    ]
    if agreeing != [True] * len(paths):
        raise SystemExit("a path failed, or is further from transformers than rounding explains")


if __name__ == "__main__":
    main()
