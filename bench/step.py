"""A whole GRPO step, from sampling to the optimizer, beside TRL's GRPOTrainer.

4 prompts x 8 samples of up to 128 tokens, with rewards that never tie.

    python bench/step.py
    python bench/step.py --lora-rank 16    # adapters, beside TRL with peft
"""

import argparse
import functools
import random
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from typing import Any

import torch
import transformers

import model
import sampler
from bench import racing
from grpo import GRPO, GRPOSettings, Turn
from model import toy
from model.chat import Chat

_TOPICS = ("why the sky is blue", "how vaccines work", "what causes earthquakes", "how bread rises")
_GROUP_SIZE, _LR = 8, 1e-6


def _questions(flags: argparse.Namespace) -> list[str]:
    return [
        f"Explain {_TOPICS[index % 4]} to a child of {5 + index}." for index in range(flags.prompts)
    ]


def _chat(flags: argparse.Namespace) -> Chat:
    is_random = flags.random or flags.model == "tiny"
    return Chat(toy.new_tokenizer(), 8192) if is_random else model.load_chat(flags.model)


def _ours(clock: racing.Clock, flags: argparse.Namespace) -> None:
    chat = _chat(flags)
    compute = model.Compute(gradient_checkpointing="off", lora_rank=flags.lora_rank)
    policy, rng = model.Model(racing.load(flags), compute), random.Random(0)
    chat.vocab_size = policy.lm.config.vocab_size
    settings, count = (
        sampler.SamplerSettings(max_new_tokens=flags.tokens),
        flags.prompts * _GROUP_SIZE,
    )
    engine = sampler.for_chat(policy.lm, chat, settings, compute, 64 + flags.tokens, count)
    grpo = GRPO(policy, GRPOSettings(group_size=_GROUP_SIZE, lr=_LR))
    while clock.start():
        began = clock.now()
        prompts = [chat.prompt(text) for text in _questions(flags) for _ in range(_GROUP_SIZE)]
        samples = engine.generate(prompts, [rng.getrandbits(32) for _ in prompts])
        replies = [chat.reply(sample.tokens) for sample in samples]
        sampling = round(clock.now() - began, 2)
        grpo.update([[Turn(s.prompt, s.tokens, s.logprobs)] for s in samples], _rewards(replies))
        engine.refresh(policy.lm)
        clock.stop(tokens=sum(len(sample.tokens) for sample in samples), sampling_s=sampling)


def _trl(
    clock: racing.Clock, flags: argparse.Namespace, weights: torch.dtype, **options: Any
) -> None:
    import datasets
    import peft
    import trl

    tokens = []

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return _rewards(completions)

    class Laps(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            clock.start()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.stop(tokens=tokens[-1])

    count = flags.prompts * _GROUP_SIZE
    batch = count if racing.DEVICE == "cuda" else _GROUP_SIZE  # a CPU likes small batches
    config = trl.GRPOConfig(
        tempfile.gettempdir(),
        use_cpu=racing.DEVICE == "cpu",
        bf16=racing.DTYPE is torch.bfloat16,
        gradient_checkpointing=False,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=count // batch,
        num_generations=_GROUP_SIZE,
        max_completion_length=flags.tokens,
        learning_rate=_LR,
        beta=0.0,
        max_steps=1000,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in _questions(flags)]
    adapters = peft.LoraConfig(r=flags.lora_rank, lora_alpha=32, target_modules="all-linear")
    trl.GRPOTrainer(
        racing.load(flags, weights),
        reward,
        config,
        datasets.Dataset.from_list(rows),
        processing_class=_chat(flags).tokenizer,
        callbacks=[Laps()],
        peft_config=adapters if flags.lora_rank else None,
    ).train()


def _rewards(replies: list[Any]) -> list[float]:
    return [random.random() for _ in replies]


def main() -> None:
    parser = racing.parser(__doc__)
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--lora-rank", type=int, default=0)
    flags = parser.parse_args()
    contenders: dict[str, Any] = {"ours": _ours}
    for name, weights in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        if weights in (torch.float32, racing.DTYPE):
            contenders[f"TRL, {name} weights"] = functools.partial(_trl, weights=weights)
    results = racing.race(contenders, flags)
    counts = [result.counts["tokens"] for result in results.values()]
    if max(counts) > 1.1 * min(counts):
        print("warning: the token counts differ by more than 10%, so the times do not compare.")
    # Two operations a weight to sample a token, and six to train on it: four if it is frozen.
    operations = (6 if flags.lora_rank else 8) * racing.parameters(flags.model)
    floor = operations * results["ours"].counts["tokens"] / racing.matrix_rate(flags.cpu_seconds)
    racing.report(results, "ours", floor)


if __name__ == "__main__":
    main()
