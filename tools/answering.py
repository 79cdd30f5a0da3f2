"""Have a saved model answer, under the settings of the run that made it."""

import itertools
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cli
import model
import ral
from cli import UserError
from data.task import Task
from run import checkpoint, config, fitting, logs
from run.folder import origin

Values = dict[str, Any]  # by the name of a flag
_OF_THE_MACHINE = {*cli.defaults(model.Compute), "cache_tokens", "no_graphs"}
_AT_ONCE = 128


def split_arguments(argv: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """(the words before the first flag, the rest)."""
    argv = sys.argv[1:] if argv is None else argv
    words = list(itertools.takewhile(lambda word: not word.startswith("--") and word != "-h", argv))
    return words, list(argv[len(words) :])


def is_run(folder: Path) -> bool:
    return (folder / logs.METRICS).is_file()


def run_of(name: str) -> Path | None:
    """The run that `name` is, or whose best/ or model/ it is."""
    return next(
        (f for f in (Path(name), Path(name).parent) if is_run(f) and Path(name).exists()), None
    )


def settings_of(run: Path | None) -> Values:
    saved = config.settings(run) if run else {}
    return {name: value for name, value in saved.items() if name not in _OF_THE_MACHINE}


def model_of(folder: Path) -> Path:
    """A run's latest model that transformers loads."""
    if logs.config(folder).get("settings", {}).get("eval_only"):
        raise UserError(f"{folder} only evaluated a model, and holds none. Name the model itself.")
    found = [path for path in (folder / "model", *folder.glob("model-step-*")) if path.is_dir()]
    export = f"ral-recrit export {folder} (in a checkout, python -m tools export)"
    if not found:
        best = f", or name {folder / 'best'}" * (folder / "best").is_dir()
        raise UserError(f"{folder} has no model yet. Make one with {export}{best}.")
    saved = checkpoint.last_step(folder / "checkpoints")
    steps = {path: origin(path).get("step", saved) for path in found}
    latest = max(steps, key=steps.__getitem__)
    if steps[latest] < saved:
        raise UserError(
            f"{folder} is at step {saved}, and its model is of step {steps[latest]}. Name {latest} "
            f"to use that, or make the new one with {export}."
        )
    return latest


def answer(
    name: str, task: Task, values: Values, may_drop: bool = False
) -> tuple[ral.Generator, list[ral.Attempt]]:
    """A reply to each of the task's held-out rows. One that is too long is refused, or dropped."""
    settings = cli.build(ral.Settings, values | {"model": name, "eval_only": True})
    chat = model.load_chat(name, think=not settings.no_think)
    if not (chat.think and chat.think_end_id is not None):
        settings.max_thinking_tokens = 0  # the run's cap, for a model that may be another
    settings.max_prompt_tokens, ending = chat.context, ral.instruction(task, settings)
    if may_drop:
        room, why = fitting.prompt_room(settings, chat)
        asked = replace(task, train=[])
        task = fitting.keep(asked, lambda e: chat.fits(e.question + ending, room, e.context), why)
    prompts = (chat.prompt(row.question + ending, context=row.context) for row in task.held_out)
    settings.max_prompt_tokens = max(map(len, prompts))
    settings.prompts, settings.group_size = min(len(task.held_out), _AT_ONCE), 1
    writer = ral.Generator(settings, task, chat)
    return writer, writer.attempt([(e, (settings.seed, n)) for n, e in enumerate(task.held_out)])
