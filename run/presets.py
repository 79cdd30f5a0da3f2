"""What a preset sets, and which one suits the machine."""

from dataclasses import replace
from typing import Any

import torch

import cli
import model
from data import settings
from model.encoder import is_encoder
from run import recrit_presets, tasks
from run.planning import memory, shapes
from run.planning.memory import GIB, Machine, Plan

_Values = dict[str, Any]  # by the name of a flag
_H100_BYTES = 79 * GIB  # what an "80 GB" card has to offer
_SMALL_BYTES = 11 * GIB  # and a "12 GB" one, at the least
_ADAPTER_RATE = 10  # times full training's (Schulman et al., "LoRA Without Regret", 2025)


def under(script: str, preset: str, given: _Values, defaults: _Values) -> _Values:
    """The defaults, over them what the preset sets, and over that the given flags."""
    task = tasks.RAL_TASKS[given.get("task", "multiply")]
    table = task.PRESETS if script == "ral" else recrit_presets.presets(given)
    chosen = table[preset] | ({"min_std": 0.0} if preset == "paper" else {})
    own_questions = given.get("data") or given.get("eval_only") and given.get("eval_data")
    if script == "recrit" and preset == "toy" and own_questions and not given.get("model_url"):
        # The toy can only multiply.
        given = {"model": settings.TOY["model"]} | given
        table = recrit_presets.presets(given)
    if preset == "toy" and given.get("judge_head") == "likelihood":
        chosen = chosen | table.get("likelihood", {})
    names = {given.get("model"), None if given.get("judge_url") else given.get("judge_model")}
    if preset == "toy" and names - {None, *model.TOYS}:
        chosen = chosen | table.get("pretrained", {})
    if script == "ral":
        chosen = settings.adjusted(chosen, given)
    values = defaults | chosen | given | {"preset": preset}
    if given.get("show_data"):
        return values

    # A preset's rates suit its own rank. The user may have added adapters, or taken them away.
    has_adapters = bool(values["lora_rank"])
    change = has_adapters - bool(chosen.get("lora_rank"))
    changes = {"lr": change, "warm_start_lr": change}
    # A toy preset's own judge is trained in full, even beside a generator with adapters.
    judge_change = int(has_adapters) if preset == "toy" else change
    judge = memory.judge_of(cli.build(Plan, values)) if judge_change else None
    if judge and not is_encoder(shapes.config_of(judge)):  # that is always trained in full
        changes["judge_lr"] = judge_change
    for name in changes.keys() & values.keys() - given.keys():
        values[name] = float(f"{values[name] * _ADAPTER_RATE ** changes[name]:.6g}")
    return values


def choose(script: str, given: _Values, defaults: _Values, machine: Machine) -> tuple[str, str]:
    """The preset, and why."""
    if given.get("preset"):
        return given["preset"], "as in the resumed run" if "resume" in given else "as asked"
    if given.get("model") in model.TOYS:
        return "toy", "as the model is the toy"
    if machine.device == "mps":
        return "toy", "as no CUDA GPU is in use; --preset small trains a larger model"
    if machine.device == "cpu":
        paper = under(script, "paper", {"task": given.get("task", "multiply")}, defaults)
        return "toy", f"as no GPU is in use; {_hardware(cli.build(Plan, paper))}"

    def fits(plan: Plan) -> bool:
        return sum(memory.needed(plan, machine).values()) <= machine.room

    plan = cli.build(Plan, under(script, "paper", given, defaults))
    need = sum(memory.needed(plan, machine).values())
    why = f"as paper needs about {need / GIB:.0f} GiB of each GPU's {machine.room / GIB:.0f}"
    preset = "paper" if fits(plan) else "small" if machine.room >= _SMALL_BYTES else "toy"
    if preset == "toy":
        return preset, f"{why}, and small is for 12 GB or more"
    plan = cli.build(Plan, under(script, preset, given, defaults))
    family = plan.model.rpartition("-")[0] + "-"
    others = [name for name in shapes.SHAPES if name.rpartition("-")[0] + "-" == family]
    fitting = [name for name in others if name != plan.model and fits(replace(plan, model=name))]
    return preset, why + (f"; {preset} also fits --model {', '.join(fitting)}" if fitting else "")


def _hardware(paper: Plan) -> str:
    for gpus in (1, 2, 4, 8, 16, 32):
        machine = Machine("cuda", torch.bfloat16, gpus, _H100_BYTES)
        if sum(memory.needed(paper, machine).values()) <= machine.room:
            return f"paper would fit {gpus} x 80 GB"
    return "paper needs GPUs of more than 80 GB"
