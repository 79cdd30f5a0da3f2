"""Take up a run from the last checkpoint, unless that would lose something that it has."""

import math
from pathlib import Path
from typing import Any

from torch import Tensor

from cli import UserError
from model import ranks
from run import checkpoint, config, folder, logs


def refuse_if_ahead(run: Path) -> None:
    """Going on from the last checkpoint must not replace what came after it."""
    saved, logged = checkpoint.last_step(run / "checkpoints"), logs.last_step(run)
    settings, model = config.settings(run), run / "model"
    if settings.get("eval_only") and logged is not None:
        raise UserError(f"{run} is a finished evaluation. For another, leave out --resume.")
    has = f"the last checkpoint is of step {saved}" if saved else "the run has no checkpoint"
    if model.exists() and _step_of(model, settings.get("steps"), saved, logged) > saved:
        redo = f", or move model/ away to go on from step {saved}" * bool(saved)
        raise UserError(
            f"resuming would replace the trained {model}, as {has}. Restore checkpoints/, or start "
            f"a new run with --model {model}{redo}."
        )
    if not saved and 0 < settings.get("save_every", 0) < (logged or 0):
        raise UserError(
            f"{run} reached step {logged}, but {has}. Restore checkpoints/, or start a new run."
        )


def _step_of(model: Path, steps: int | None, saved: int, logged: int | None) -> float:
    if "step" in (origin := folder.origin(model)):
        return origin["step"]
    if logged is None:
        return saved or math.inf
    # A model of the first release does not say. If the run finished, it is of the last step.
    return logged if not saved or steps in (logged, None) else saved


def restore(run: Path, tensors: dict[str, Tensor], values: dict[str, Any]) -> dict[str, Any]:
    """Fill the tensors from the last checkpoint, and return its state; with none, {}.

    A changed setting may call for a copy of a model that the checkpoint lacks, or for one fewer.
    """
    if not (path := checkpoint.latest(run / "checkpoints")):
        return {}
    with checkpoint.opened(path) as (state, pieces):
        if _trains_judge(pieces) and not _trains_judge(tensors):
            changed = config.changes(run, values)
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
        checkpoint.fill(wanted, pieces)
    for note in sorted(notes):
        ranks.say(note)
    return state


def _trains_judge(names: dict[str, Any]) -> bool:
    return any(name.startswith("judge/") and name.endswith(":exp_avg") for name in names)
