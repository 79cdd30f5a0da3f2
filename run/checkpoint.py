"""Checkpoints that are whole or absent, hold no pickle, and load on any number of ranks.

A checkpoint is a folder with `state.json` and a safetensors file from each rank. FSDP cuts every
tensor along its first axis, so a tensor is its pieces joined in rank order.
"""

import contextlib
import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from cli import UserError
from model import ranks
from run import disk


def by_step(folder: Path) -> dict[int, Path]:
    """Oldest first. An archive or a copy beside them is the user's, to be left alone."""
    found = (path for path in folder.glob("step-*") if re.fullmatch("step-[0-9]{8,}", path.name))
    return dict(sorted((int(path.name[5:]), path) for path in found if path.is_dir()))


def latest(folder: Path) -> Path | None:
    return next(reversed(by_step(folder).values()), None)


def last_step(folder: Path) -> int:
    return max(by_step(folder), default=0)


def save(
    folder: Path, step: int, tensors: dict[str, Tensor], state: dict[str, Any], keep: int
) -> None:
    """Write under another name and rename when all is on disk. Only then prune the old ones."""
    partial, is_first = folder / "partial", ranks.rank() == 0
    if is_first:
        shutil.rmtree(partial, ignore_errors=True)
    ranks.barrier()
    mine = {
        name: ranks.local_part(t).cpu()
        for name, t in tensors.items()
        if is_first or ranks.is_sharded(t)
    }
    piece = piece_of(partial, ranks.rank())
    with _all_or_none(partial):
        partial.mkdir(parents=True, exist_ok=True)
        save_file(mine, piece)
        disk.flush(piece)
        checksum = disk.checksum(piece)
    checksums = ranks.gather(checksum)
    with _all_or_none(partial):
        if is_first:
            _write_state(partial, state | {"ranks": ranks.count(), "sha256": checksums})
            if (whole := folder / f"step-{step:08}").exists():  # step 0's, earlier in a warm start
                whole.rename(partial / "earlier")
            partial.rename(whole)
            shutil.rmtree(whole / "earlier", ignore_errors=True)
    for old in list(by_step(folder).values())[:-keep] if is_first else ():
        if not old.is_symlink():
            shutil.rmtree(old.rename(partial))  # renamed first: no half-deleted one keeps its name
    ranks.barrier()


def amend(path: Path, state: dict[str, Any]) -> None:
    """Replace what a checkpoint holds besides tensors."""
    _write_state(path, read_state(path) | state)


@contextlib.contextmanager
def _all_or_none(partial: Path) -> Iterator[None]:
    failure = None
    try:
        yield
    except (OSError, SafetensorError) as error:
        failure = str(error)
    if failure := next(filter(None, ranks.gather(failure)), None):
        shutil.rmtree(partial, ignore_errors=True)
        raise UserError(
            f"cannot write a checkpoint in {partial.parent}: {failure}. Earlier ones are intact: "
            "make room, then --resume."
        )


def _write_state(path: Path, state: dict[str, Any]) -> None:
    state = json.loads(json.dumps(state))  # as it will be read
    disk.write_whole(path / "state.json", json.dumps(state | {"state_sha256": _digest(state)}))


def read_state(path: Path) -> dict[str, Any]:
    try:
        state = dict(json.loads((path / "state.json").read_bytes()))
    except (ValueError, TypeError):
        raise ValueError("state.json is not readable") from None
    if state.pop("state_sha256", None) not in (None, _digest(state)):
        raise ValueError("state.json does not match its checksum")
    return state


def _digest(state: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()


def piece_of(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.safetensors"
