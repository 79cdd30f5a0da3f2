"""Read a run's folder, whether the run is finished, was killed or is still writing."""

import itertools
from collections.abc import Collection
from pathlib import Path
from typing import Any

from model import UserError
from run.folder import METRICS, SAMPLES, read_rows
from run.folder import read_config as config

__all__ = ["METRICS", "SAMPLES", "config", "read_rows"]

Rows = list[dict[str, Any]]


def metrics(folder: Path) -> Rows:
    return list(read_rows(folder / METRICS))


def evaluations(folder: Path, steps: Collection[int] = ()) -> dict[int, Rows]:
    """Held-out samples by step: of these steps or, with none, of the first and the last."""
    kept: dict[int, Rows] = {}
    seen: list[int] = []
    for row in read_rows(folder / SAMPLES):
        if row.get("split") != "eval":
            continue
        if row["step"] not in seen:
            if not steps and len(seen) > 1:
                del kept[seen[-1]]  # a long run's samples need not all be in memory
            seen.append(row["step"])
        if not steps or row["step"] in steps:
            kept.setdefault(row["step"], []).append(row)
    if missing := sorted(set(steps) - set(seen)):
        raise UserError(f"{folder} has no evaluation at step {missing[0]}. Its steps are {seen}.")
    return kept


def warm_start_evaluation(folder: Path) -> Rows:
    """The held-out samples from where the warm start ended, if the run had one."""
    return first_evaluation(folder, "eval/warm_start")


def first_evaluation(folder: Path, split: str = "eval") -> Rows:
    at_start = itertools.takewhile(lambda row: row["step"] == 0, read_rows(folder / SAMPLES))
    return [row for row in at_start if row.get("split") == split]


def ral_evaluations(folder: Path, steps: Collection[int] = ()) -> dict[int, Rows]:
    if config(folder)["script"] != "ral":
        raise UserError(f"{folder} is not a RAL run, and has no writing to set against references.")
    if not (found := evaluations(folder, steps)):
        raise UserError(f"{folder} has no held-out answers yet. Wait for its first evaluation.")
    return found
