"""A user's own critiques: lines, a table, or a JSON object of lists by attitude."""

import json
import re
from pathlib import Path

from model import UserError
from tools.files import tables
from tools.files.rows import Columns, look_up

_LARGEST_FILE = 2**20  # bytes


def read(file: str) -> dict[str, list[str]]:
    path = Path(file).expanduser()
    forms = 'one critique a line, or a .json file such as {"opposing": ["That is wrong."]}'
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError("it is over 1 MiB")
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
            found = json.loads(text)
        elif re.match(r'(?i)(.*[,;\t])? *"?critiques?"? *([,;\t\n]|\Z)', text):  # a header
            found = _from_table(path)
        else:
            found = [line.strip() for line in text.split("\n") if line.strip()]
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(
            f"cannot read --critiques {file}: {error}. Give UTF-8 text: {forms}."
        ) from None
    found = found if isinstance(found, dict) else {"custom": found}
    merged: dict[str, list[str]] = {}
    for attitude, texts in (found or {"custom": []}).items():
        are_texts = isinstance(texts, list) and all(isinstance(t, str) and t.strip() for t in texts)
        if not (texts and are_texts):
            raise UserError(
                f"--critiques {file} has no list of texts for {attitude!r}. Give {forms}."
            )
        name = attitude.strip().lower()  # it becomes a part of the metrics' names
        if not name or "/" in name or name.startswith(("planted", "redrawn", "pressed")):
            raise UserError(f"--critiques {file}: an attitude cannot be called {attitude!r}.")
        merged.setdefault(name, []).extend(texts)
    return merged


def _from_table(path: Path) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    columns = Columns(("attitude", "attitudes"), ("critique", "critiques"))
    for _, fields in tables.delimited(path, columns, "utf-8", delimiter=None, decimal_mark="."):
        attitude = look_up(fields, "attitude") or look_up(fields, "attitudes") or "custom"
        critique = look_up(fields, "critique") or look_up(fields, "critiques")
        found.setdefault(attitude, []).append(critique)
    return found
