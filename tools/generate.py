"""Answer with a run's last model, asked as in training: the same instruction, system prompt and
thinking. If the run's verdict is "worse", RUN/best answers. Name RUN/best or RUN/model to choose.

It gives its likeliest answer. It samples as in training if there are several --samples, if the
prompts are all alike, or if a flag of sampling is given.

    ral-recrit generate RUN "A prompt"           prints the answer
    ral-recrit generate RUN --samples 5          for a run that had one fixed prompt
    ral-recrit generate RUN --data prompts.txt   prints a JSON line for each answer
"""

import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import model
import ral
from data.task import ANSWER_INSTRUCTION, BRIEF_INSTRUCTION, Example, Task
from model import UserError, flag
from run import Values
from run import flags as run_flags
from sampler import SamplerSettings
from tools import answering, display, tasks
from tools.files.settings import DataSettings
from tools.files.split import with_system
from tools.ral_settings import Settings
from tools.runs import logs, report


@dataclass(frozen=True, kw_only=True)
class _Settings:
    """What to answer."""

    prompt: str | None = flag(None, "the question; for an nih run, a grant's title")
    samples: int = flag(1, "answers to each prompt", at_least=1)
    seed: int = flag(0, "of the sampling", at_least=0)
    json: bool = flag(False, "print JSON lines, with the whole reply, for one prompt too")


def main(argv: Sequence[str] | None = None) -> None:
    words, flags = answering.split_arguments(argv)
    given = run_flags.read(flags, __doc__, _Settings, DataSettings, SamplerSettings, model.Compute)
    if not 1 <= len(words) <= 2 - ("prompt" in given):
        raise UserError('name a run first, then at most one "prompt in quotes". See --help.')
    given |= {"prompt": words[1]} if words[1:] else {}
    run = answering.run_of(words[0]) or Path(words[0])
    is_ral = logs.config(run)["script"] != "recrit"
    saved = answering.settings_of(run)
    values = saved | {"seed": 0} | given
    settings = run_flags.create(_Settings, given)
    trained = run_flags.create(Settings, saved)
    # ReCrit asks for an answer block with thinking on or off.
    ending = BRIEF_INSTRUCTION if trained.brief else ANSWER_INSTRUCTION
    task = tasks.without_rows(trained) if is_ral else Task([], [], untagged_instruction=ending)
    examples = _examples(trained, given)

    name = words[0]
    if answering.is_run(Path(name)):
        name = str(run / "best" if report.best_is_better(run) else answering.model_of(run))
    if not _calls_for_sampling(run, examples, given):
        values["temperature"] = 0.0
    how = f"at temperature {values['temperature']:g}" if values["temperature"] else "greedily"
    print(f"Answering with {name}{report.step_of(Path(name))}, {how}.", file=sys.stderr)
    repeated = [example for example in examples for _ in range(settings.samples)]
    _, completions = answering.answer(name, replace(task, held_out=repeated), values)
    for completion in completions:
        _print(completion, as_json=settings.json or "data" in given)


def _calls_for_sampling(run: Path, examples: Sequence[Example], given: Values) -> bool:
    if given.keys() & {"temperature", "top_k", "top_p", "seed"} or given.get("samples", 1) > 1:
        return True
    held_out = next(iter(logs.evaluations(run).values()), [])
    prompts = [(e.context, e.question) for e in examples], [row["question"] for row in held_out]
    return any(len(each) > 1 and len(set(each)) == 1 for each in prompts)


def _examples(trained: Settings, given: Values) -> list[Example]:
    system = given.get("system", trained.system)
    if "data" in given and "prompt" in given:
        raise UserError("give a prompt or --data, not both.")
    if "data" in given:
        files = run_flags.create(Settings, given | {"system": system, "reward": "function"})
        numbers = itertools.count()  # as no two rows are the same, repeats stay
        rows = tasks.module("custom").examples(files, lambda _: str(next(numbers))).in_order()
    else:
        rows = [with_system(Example(given.get("prompt", trained.prompt) or "", ""), system)]
        if not rows[0].question.strip() and trained.task != "biomed":  # which has its own
            raise UserError('give a "prompt in quotes", or a file of prompts with --data.')
    ask = getattr(tasks.module(trained.task), "ask", lambda prompt, _: prompt)
    return [replace(row, question=ask(row.question, trained.first_sentences)) for row in rows]


def _print(completion: ral.Completion, as_json: bool) -> None:
    if as_json:
        row = {"question": completion.example.question, "answer": completion.answer}
        display.print_json(row | {"reply": completion.text})
        return
    if completion.answer is None:
        is_cut_off = not completion.sample.stopped
        why = "was cut off: raise --max-new-tokens" if is_cut_off else "holds no answer"
        print(f"This reply {why}.", file=sys.stderr)
    lines = (completion.answer or completion.text).expandtabs(4).split("\n")
    print("\n".join(display.HARMFUL.sub("\ufffd", line) for line in lines))
