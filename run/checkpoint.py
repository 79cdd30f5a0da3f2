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

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from cli import UserError
from model import ranks
from run import disk

Pieces = dict[str, list[Tensor]]  # by name, in rank order; mapped from the files, not yet read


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
        name: _local(t).cpu() for name, t in tensors.items() if is_first or isinstance(t, DTensor)
    }
    piece = _piece(partial, ranks.rank())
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
    _write_state(path, _read_state(path) | state)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[dict[str, Any], Pieces]]:
    """The state and the tensors, once the ranks between them have checked every file."""
    pieces: Pieces = {}
    with contextlib.ExitStack() as stack:
        damage = None
        try:
            state = _read_state(path)
            for rank, checksum in ranks.share(list(enumerate(state.get("sha256", ())))):
                if disk.checksum(_piece(path, rank)) != checksum:
                    raise ValueError(f"{_piece(path, rank).name} does not match its checksum")
            for rank in range(state["ranks"]):
                file = stack.enter_context(safe_open(_piece(path, rank), "pt"))
                for name in file.keys():  # noqa: SIM118 (it is not a dict)
                    pieces.setdefault(name, []).append(file.get_tensor(name))
        except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
            damage = str(error)
        if damage := next(filter(None, ranks.gather(damage)), None):
            others = [other for other in by_step(path.parent).values() if other.name != path.name]
            remedy = f", or move it away to use {others[-1].name}" if others else ""
            raise UserError(f"{path} is damaged: {damage}. Restore it from a copy{remedy}.")
        if "sha256" not in state:
            ranks.say(f"{path} has no checksums, so damage inside its tensors would not show.")
        yield state, pieces


@torch.no_grad()
def fill(tensors: dict[str, Tensor], pieces: Pieces) -> None:
    """Fill the tensors in place, each rank reading only its own rows."""
    for name, tensor in tensors.items():
        parts = pieces.get(name, [])
        shape = (sum(map(len, parts)), *parts[0].shape[1:]) if parts and parts[0].ndim else ()
        if not parts or shape != tensor.shape:
            held = f"has the shape {shape} there" if parts else "is not in it"
            raise UserError(
                f"the checkpoint is of another model: {name}, of shape {tuple(tensor.shape)}, "
                f"{held}. Name the model that the run began with."
            )
        if tensor.ndim == 0:
            tensor.copy_(parts[0])
            continue
        rows_each, rest = -(-len(tensor) // ranks.count()), _local(tensor)
        skip = ranks.rank() * rows_each if isinstance(tensor, DTensor) else 0
        for part in parts:
            wanted = part[skip : skip + len(rest)]
            rest[: len(wanted)] = wanted
            skip, rest = max(0, skip - len(part)), rest[len(wanted) :]


def load(path: Path, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Fill the tensors in place, and return the state."""
    with opened(path) as (state, pieces):
        fill(tensors, pieces)
    return state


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


def _read_state(path: Path) -> dict[str, Any]:
    try:
        state = dict(json.loads((path / "state.json").read_bytes()))
    except (ValueError, TypeError):
        raise ValueError("state.json is not readable") from None
    if state.pop("state_sha256", None) not in (None, _digest(state)):
        raise ValueError("state.json does not match its checksum")
    return state


def _digest(state: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()


def _local(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _piece(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.safetensors"
