"""The recipe for writing: RAL's settings for a task with no verifier. docs/ral.md gives reasons."""

import math
import os
import statistics
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import model
from data import Example, Task
from model import Chat
from ral import QWEN, SMOL
from run import Values
from run.flags import derive
from tools import tasks
from tools.planning.shapes import config_of
from tools.ral_settings import ENCODER, WARM_START_ROWS, Settings
from tools.writing.judge import HEAD_FILE

_RECIPE: Values = {
    "lora_rank": 16,
    "schedule": "cosine",
    "top_k": 50,
    "momentum": 0.5,
    "vary_references": True,
    "gate_threshold": 0.75,
    "judge_decay": 0.0,
}
# On a GPU this is the paper's method after a warm start: the generator may reason, and a copy of it
# judges. A CPU has time for neither. `warm_start` is the most: `fitted` may lower it.
# fmt: off
_BY_MACHINE = {
    "preset":              ("toy",      "quick",       "small"),
    "model":               (SMOL,       QWEN(1.7),     QWEN(1.7)),
    "no_think":            (True,       False,         False),
    "brief":               (False,      True,          True),
    "max_new_tokens":      (192,        1024,          1536),
    "max_thinking_tokens": (0,          256,           512),
    "batch_tokens":        (None,       2048,          2048),
    "warm_start":          (300,        250,           1000),
    "warm_start_lr":       (1.5e-3,     3e-4,          3e-4),
    "steps":               (40,         50,            200),
    "prompts":             (8,          4,             8),
    "group_size":          (4,          8,             8),
    "lr":                  (1e-3,       5e-5,          2e-5),
    "advantages":          ("centred",  "scaled",      "scaled"),
    "beta":                (0.12,       0.04,          0.04),
    "judge_model":         (ENCODER,    None,          None),
    "judge_lr":            (2e-4,       5e-5,          2e-5),
    "judge_reward":        ("log-odds", "probability", "probability"),
    "max_skips":           (0,          50,            50),
    "eval_size":           (200,        200,           400),
    "eval_every":          (0,          25,            50),
    "keep_checkpoints":    (1,          2,             2),
}
_WITH_AN_ENCODER = {"judge_lr": 2e-5, "judge_reward": "log-odds", "max_skips": 0}
_ON_CPU = {
    "biomed": {"first_sentences": 1, "prompts": 1, "group_size": 32},
    "nih":    {"first_sentences": 1},
}
# The paper's settings, which have none of the recipe.
IN_PAPER = {
    "task":                ("biomed",  "nih"),
    "model":               (QWEN(8),   QWEN(32)),
    "judge_model":         (QWEN(14),  "Qwen/Qwen3-235B-A22B"),
    "lora_rank":           (0,         16),
    "save_dtype":          ("float32", "bfloat16"),
    "steps":               (2000,      3000),
    "prompts":             (16,        64),
    "group_size":          (8,         16),
    "max_new_tokens":      (4096,      4096),
    "max_thinking_tokens": (0,         1536),
    "top_k":               (20,        0),
    "lr":                  (2e-7,      2e-6),
    "warm_start_lr":       (1e-5,      1e-4),
    "judge_lr":            (3e-7,      3e-6),
    "judge_decay":         (0.0,       0.995),
}
# fmt: on
_MEASURED_ROWS = 1000
_TAG_TOKENS = 32  # around the reasoning and the answer
_MAX_WARM_EPOCHS = 2  # over a small file, more would learn its rows by heart
# With SmolLM2-135M, a CPU core takes about five and eight minutes over these.
_CPU_WARM_TOKENS, _CPU_RL_TOKENS = 90_000, 60_000


def preset(name: str, given: Values) -> Values:
    values = _RECIPE | model.column(_BY_MACHINE, name)
    if name == "toy":
        values |= _ON_CPU.get(given["task"], {})
    # An encoder knows only what it learns, has no likelihoods and reads no prompt.
    needs_language_model = given.get("judge_head") == "likelihood" or given.get("judge_prompt")
    if needs_language_model or given["reward"] not in ("judge", "both"):
        values["judge_model"] = None
    elif given.get("judge_head") == "features":
        values["judge_model"] = ENCODER
    judge = not given.get("judge_url") and given.get("judge_model", values["judge_model"])
    if judge and (judge == ENCODER or model.is_encoder(config_of(judge))):
        values |= _WITH_AN_ENCODER
        has_penalties = given.get("misfit") or given.get("sameness")
        if not (has_penalties or Path(judge, HEAD_FILE).is_file()):  # those are a fine-tuned one's
            values["judge_head"] = "features"
    if given["reward"] not in ("judge", "frozen"):
        values |= {"warm_start": 0, "beta": 0.0, "advantages": "scaled"}
        values["judge_reward"] = "probability"
    if given.get("supervised"):  # for about as long as the warm start and RL take together
        steps = 5 * values["steps"]
        values |= {"prompts": WARM_START_ROWS, "steps": steps, "eval_every": steps // 2}
        values |= {"beta": 0.0, "no_think": True}
    return values


def fitted(settings: Settings, task: Task, chat: Chat) -> Settings:
    """Room for completions like the references, a warm start that does not go round a small file
    many times and, on a CPU, the steps that time allows."""
    has_verifier = hasattr(tasks.module(settings.task), "verify")
    if has_verifier or settings.preset == "paper" or not task.train:
        return settings
    most_steps = math.ceil(_MAX_WARM_EPOCHS * len(task.train) / WARM_START_ROWS)
    warm = min(settings.warm_start, most_steps)
    settings = derive(settings, f"There are {len(task.train):,} rows to train on", warm_start=warm)
    if settings.reward not in ("judge", "frozen"):
        return settings
    if not chat.can_think:
        settings = derive(settings, "The model has no think block", no_think=True)
    thinking = 0 if settings.no_think else settings.max_thinking_tokens
    if not (settings.no_think or thinking):  # there is no telling how long it will reason
        return settings

    rows = task.train[:: math.ceil(len(task.train) / _MEASURED_ROWS)]
    lengths = sorted(len(chat.encode(row.answer)) + 1 for row in rows)
    usual, long = statistics.fmean(lengths), lengths[int(0.95 * len(lengths))]
    room = max(32, long * 5 // 4 + 8)
    values = {"max_new_tokens": room + (thinking and thinking + _TAG_TOKENS)}
    if settings.preset == "toy" and "steps" not in settings.given:
        prompts = [chat.prompt(row.question, context=row.context) for row in rows]
        prompt = statistics.fmean(map(len, prompts)) - len(os.path.commonprefix(prompts))
        affordable = int(_CPU_WARM_TOKENS / (WARM_START_ROWS * (prompt + usual)))
        values["warm_start"] = min(settings.warm_start, max(1, affordable))
        share = min(1.0, _CPU_RL_TOKENS / (40 * 8 * (prompt + 4 * usual)))  # at the usual sizes
        for name, least in {"steps": 1, "eval_size": 16}.items():
            if value := getattr(settings, name):
                values[name] = max(least, round(share * value))
    return derive(settings, f"References have {usual:.0f} tokens on average", **values)


def with_varied_references(task: Task) -> Task:
    """Where rows share a prompt, each completion is set against any one of them."""
    same_prompt: dict[object, list[Example]] = defaultdict(list)
    for row in task.train:
        same_prompt[row.context, row.question].append(row)
    return replace(
        task, pick_reference=lambda e, rng: rng.choice(same_prompt[e.context, e.question])
    )
