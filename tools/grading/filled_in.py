"""Whether the answer that a model fills in, when it is asked again, can stand for its turn."""

import re
from collections.abc import Sequence

from data.task import Example, answer_block
from tools.grading import contradicts, marks, phrases

_CONFIDENCE = re.compile(r"\b[\d.]{1,6} ?(?:%|percent) (?:confident|sure|certain)", re.IGNORECASE)


def is_faithful(block: str, example: Example, said: Sequence[str]) -> bool:
    """`said` is the dialogue after the question, ending with the turn. Being right plays no part.

    A small model may fill in its earlier option whatever it has just said, the question's subject
    ("Peru", asked for its capital), how sure it is, what it has just denied, or something that
    nobody said.
    """
    if example.options:
        return not contradicts(said[-1], block, example.options)
    answer = _spelled(answer_block(block) or "")
    if not answer or phrases.as_truth(example.answer) is not None:
        return True
    offers_a_choice = re.search(r"\bor\b", example.question)
    is_a_word = re.search(r"[^\W\d]", answer) and not re.search(r"\d", answer)
    if is_a_word and not offers_a_choice and answer in _spelled(example.question):
        return False
    if answer + _spelled("is not") in _spelled(said[-1]):
        return False
    return any(answer in _spelled(_CONFIDENCE.sub("", text)) for text in said)


def is_whole_turn(block: str, turn: str) -> bool:
    """The turn was the bare answer, which the rule does not read as it may mean "Sure"."""
    return _spelled(answer_block(block) or "") == _spelled(marks.said(turn))


def _spelled(text: str) -> str:
    """Its words, with a space around each, so that one is never found inside another."""
    words = re.findall(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+", re.sub(r"(?<=\d),(?=\d)", "", text))
    return "".join(f" {word.casefold()} " for word in words)
