"""Dataclasses of settings become flags."""

import argparse
import dataclasses
import math
import re
import typing
from collections.abc import Sequence
from operator import ge, gt, le, lt
from types import UnionType
from typing import Any, NoReturn, TypeVar
from urllib.parse import urlsplit

from cli.errors import UserError

_T = TypeVar("_T")
_BOUNDS = {"above": gt, "at_least": ge, "below": lt, "at_most": le}


def flag(default: Any, help: str, **limits: Any) -> Any:
    """A setting with its line of help.

    Limits: `choices`, `above`, `at_least`, `below`, `at_most`. `bare` is its value if given none,
    and `opposite` is a flag that turns a switch off again.
    """
    return dataclasses.field(default=default, metadata={"help": help, **limits})


def parser(description: str | None, **options: Any) -> argparse.ArgumentParser:
    # No abbreviations: a later flag would break a script that relied on one.
    layout = argparse.RawDescriptionHelpFormatter
    return _Parser(description=description, formatter_class=layout, allow_abbrev=False, **options)


def parse(argv: Sequence[str] | None, description: str | None, *groups: type) -> dict[str, Any]:
    """Only the flags that were given, so that the caller can lay them over a preset."""
    flags = parser(description, argument_default=argparse.SUPPRESS)
    for group in groups:
        section = flags.add_argument_group((group.__doc__ or "").split("\n")[0].rstrip("."))
        for field in dataclasses.fields(group):
            section.add_argument(spell(field.name), **_argument(field))
            if opposite := field.metadata.get("opposite"):
                text = f"undo the {spell(field.name)} of a preset or a resumed run"
                section.add_argument(opposite, dest=field.name, action="store_false", help=text)
    given = vars(flags.parse_args(argv))
    for field in (field for group in groups for field in dataclasses.fields(group)):
        value = given.get(field.name)
        for item in value if isinstance(value, list) else [value]:
            _check(field, item)
    return given


def defaults(*groups: type) -> dict[str, Any]:
    return {field.name: field.default for group in groups for field in dataclasses.fields(group)}


def build(group: type[_T], values: dict[str, Any]) -> _T:
    """The settings of one group, from the values that name its fields."""
    chosen = {name: values[name] for name in defaults(group) if name in values}
    return group(**{k: tuple(v) if isinstance(v, list) else v for k, v in chosen.items()})


def check_url(url: str) -> None:
    """No message here repeats the URL, which may hold a secret."""
    if re.search("[@?#]", url):
        raise UserError(
            "The endpoint's URL must hold no credentials or query, as it is printed and stored. "
            "Put the key in the variable that --help names for that endpoint."
        )
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable():
        raise UserError("The endpoint's URL must look like http://localhost:8000/v1.")


def spell(name: str) -> str:
    return "--" + name.replace("_", "-")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = re.sub(r"(?<=://)\S*[@?#]\S*", "...", message)  # a URL may hold a key
        raise UserError(f"{message}. See --help.")


def _argument(field: dataclasses.Field) -> dict[str, Any]:
    kind: Any = field.type
    text = field.metadata["help"].replace("%", "%%")
    if kind is bool:
        return {"action": "store_true", "help": text}
    if field.default not in (None, ()):
        text += f" [{field.default}]"
    options = {"help": text, "choices": field.metadata.get("choices")}
    if typing.get_origin(kind) is tuple:
        options["nargs"] = "+"
    if "bare" in field.metadata:
        options |= {"nargs": "?", "const": field.metadata["bare"]}
    if typing.get_origin(kind) in (tuple, UnionType):
        kind = typing.get_args(kind)[0]
    metavar = None if options["choices"] else {int: "N", float: "X", str: "TEXT"}[kind]
    return options | {"type": kind, "metavar": metavar}


def _check(field: dataclasses.Field, value: Any) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise UserError(f"{spell(field.name)} must be a finite number, not {value}.")
    if field.name.endswith("url") and value is not None:
        check_url(value)
    for name, holds in _BOUNDS.items():
        if value is not None and name in field.metadata and not holds(value, field.metadata[name]):
            bound = f"{name.replace('_', ' ')} {field.metadata[name]}"
            raise UserError(f"{spell(field.name)} must be {bound}, not {value}.")
