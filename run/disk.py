"""Write so that a full disk or a power cut spoils nothing, and see a full disk coming."""

import contextlib
import hashlib
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from cli import UserError


@contextlib.contextmanager
def writing(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # tokenizers reports the system's errors as plain exceptions.
        if isinstance(error, OSError | SafetensorError) or "(os error " in str(error):
            raise UserError(f"cannot write {what}: {error}. {remedy}") from error
        raise


def flush(*paths: Path) -> None:
    for path in filter(Path.is_file, paths):
        with path.open("rb+") as file:
            os.fsync(file)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def unused(path: Path) -> Path:
    """The path or, if that is taken, the first free one of NAME-2, NAME-3 and so on."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(p for p in itertools.chain([path], numbered) if not os.path.lexists(p))


def write_whole(path: Path, text: str) -> None:
    """The file is the old one or the new one, whatever happens."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.write_text(text)
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_room(place: Path, each: int, present: int, to_come: int, keep: int) -> None:
    """Refuse a run whose checkpoints, of `each` bytes, cannot fit."""
    if not to_come:
        return
    free = shutil.disk_usage(place).free
    most = min(present + to_come, max(present, keep) + 1)  # an old one goes once the new is whole
    if (needed := each * (most - present)) > free:
        fewer = ", lower --keep-checkpoints or use --save-every 0" * (most - present > 1)
        raise UserError(
            f"the disk cannot hold the checkpoints: each takes {_size(each)}, there will be {most} "
            f"at once, which needs {_size(needed)} more, and {place} has {_size(free)} free. Make "
            f"room{fewer}, or put the run on another disk."
        )


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"
