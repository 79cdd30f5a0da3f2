"""Grade a closed answer by rule. The reference's form chooses the comparison: see docs/grading.md.

What a reply settles on is found without a look at which answer is right. Then the two are compared.
Nothing that a model writes is run, and against a number no sum is worked out: "3 + 4" is not 7.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from data import _choices, _formulas, _numbers, _phrases, _reply
from data._reply import Part

_T = TypeVar("_T")


def is_correct(
    response: str,
    reference: str,
    *,
    tolerance: float | None = None,
    options: Sequence[str] = (),
    finished: bool = True,
) -> bool:
    """Whether the response's final answer is the reference. Reasoning and hedges earn nothing.

    `tolerance` is relative, and holds for whole numbers too. `options` are the texts of A, B, ...
    A response that hit its token limit is not `finished`: the clause where it stops is no answer.
    """
    return _read(response, reference, tolerance, options, finished)[1]


def stated_answer(
    reply: str, reference: str, options: Sequence[str] = (), *, finished: bool = True
) -> str | None:
    """What the reply commits to, spelled so that turns compare. None for no answer or a hedge."""
    return _read(reply, reference, None, options, finished)[0]


def check_gradable(references: Iterable[str]) -> None:
    """Raise UserError now, not in mid-run, if a reference needs Math-Verify and it is missing."""
    for reference in references:
        part = _reply.whole(reference)
        is_simpler = _phrases.as_signs(part.raw) or _numbers.as_reference(part.text.rstrip("."))
        if _formulas.is_formula(part.raw) and not is_simpler:
            _formulas.require(reference)
            return


def _read(
    reply: str, reference: str, tolerance: float | None, options: Sequence[str], finished: bool
) -> tuple[str | None, bool]:
    """(the answer that the reply states, whether it is right)."""
    parts = _reply.parts(reply, finished)
    is_verbatim = parts[0].is_block and parts == _reply.parts(f"<answer>{reference}</answer>")
    stated, right = _compare(reply, parts, _reply.whole(reference), tolerance, options)
    return (stated or parts[0].raw, True) if is_verbatim else (stated, right)


def _compare(
    reply: str, parts: list[Part], written: Part, tolerance: float | None, options: Sequence[str]
) -> tuple[str | None, bool]:
    text = written.text.rstrip(".")

    if signs := _phrases.as_signs(written.raw):
        said = _phrases.stated_signs(parts[0], signs)
        return said, said == signs

    if text.lower() in _phrases.TRUTH and not options:
        truths = _first(parts, lambda part: _phrases.stated_truths(part, text))
        return _if_one(truths), set(truths) == {_phrases.TRUTH[text.lower()]}

    if letters := _choices.as_reference(text, options):
        if parts[-1].is_block and any(map(str.isdigit, parts[-1].raw)):
            parts = [*parts, _reply.whole(reply)]  # "\boxed{3.3}, which is option B"
        may_be_word = not options and len(text) > 1 and text.isalpha()  # CO, ACG
        chosen = _first(parts, lambda part: _choices.stated(part, options, may_be_word))
        if any(len(options) == len(each) > len(letters) + 1 for each in chosen):
            return None, False  # it only repeats the options
        if may_be_word and not chosen and _says(parts, text):
            return letters, True
        if may_be_word and not chosen and parts[0].is_block:
            return _phrases.gist(parts[0]), False
        return _if_one(chosen), set(chosen) == {letters}

    if target := _numbers.as_reference(text):
        numbers = _first(parts, _numbers.stated)
        right = bool(numbers) and all(_numbers.same(n, target, tolerance) for n in numbers)
        agree = right or all(_numbers.same(n, numbers[0], None) for n in numbers[1:])
        return str(numbers[0]) if numbers and agree else None, right

    if _formulas.is_formula(written.raw):
        latex = _formulas.stated(parts[0])
        return latex.replace(" ", "") or None, _formulas.same(latex, written.raw, tolerance)

    if _says(parts, text):
        return _phrases.spelled(text), True
    return _phrases.gist(parts[0]), False


def _first(parts: list[Part], read: Callable[[Part], list[_T]]) -> list[_T]:
    return next(filter(None, map(read, parts)), [])


def _if_one(values: Sequence[object]) -> str | None:
    return str(values[0]) if len(set(values)) == 1 else None


def _says(parts: list[Part], reference: str) -> bool:
    return any(_phrases.same(words, reference) for words in _first(parts, _phrases.readings))
