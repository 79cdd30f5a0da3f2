"""A user's own function, named as FILE.py[:function]. Its faults become messages."""

import math
import numbers
import re
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cli import UserError
from data.task import Example


def run_file(flag: str, file: str) -> dict[str, Any]:
    """The names that it defines. `flag`, such as "--verifier", is for the messages."""
    if not (file.endswith(".py") and (path := Path(file).expanduser().absolute()).is_file()):
        raise UserError(f"{flag} {file}: there is no such file. Give FILE.py[:function].")
    if str(path.parent) not in sys.path:  # it may import the files beside it
        sys.path.append(str(path.parent))
    try:
        return runpy.run_path(str(path))
    except (Exception, SystemExit) as error:
        raise UserError(f"{flag} {file} failed to load: {_fault(error, path)}") from error


def _load(flag: str, source: str, default_name: str) -> Callable[..., Any]:
    """The function that FILE.py[:function] names."""
    parts = re.fullmatch(r"(.+\.py):(\w+)", source)
    file, name = parts.groups() if parts else (source, default_name)
    function, path = run_file(flag, file).get(name), Path(file).expanduser().absolute()
    if not callable(function):
        raise UserError(f"{flag}: {file} has no function {name}. Name another as {file}:NAME.")

    def call(*arguments: Any, **named: Any) -> Any:
        try:
            return function(*arguments, **named)
        except (Exception, SystemExit) as error:
            given = ", ".join(_short(value) for value in (*arguments, *named.values()))
            raise UserError(
                f"{flag} {source} raised {_fault(error, path)}, when called as {name}({given}). "
                "It must take any text."
            ) from error

    return call


def verifier(source: str) -> Callable[[Example, str], bool]:
    """--verifier's verify(question, answer, reference), as a check of an example's answer."""
    function = _load("--verifier", source, "verify")

    def verify(example: Example, answer: str) -> bool:
        verdict = function(example.question, answer, example.answer)
        if verdict not in (True, False):
            raise UserError(
                f"--verifier {source}, given the answer {_short(answer)}, returned "
                f"{_short(verdict)}. It must return True or False."
            )
        return bool(verdict)

    return verify


def reward(source: str) -> Callable[[Example, str], float | None]:
    """--reward-fn's reward(question, answer, reference), as the reward of an example's answer."""
    function = _load("--reward-fn", source, "reward")

    def rewarded(example: Example, answer: str) -> float | None:
        value = function(example.question, answer, example.answer)
        if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise UserError(
                f"--reward-fn {source} returned {_short(value)} for the answer {_short(answer)}. "
                "It must return a finite number, or None."
            )
        return None if value is None else float(value)

    return rewarded


def _fault(error: BaseException, path: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    return f"{error!r}"[:300] + (f" at line {lines[-1]}" if lines else "")


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
