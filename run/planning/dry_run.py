"""--dry-run: what a run would do and need, with no weights loaded and nothing written."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import cli
import model
from cli import UserError, flag, spell
from data.files.reading import DataSettings
from data.settings import TaskSettings
from data.task import Example
from model import ranks
from run import tasks
from run.planning import memory
from run.planning.memory import GIB, Machine, Plan
from run.run import RunSettings

_Values = dict[str, Any]  # by the name of a flag
_BYTES_A_TOKEN, _TEMPLATE_TOKENS = 3, 96  # cautious, as no tokenizer is loaded


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Planning."""

    dry_run: bool = flag(False, "print the run's settings, rows, memory and disk; load no weights")
    gpu_memory: float | None = flag(None, "dry run: plan for GPUs of this many GiB", above=0)
    gpus: int | None = flag(None, "dry run: plan for this many GPUs", at_least=1, at_most=65536)

    def __post_init__(self) -> None:
        if (self.gpu_memory or self.gpus) and not self.dry_run:
            raise UserError(
                "--gpu-memory and --gpus only plan, so add --dry-run or leave them out."
            )


def machine(settings: Settings, given: _Values) -> Machine:
    """The one to plan for. A GPU that is not here is taken to have bf16 and, unless told, 80 GB."""
    is_elsewhere = given.get("device") == "cuda" and not torch.cuda.is_available()
    if not (settings.gpu_memory or settings.gpus or is_elsewhere):
        return memory.here(cli.build(model.Compute, given))
    if given.get("device") in ("cpu", "mps"):
        raise UserError("--gpu-memory and --gpus plan for CUDA GPUs. Leave --device out.")
    present = memory.of_device("cuda") if torch.cuda.is_available() else 79 * GIB
    room = settings.gpu_memory * GIB if settings.gpu_memory else present
    dtype = torch.float32 if given.get("dtype") == "float32" else torch.bfloat16
    return Machine("cuda", dtype, settings.gpus or ranks.count(), room)


def report(script: str, values: _Values, defaults: _Values, machine: Machine) -> str:
    plan, rows = cli.build(Plan, values), _rows(script, values)
    changed = {
        n: v for n, v in values.items() if v != defaults[n] and n not in cli.defaults(Settings)
    }
    lines = ["", "Settings that differ from the defaults in --help:"]
    lines += [f"  {_as_flag(name, value)}" for name, value in changed.items()]

    longest = None
    if rows is None:
        lines += ["", "Rows: no --data is given, so prompts count as --max-prompt-tokens long."]
    else:
        train, held_out = rows
        steps = values["steps"]
        steps = math.ceil(3 * len(train) / plan.prompts) if steps is None else steps
        lines += ["", f"Rows: {len(train):,} to train on and {len(held_out):,} held out."]
        if not plan.eval_only:
            lines[-1] += f" {steps:,} steps of {plan.prompts} x {plan.group_size} replies."
        longest = max(map(_prompt_tokens, [*train, *held_out]), default=None)

    is_remote = bool(values.get("model_url"))
    needs = {} if is_remote else memory.needed(plan, machine, longest)
    disk, place = memory.on_disk(plan), "GPU" if machine.device == "cuda" else "rank"
    lines += _table(f"Memory on each {place}, in GiB:", needs) + _table("Disk, in GiB:", disk)
    fits = sum(needs.values()) <= machine.room
    verdict = "It fits" if fits else "It does not fit"
    lines += ["", f"{verdict} in {machine.ranks} x {machine.room / GIB:.1f} GiB."]
    if not fits:
        adapters = "" if plan.lora_rank or plan.eval_only else "--lora-rank 16, "
        lines[-1] += f" Try {adapters}smaller models, fewer --batch-tokens or more GPUs."
    summary = {
        "memory_gib": round(sum(needs.values()) / GIB, 2),
        "disk_gib": round(sum(disk.values()) / GIB, 2),
        "fits": fits,
    }
    return "\n".join([*lines, json.dumps(summary)])


def _rows(script: str, values: _Values) -> tuple[Sequence[Example], Sequence[Example]] | None:
    """Training and held-out rows. A plan can be made before there is a file."""
    files = cli.build(DataSettings, values)
    has_files = bool(files.data or files.eval_data)
    if script == "recrit":
        if not has_files and values["preset"] != "toy":
            return None
        train, sets = tasks.recrit_questions(cli.build(RunSettings, values), files, True)
        return train, [example for rows in sets.values() for example in rows]
    options, needs_references = cli.build(TaskSettings, values), values["reward"] != "function"
    try:
        task = tasks.ral_task(values["task"], values["digits"], files, options, needs_references)
    except UserError as error:
        if has_files or "--data" not in str(error):
            raise
        return None
    return task.train, task.held_out


def _prompt_tokens(example: Example) -> int:
    texts = [example.question, *(text for _, text in example.context)]
    return (
        sum(len(text.encode(errors="replace")) for text in texts) // _BYTES_A_TOKEN
        + _TEMPLATE_TOKENS
    )


def _table(title: str, parts: dict[str, float]) -> list[str]:
    rows = {name: size for name, size in parts.items() if size} | {"total": sum(parts.values())}
    return ["", title, *(f"  {size / GIB:8.2f}  {name}" for name, size in rows.items())]


def _as_flag(name: str, value: Any) -> str:
    words = value if isinstance(value, list | tuple) else [] if value is True else [value]
    return " ".join([spell(name), *map(str, words)])
