"""Read a checkpoint's tensors, whatever the number of ranks that wrote it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cli import UserError
from model import ranks
from run import checkpoint, config, disk

Pieces = dict[str, list[Tensor]]  # by name, in rank order; mapped from the files, not yet read


def restore(run: Path, tensors: dict[str, Tensor], settings: Any) -> dict[str, Any]:
    """Fill the tensors from the last checkpoint, and return its state; with none, {}.

    A changed setting may call for a copy of a model that the checkpoint lacks, or for one fewer.
    """
    if not (path := checkpoint.latest(run / "checkpoints")):
        return {}
    with opened(path) as (state, pieces):
        if _trains_judge(pieces) and not _trains_judge(tensors):
            changed = config.changes(run, settings)
            cause = " and ".join(name for name in ("--reward", "--supervised") if name in changed)
            raise UserError(
                f"{run} has trained a judge, which would be lost with this {cause or 'command'}. "
                "Resume as it was, or start a new run from its model: ral-recrit export makes one."
            )
        wanted, notes, had_judge = dict(tensors), set(), _trains_judge(pieces)
        for name in [name for name in tensors if name not in pieces]:
            if name.startswith("judge/") and not had_judge:
                del wanted[name]
                notes.add("The run had no judge that learns, so one starts here.")
            elif name.endswith(":reference"):
                del wanted[name]
                notes.add("The KL term is measured from the model as it was loaded.")
            elif name.endswith(":average"):
                pieces[name] = pieces.get(name.removesuffix(":average"), [])
                notes.add("The judge's average starts from the judge as it is.")
        fill(wanted, pieces)
    for note in sorted(notes):
        ranks.say(note)
    return state


def _trains_judge(names: dict[str, Any]) -> bool:
    return any(name.startswith("judge/") and name.endswith(":exp_avg") for name in names)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[dict[str, Any], Pieces]]:
    """The state and the tensors, once the ranks between them have checked every file."""
    pieces: Pieces = {}
    with contextlib.ExitStack() as stack:
        damage = None
        try:
            state = checkpoint.read_state(path)
            for rank, checksum in ranks.share(list(enumerate(state.get("sha256", ())))):
                if disk.checksum(checkpoint.piece_of(path, rank)) != checksum:
                    raise ValueError(
                        f"{checkpoint.piece_of(path, rank).name} does not match its checksum"
                    )
            for rank in range(state["ranks"]):
                file = stack.enter_context(safe_open(checkpoint.piece_of(path, rank), "pt"))
                for name in file.keys():  # noqa: SIM118 (it is not a dict)
                    pieces.setdefault(name, []).append(file.get_tensor(name))
        except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
            damage = str(error)
        if damage := next(filter(None, ranks.gather(damage)), None):
            others = [
                other
                for other in checkpoint.by_step(path.parent).values()
                if other.name != path.name
            ]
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
        rows_each, rest = -(-len(tensor) // ranks.count()), ranks.local_part(tensor)
        skip = ranks.rank() * rows_each if ranks.is_sharded(tensor) else 0
        for part in parts:
            wanted = part[skip : skip + len(rest)]
            rest[: len(wanted)] = wanted
            skip, rest = max(0, skip - len(part)), rest[len(wanted) :]
