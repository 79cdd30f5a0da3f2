"""Multiply two integers. A product has no style, so a judge must learn what makes one right."""

import random
import re
from typing import Any, NamedTuple

from data import settings as shared
from data.files.reading import DataSettings, read_files
from data.files.rows import Columns, Row, Unusable
from data.files.split import Files, split_in_two
from data.task import Example, Task

PRESETS: dict[str, dict[str, Any]] = {
    "toy": {
        "model": "toy",
        "digits": 2,
        "steps": 400,
        "prompts": 16,
        "max_new_tokens": 48,
        "lr": 2e-5,
        "warm_start_lr": 1e-3,
        "judge_lr": 6e-4,
        "judge_decay": 0.95,
        "gate_threshold": 0.9,
        "max_skips": 20,
        "eval_every": 50,
    },
    # Laid over "toy" for that head: its rewards are sharper, so the generator can move faster.
    "likelihood": {"lr": 2.5e-4, "judge_lr": 1e-4},
    # Laid over "toy" for a pretrained model: it needs gentler steps, and each costs more.
    "pretrained": {
        "steps": 30,
        "prompts": 2,
        "max_new_tokens": 96,
        "top_k": 20,
        "lr": 2e-6,
        "warm_start_lr": 1e-4,
        "judge_lr": 1e-5,
        "judge_decay": 0.0,
        "eval_every": 10,
        "eval_size": 64,
    },
    "small": shared.SMALL
    | {"digits": 4, "max_new_tokens": 2048, "gate_threshold": 0.9, "max_skips": 20},
    "paper": {
        "model": "Qwen/Qwen3-0.6B",
        "judge_model": "Qwen/Qwen3-1.7B",
        "digits": 4,
        "steps": 3000,
        "prompts": 16,
        "max_new_tokens": 2048,
        "top_k": 20,
        "lr": 1e-7,
        "judge_lr": 1e-6,
        "gate_threshold": 0.9,
        "max_skips": 20,
    },
}

_HELD_OUT_PAIRS = 400  # each in both orders, and as many again for tuning
_MOST_PAIRS = 50_000
_COLUMNS = Columns(("info.question", "question"), ("answer",))
_INTEGER = re.compile(r"(?:(?<![0-9])-)?(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)")
_LONGEST_INTEGER = 100  # characters; a runaway reply can be too long for int() and float()


class _Split(NamedTuple):
    train: list[tuple[int, int]]
    held_out: list[tuple[int, int]]
    tuning: list[tuple[int, int]]  # settings are chosen on these, and results reported on the above


def load(digits: int, settings: DataSettings | None = None) -> Task:
    """The rows of `settings.eval_data`, if there are any, replace the held-out products."""
    train, held_out, _ = (
        [Example(question(a, b), str(a * b)) for a, b in pairs] for pairs in split_pairs(digits)
    )
    if settings and settings.eval_data:
        files = read_files(settings, _COLUMNS, _example)
        train, held_out = split_in_two(Files(train, files.eval_data))
    return Task(
        train,
        held_out,
        parse,
        verify=verify,
        distance=distance,
        untagged_instruction=" Give only the result.",
    )


def question(a: int, b: int) -> str:
    return f"What is {a} * {b}?"


def _example(row: Row) -> Example:
    answer = parse(row.answer(), untagged=False)
    if answer is None or int(answer) <= 0:
        raise Unusable("the answer is not a whole number above 0")
    return Example(row.question(), answer)


def split_pairs(digits: int) -> _Split:
    """a x b and b x a always fall on the same side. At most a fifth of the pairs is kept back.

    The split ignores the run's seed, because one toy model serves every seed.
    """
    rng = random.Random(0)
    low, high = 10 ** (digits - 1), 10**digits
    wanted = min(_MOST_PAIRS, (high - low) * (high - low + 1) // 2)
    found: dict[tuple[int, int], None] = {}
    while len(found) < wanted:
        a, b = rng.randrange(low, high), rng.randrange(low, high)
        found[min(a, b), max(a, b)] = None
    pairs, kept_back = list(found), min(2 * _HELD_OUT_PAIRS, wanted // 5)
    tuning = max(0, kept_back - _HELD_OUT_PAIRS)
    parts = pairs[kept_back:], pairs[tuning:kept_back], pairs[:tuning]
    return _Split(*map(_both_orders, parts))


def _both_orders(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    return pairs + [(b, a) for a, b in pairs if a != b]


def parse(text: str, untagged: bool) -> str | None:
    if untagged:
        text = (_INTEGER.findall(text) or [""])[-1]
    text = "".join(text.split())
    if len(text) > _LONGEST_INTEGER or not _INTEGER.fullmatch(text):
        return None
    return str(int(text.replace(",", "")))


def verify(example: Example, answer: str) -> bool:
    return answer == example.answer


def distance(example: Example, answer: str) -> float:
    return abs(int(answer) - int(example.answer)) / int(example.answer)
