"""Have a saved model answer, under the settings of the run that made it."""

import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cli
import model
import sampler
from data.task import Example
from run import config, logs
from run.run import keep_fitting, prompt_room
from run.wording import Attempt, Wording
from sampler import SamplerSettings

Values = dict[str, Any]  # by the name of a flag
_OF_THE_MACHINE = {*cli.defaults(model.Compute), "cache_tokens", "no_graphs"}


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


def answer(
    writer: model.Model, wording: Wording, examples: Sequence[Example], values: Values
) -> list[Attempt]:
    sampling = cli.build(SamplerSettings, values)
    prompts = [wording.prompt(example) for example in examples]
    longest = max(map(len, prompts)) + sampling.max_new_tokens
    engine = sampler.for_chat(
        writer.lm, wording.chat, sampling, writer.compute, longest, min(len(prompts), 128)
    )
    seeds = [(values.get("seed", 0), index) for index in range(len(prompts))]
    return list(map(wording.read, examples, engine.generate(prompts, seeds)))


def fitting(examples: Sequence[Example], wording: Wording, values: Values) -> list[Example]:
    reply_tokens = cli.build(SamplerSettings, values).max_new_tokens
    room, why = prompt_room(wording.chat.context, wording.chat.context, reply_tokens)
    return keep_fitting(examples, lambda example: wording.fits(example, room), "prompts", why)
