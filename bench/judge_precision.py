"""How much of a judge's reward survives 16-bit arithmetic.

A judge scores groups of 8 near guesses at a product, untrained and after a few steps. The figure is
the correlation of the advantages with those from fp32. The output head stays in fp32. A format is
emulated by rounding the other linear layers' weights and inputs and, for 16 bits, their outputs.

    python bench/judge_precision.py
"""

import argparse
import json
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from torch import Tensor

import model
from data import multiply
from data.task import Example
from judge import Judge, JudgeSettings, Pair
from model import lora

_GROUP_SIZE = 8


def _guess(example: Example, rng: random.Random) -> str:
    return str(round(int(example.answer) * rng.uniform(0.9, 1.1)))


def _as_tf32(x: Tensor) -> Tensor:
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


_ROUNDINGS = {
    "tf32": _as_tf32,
    "fp16": lambda x: x.half().float(),
    "bf16": lambda x: x.bfloat16().float(),
}


def _copy(name: str, source: model.Model, arm: str) -> model.Model:
    copy, rounded = model.load(name, model.Compute(dtype="float32")), _ROUNDINGS[arm]
    copy.load_state_dict(source.state_dict())
    for layer in lora.layers(copy.lm).values():
        layer.weight.data = rounded(layer.weight.data)
        layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
        if arm != "tf32":
            layer.register_forward_hook(lambda _, inputs, output: rounded(output))
    return copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--groups", type=int, default=8)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--only", nargs="+", choices=_ROUNDINGS, default=list(_ROUNDINGS))
    flags = parser.parse_args()
    rng, task = random.Random(0), multiply.load(digits=4)
    chat, settings = model.load_chat(flags.model, think=False), JudgeSettings(judge_lr=1e-5)
    exact = model.load(flags.model, model.Compute(dtype="float32"))
    asked = task.held_out[: flags.groups]
    rows = [(e.question, _guess(e, rng)) for e in asked for _ in range(_GROUP_SIZE)]

    def advantages(scorer: model.Model) -> Tensor:
        rewards = torch.tensor(Judge(scorer, chat, settings, frozen=True).score(rows))
        groups = rewards.view(-1, _GROUP_SIZE)
        return (groups - groups.mean(1, keepdim=True)).flatten()

    judge, results = Judge(exact, chat, settings), {}
    print("steps  spread", *(f"{arm:>7}" for arm in flags.only))
    for steps in (0, flags.steps):
        for _ in range(steps):
            examples = rng.sample(task.train, 4)
            pairs = [Pair(e.question, _guess(e, rng), e.answer) for e in examples]
            judge.learn(pairs, judge.reward(pairs)[1], rng)
        truth = advantages(exact)
        found = [advantages(_copy(flags.model, exact, arm)) for arm in flags.only]
        figures = torch.corrcoef(torch.stack([truth, *found]))[0, 1:].tolist()
        print(f"{steps:5}  {truth.std():.4f}", *(f"{x:7.4f}" for x in figures), flush=True)
        results[steps] = dict(zip(flags.only, figures, strict=True))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
