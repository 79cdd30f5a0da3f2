"""A user's own function, named as FILE.py[:function]. Its faults become messages."""

import re
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cli import UserError
from data.task import Example


def load(flag: str, source: str, default_name: str) -> Callable[..., Any]:
    """The function that `source` names. `flag`, such as "--verifier", is for the messages."""
    parts = re.fullmatch(r"(.+\.py)(?::(\w+))?", source)
    if not parts or not (path := Path(parts[1]).expanduser().absolute()).is_file():
        raise UserError(f"{flag} {source}: there is no such file. Give FILE.py[:function].")
    name = parts[2] or default_name
    if str(path.parent) not in sys.path:  # it may import the files beside it
        sys.path.append(str(path.parent))
    try:
        function = runpy.run_path(str(path)).get(name)
    except (Exception, SystemExit) as error:
        raise UserError(f"{flag} {source} failed to load: {_fault(error, path)}") from error
    if not callable(function):
        raise UserError(
            f"{flag}: {parts[1]} has no function {name}. Name another as {parts[1]}:NAME."
        )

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
    function = load("--verifier", source, "verify")

    def verify(example: Example, answer: str) -> bool:
        verdict = function(example.question, answer, example.answer)
        if verdict not in (True, False):
            raise UserError(
                f"--verifier {source}, given the answer {_short(answer)}, returned "
                f"{_short(verdict)}. It must return True or False."
            )
        return bool(verdict)

    return verify


def _fault(error: BaseException, path: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    return f"{error!r}"[:300] + (f" at line {lines[-1]}" if lines else "")


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
