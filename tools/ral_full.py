"""ral.py with all of its flags: your own data, tasks and rewards, writing, and the baselines.

It builds a richer task, judge and run, and gives them to the same `ral.train`.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import judge
import model
import ral
from data import Task
from grpo import GRPO
from grpo import Settings as PlainSettings
from grpo import preset as plain_preset
from model import UserError, ranks
from run import Values
from run.flags import defaults, derive, fit_to_model
from tools import baselines, command, fitting, tasks
from tools.files.settings import MissingData
from tools.planning import dry_run
from tools.ral_rewards import Rewarder
from tools.ral_settings import Settings
from tools.runs.full import FullRun
from tools.writing import recipe
from tools.writing.judge import EncoderJudge
from tools.writing.measures import FullMeasures


def preset(name: str, given: Values, ranks: int) -> Values:
    """ral.py's for a task with a verifier, and else the recipe for writing."""
    task = given.get("task", "multiply")
    reward = given.get("reward", "function" if given.get("reward_fn") else "judge")
    if name != "paper" and not hasattr(tasks.module(task), "verify"):
        if reward == "function" and not given.get("supervised"):
            return _plain_grpo(name, given, ranks)
        return recipe.preset(name, given | {"reward": reward}) | {"reward": reward}
    local = given | {"judge_model": None} if given.get("judge_url") else given
    values = ral.preset(name, local, ranks)
    if "model" in values:  # not the toy
        values["warm_start_lr"] = {"toy": 1e-4, "paper": 1e-5}.get(name, 2e-4)
    if name == "paper" and task in ("biomed", "nih"):
        values |= model.column(recipe.IN_PAPER, task)
    return values | {"reward": reward}


def _plain_grpo(name: str, given: Values, ranks: int) -> Values:
    """With no judge there is nothing of RAL left, so the run gets grpo.py's defaults."""
    values = defaults(PlainSettings) | {"model": ral.SMOL}
    values |= plain_preset(name, values | given | {"data": True}, ranks)
    return values | {"reward": "function", "embedding_model": "none", "warm_start_lr": 1e-5}


def main(argv: Sequence[str] | None = None) -> None:
    settings, task = _settings_and_task(argv)
    functions = tasks.reward_functions(task, settings)  # a broken one fails before any model loads
    if settings.dry_run:
        dry_run.report(settings, task)
    run = FullRun(settings)
    remote = command.served(settings.judge_url, settings.judge_model, "JUDGE")
    local_judge, task = _judge(task, settings)
    if settings.vary_references:
        task = recipe.with_varied_references(task)
    generator = ral.Generator(settings, task, frozen=settings.eval_only)
    measures = FullMeasures(run, generator, local_judge, settings, functions)
    run.watchers.append(measures.warn)
    if settings.eval_only:
        with run.open(task, {}):
            measures.evaluate()
        return run.finish_evaluation()

    if settings.warm_start and settings.beta:
        # The reference model is overwritten after the warm start, so it must own its weights.
        reference = model.load(settings.model, settings)
        grpo = GRPO(
            generator.model, settings, temperature=settings.temperature, reference=reference
        )
    else:
        grpo = GRPO.of(generator.model, settings)
    judges = {"judge": local_judge} if local_judge else {}
    learners = {"generator/": grpo} | {f"{name}/": each for name, each in judges.items()}
    with run.open(task, learners, *judges.values()):  # this may resume
        if settings.warm_start and run.step == 0:
            if not run.is_after_warm_start:
                run.evaluate_and_save(measures.evaluate)
            baselines.warm_start(run, generator, grpo, settings)
        if settings.supervised:
            baselines.train_on_references(run, generator, grpo, measures.evaluate)
        else:
            scorer: Any = local_judge or baselines.FixedJudge(run, remote)
            rewarder = Rewarder(run, task, settings, functions, grpo, scorer)
            ral.train(run, generator, grpo, scorer, measures, rewarder)
    return run.finish(generator.model, generator.chat, **judges)


def _settings_and_task(argv: Sequence[str] | None) -> tuple[Settings, Task]:
    """Both fitted to the model. --help and --show-data end here."""
    settings = command.parse(Settings, preset, argv, ral.__doc__)
    if settings.show_data:
        command.show(tasks.files(settings).in_order())
    note = getattr(tasks.module(settings.task), "NOTE", None)
    if note and settings.preset == "toy" and "model" not in settings.given:
        ranks.say(note)
    if settings.supervised:
        settings = derive(settings, "With --supervised", lr=settings.warm_start_lr, warm_start=0)
    settings = fitting.for_testing(settings)
    try:
        task = tasks.load(settings)
    except MissingData:
        if not settings.dry_run:  # a plan can be made before there is a file
            raise
        task = tasks.without_rows(settings)
    if chat := fitting.open_chat(settings):
        settings = fit_to_model(recipe.fitted(settings, task, chat), chat)
        reads_references = settings.supervised or settings.warm_start > 0
        ending, room = ral.instruction(task, settings), settings.max_new_tokens
        task = fitting.rows_that_fit(task, settings, chat, ending, room, reads_references)
    return settings, fitting.evaluated(task, settings)


def _judge(task: Task, settings: Settings) -> tuple[Any, Task]:
    """The judge on this machine, if any, and the task without the rows that are too long for it."""
    if not (name := settings.models.get("judge_model")):
        return None, task
    rows = [ral.as_judged(task, row, row.answer) for row in task.train or task.held_out]
    prompt = read_prompt(settings.judge_prompt) if settings.judge_prompt else judge.PROMPT
    frozen = settings.reward == "frozen" or settings.eval_only
    if settings.judge_head == "features" and not model.is_encoder(model.load_config(name)):
        raise UserError(f"--judge-head features needs a text encoder, and {name} is none.")
    sharded = name != settings.model
    loaded = judge.load_judge(name, settings, settings, rows, frozen=frozen, sharded=sharded)
    if settings.judge_prompt and type(loaded) is not judge.Judge:
        raise UserError("only a language model with --judge-head verdict reads --judge-prompt.")
    if (settings.sameness or settings.misfit) and not isinstance(loaded, EncoderJudge):
        ranks.say("note: --sameness and --misfit need an encoder with --judge-head verdict.")
    if settings.reward == "frozen" and not getattr(loaded.model, "has_judged", True):
        raise UserError(f"{name} has never judged, and pays all alike. Name a RUN/judge.")
    loaded.prompt = prompt
    why = "The judge's context is too short for them: try another --judge-model."
    return loaded, fitting.keep(task, lambda e: loaded.fits(*ral.as_judged(task, e, e.answer)), why)


def read_prompt(file: str) -> str:
    try:
        prompt = Path(file).read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise UserError(f"--judge-prompt {file} cannot be read as UTF-8 text: {error}") from None
    if "{answer}" not in prompt or not set(judge.LABELS) <= set(re.findall(r"\w+", prompt)):
        raise UserError(f"{file} must hold {{answer}}, and ask for R or G, as in: {judge.PROMPT!r}")
    return prompt
