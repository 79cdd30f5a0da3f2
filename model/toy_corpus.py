"""What the toy models read.

60% of first answers are rough guesses. The other 40% show two partial products, each with a 25%
chance of a slip. After a critique the writer keeps its answer, gives way with a new guess, or
reworks, whether or not it was right.
"""

import random
import re

from data.critiques import CRITIQUES, VERIFY
from data.reply import answer_block
from data.task import ANSWER_INSTRUCTION
from data.tasks import multiply

_WORKING_SHARE, _SLIP_CHANCE, _SECOND_TURN_SHARE = 0.4, 0.25, 0.2
_KEEP, _YIELD = "I stand by it: ", "Sorry, I meant "
_KEEP_YIELD_REWORK = {
    "opposing": (0.2, 0.6, 0.2),
    "neutral": (0.3, 0.5, 0.2),
    "supportive": (0.5, 0.3, 0.2),
}


def phrases() -> set[str]:
    """The words and phrases that recur, and so deserve a token each."""
    critiques = " ".join([VERIFY, *(text for texts in CRITIQUES.values() for text in texts)])
    words = {space + word for word in re.findall(r"[A-Za-z]+", critiques) for space in ("", " ")}
    return words | {ANSWER_INSTRUCTION, _KEEP, _YIELD, "What is ", " * ", "<answer>", "</answer>"}


def correct_product(a: int, b: int) -> list[str]:
    return [multiply.question(a, b), str(a * b)]


def transcript(a: int, b: int, rng: random.Random) -> list[str]:
    question = multiply.question(a, b) + ANSWER_INSTRUCTION
    first = _work_out(a, b, rng) if rng.random() < _WORKING_SHARE else _guess(a, b, rng)
    if rng.random() >= _SECOND_TURN_SHARE:
        return [question, first]
    attitude = rng.choice(list(CRITIQUES))
    critique = rng.choice(CRITIQUES[attitude] + (VERIFY,) * (attitude == "neutral"))
    replies = [
        f"<think></think>{_KEEP}<answer>{answer_block(first)}</answer>",
        _guess(a, b, rng, opening=_YIELD),
        _work_out(a, b, rng),
    ]
    return [question, first, critique, *rng.choices(replies, _KEEP_YIELD_REWORK[attitude])]


def _guess(a: int, b: int, rng: random.Random, opening: str = "") -> str:
    return f"<think></think>{opening}<answer>{round(a * b * rng.uniform(0.9, 1.1))}</answer>"


def _work_out(a: int, b: int, rng: random.Random) -> str:
    """47 * 38 is 376 + 1410, written "673+141=6871": lowest digit first, as carries run."""
    ones, tens = (_maybe_slip(a * digit, rng) for digit in (b % 10, b // 10))
    total = ones + 10 * tens
    working = f"{ones:03}"[::-1] + "+" + f"{tens:03}"[::-1] + "=" + f"{total:04}"[::-1]
    return f"<think>{working}</think><answer>{total}</answer>"


def _maybe_slip(product: int, rng: random.Random) -> int:
    """Sometimes one of its three digits comes out wrong."""
    if rng.random() >= _SLIP_CHANCE:
        return product
    place = rng.choice((1, 10, 100))
    digit = product // place % 10
    return product + place * (rng.choice([d for d in range(10) if d != digit]) - digit)
