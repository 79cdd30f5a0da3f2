"""The flags that only some of RAL's tasks take, and the presets that several of them share."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cli import UserError, flag, spell
from data.files.reading import DataSettings


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    """Writing tasks."""

    prompt: str | None = flag(None, "custom: the one prompt, for a file of references alone")
    verifier: str | None = flag(
        None, "custom: FILE.py[:function], by default verify(question, answer, reference) -> bool"
    )
    first_sentences: int = flag(
        0, "biomed, nih, custom: cut every text to this many sentences; 0 keeps all", at_least=0
    )


def refuse_unused(task: str, options: TaskSettings, *used: str) -> None:
    for field in dataclasses.fields(options):
        if field.name not in used and getattr(options, field.name) != field.default:
            raise UserError(f"--task {task} has no use for {spell(field.name)}. Leave it out.")


def require_data(task: str, settings: DataSettings, what: str) -> None:
    if not (settings.data or settings.eval_data):
        raise UserError(f"--task {task} needs --data: {what}")


# What the tasks that need a pretrained model have in common with no GPU.
TOY: dict[str, Any] = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "no_think": True,
    "steps": 20,
    "prompts": 2,
    "group_size": 4,
    "max_new_tokens": 128,
    "top_k": 20,
    "lr": 1e-5,
    "warm_start_lr": 1e-4,
    "judge_lr": 2e-5,
    "gate_threshold": 0.75,
    "max_skips": 5,
    "eval_size": 16,
    "eval_every": 10,
}

_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# The recipe for learning to write. docs/ral.md says what each part is for.
_WRITING: dict[str, Any] = {
    "judge_model": _ENCODER,
    "judge_lr": 2e-5,
    "judge_reward": "log-odds",
    "sameness": 30.0,
    "vary_references": True,
    "max_skips": 0,
    "advantages": "scaled",
    "momentum": 0.5,
    "no_think": True,
    "top_k": 50,
    "warm_start": 20,
}
WRITING_TOY: dict[str, Any] = _WRITING | {
    "model": TOY["model"],
    "lora_rank": 16,
    "steps": 30,
    "prompts": 4,
    "group_size": 8,
    "max_new_tokens": 192,
    "lr": 2e-4,
    "warm_start_lr": 1e-3,
    "eval_size": 96,
    "eval_every": 10,
    "keep_checkpoints": 1,
}
# For one GPU. The judge is the generator's frozen copy, with adapters of its own.
SMALL: dict[str, Any] = {
    "model": "Qwen/Qwen3-1.7B",
    "lora_rank": 16,
    "batch_tokens": 2048,
    "steps": 500,
    "prompts": 8,
    "group_size": 8,
    "max_new_tokens": 1024,
    "top_k": 20,
    "lr": 1e-5,
    "judge_lr": 1e-5,
    "warm_start_lr": 2e-4,
    "eval_size": 200,
    "eval_every": 50,
}
WRITING_SMALL: dict[str, Any] = SMALL | _WRITING | {"steps": 200, "lr": 3e-5, "eval_every": 25}
CUSTOM: dict[str, dict[str, Any]] = {
    "toy": WRITING_TOY,
    "small": WRITING_SMALL,
    # The paper has no such task. This is its smallest pair of models, sized for one GPU.
    "paper": {
        "model": "Qwen/Qwen3-0.6B",
        "judge_model": "Qwen/Qwen3-1.7B",
        "steps": 1000,
        "prompts": 8,
        "group_size": 8,
        "max_new_tokens": 2048,
        "top_k": 20,
        "lr": 5e-7,
        "judge_lr": 1e-6,
        "gate_threshold": 0.75,
        "max_skips": 50,
    },
}
WARM_START_LR = 1e-5
_MOST_TOKENS = 60_000  # that two cores sample and train on in 20 minutes, with the toy's model
_MOST_WARM_PASSES = 3  # over a small file, more would learn its rows by heart


def adjusted(preset: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The preset, with what the given flags would leave unfit put right."""
    preset = preset | ({"reward": "function"} if given.get("reward_fn") else {})
    values = preset | given
    reward = values.get("reward", "judge")
    if preset.get("judge_model") == _ENCODER:
        # An encoder knows only what it learns, has no likelihoods and reads no prompt.
        needs_language_model = given.get("judge_head") == "likelihood" or given.get("judge_prompt")
        if reward not in ("judge", "both") or needs_language_model:
            preset |= {"judge_model": None, "sameness": 0.0}
        if reward not in ("judge", "frozen"):
            preset |= {"warm_start": 0, "judge_reward": "probability"}
        if given.get("supervised"):  # about as long as the game takes
            preset |= {"prompts": 16, "steps": 3 * preset["steps"], "eval_every": preset["steps"]}
    if given.get("supervised"):
        preset |= {"lr": values.get("warm_start_lr", WARM_START_LR), "warm_start": 0}
    return preset


def sized(reference_tokens: Sequence[int], prompt_tokens: float, rows: int) -> dict[str, int]:
    """For WRITING_TOY: room for replies like the references, and the steps that time allows."""
    long = sorted(reference_tokens)[int(0.95 * len(reference_tokens))]
    steps, warm, prompts, size = (
        WRITING_TOY[name] for name in ("steps", "warm_start", "prompts", "group_size")
    )
    warm = min(warm, math.ceil(_MOST_WARM_PASSES * max(1, rows / (prompts * size))))
    reply_tokens = statistics.fmean(reference_tokens)
    tokens = prompts * (steps * (size * reply_tokens + prompt_tokens))
    tokens += prompts * size * warm * (reply_tokens + prompt_tokens) / 2  # nothing is sampled
    share = min(1.0, _MOST_TOKENS / tokens)
    return {
        "max_new_tokens": max(32, long * 5 // 4 + 8),
        "steps": max(1, round(share * steps)),
        "warm_start": max(1, round(share * warm)),
        "eval_size": max(16, round(share * WRITING_TOY["eval_size"])),
    }
