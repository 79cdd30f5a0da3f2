"""Where a run's settings come from: flags, over a resumed run's, over a preset, over defaults."""

import logging
import typing
from collections.abc import Sequence
from typing import Any, TypeVar

import transformers

import cli
import model
from cli import UserError
from model import freezing, ranks, toy
from model.encoder import is_encoder
from run import advice, config, presets, tasks
from run.planning import dry_run, memory, shapes
from run.planning.memory import GIB, Machine
from run.run import Run

_Values = dict[str, Any]  # by the name of a flag
_Flags = TypeVar("_Flags")


def start(
    script: str, argv: Sequence[str] | None, description: str | None, kind: type[_Flags]
) -> tuple[_Flags, Run]:
    """The flags and the run. `kind` has a field for each of the script's groups of settings.

    --dry-run prints and exits here, as --help does.
    """
    groups = typing.get_type_hints(kind).values()
    defaults = cli.defaults(*groups, dry_run.Settings)
    typed = cli.parse(argv, description, *groups, dry_run.Settings)
    if typed.get("model_url"):  # a server's model can only be tested
        typed = {"preset": "toy"} | typed | {"eval_only": True}
    given, planning = config.given(script, typed, defaults), cli.build(dry_run.Settings, typed)
    _show_notes()
    if given.get("show_data"):
        values = presets.under(script, given.get("preset") or "paper", given, defaults)
    else:
        machine = dry_run.machine(planning, given) if planning.dry_run else _join(given)
        with ranks.planning_for(machine.ranks):
            preset, why = presets.choose(script, given, defaults, machine)
            values = presets.under(script, preset, given, defaults)
        _announce(values, why, machine)
        for warning in advice.warnings(values, typed, machine.device):
            ranks.say(warning)
        if planning.dry_run:
            for group in set(groups) - {model.Compute}:
                cli.build(group, values)  # refuses what the run would
            ranks.say(dry_run.report(script, values, defaults, machine))
            raise SystemExit(0)
        if values["model"] in model.TOYS and machine.device == "cpu" and not given.get("model_url"):
            toy.use_one_thread()
    flags, run = kind(*(cli.build(group, values) for group in groups)), Run(script, values)
    run.given = frozenset(given)
    return flags, run


def check_models(plan: memory.Plan, compute: model.Compute) -> None:
    """Refuse a model or a size that cannot work, before any weights are downloaded."""
    if is_encoder(shapes.config_of(plan.model)):
        raise UserError(f"{plan.model} is an encoder, which cannot write. Name another --model.")
    machine = memory.here(compute)
    if (needed := sum(memory.held(plan, machine).values())) > machine.room:
        adapters = "" if plan.lora_rank or plan.eval_only else "--lora-rank 16, "
        raise UserError(
            f"the weights and optimizer state alone need {needed / GIB:.0f} GiB on each rank, and "
            f"each has {machine.room / GIB:.0f} GiB. Use {adapters}smaller models, or more GPUs "
            "under torchrun. --dry-run shows what fits."
        )


def _join(given: _Values) -> Machine:
    compute = cli.build(model.Compute, given)
    ranks.start(compute.device)
    machine = memory.here(compute)
    return machine._replace(room=min(ranks.gather(machine.room)))  # all must choose alike


def _announce(values: _Values, why: str, machine: Machine) -> None:
    if values["temperature"] == 0 and not values["eval_only"]:
        raise UserError("--temperature 0 is only for --eval-only: a greedy group is always tied.")
    if values.get("model_url"):
        if values["model"] == "toy":
            raise UserError("--model-url needs --model: the name by which the endpoint knows it.")
        ranks.say(f"Model {values['model']} at {values['model_url']}.")
        return
    is_frozen, dtype = values["lora_rank"] or values["eval_only"], str(machine.dtype).split(".")[1]
    world = f"{machine.ranks} rank" + "s" * (machine.ranks > 1)
    adapters = f", with adapters of rank {values['lora_rank']}"
    ranks.say(
        f"Preset {values['preset']}, {why}. Model {values['model']} on {machine.device} in "
        f"{dtype}, {world}{adapters if values['lora_rank'] and not values['eval_only'] else ''}."
    )
    if values["preset"] == "toy" and values.get("task", "multiply") != "multiply":
        ranks.say(tasks.RAL_TASKS[values["task"]].TOY_NOTE)
    if freezing.product_dtype(machine.dtype, machine.device) != machine.dtype and not is_frozen:
        ranks.say("warning: this CPU lacks bfloat16, so --dtype float32 is many times faster.")


def _show_notes() -> None:
    """The readers' counts go to stderr, once. The libraries' chatter goes nowhere."""
    notes = logging.getLogger("ral_recrit")
    notes.handlers = [logging.StreamHandler() if ranks.rank() == 0 else logging.NullHandler()]
    notes.setLevel(logging.INFO)
    notes.propagate = False
    transformers.logging.disable_progress_bar()
