"""Score any text with a RAL run's trained judge.

    ral-recrit score RUN "An answer" "Another" --prompt "Its prompt"

It prints the probability that the judge takes each for a reference, and its log-odds with their
terms. The judge knows only how this run's last answers differed from the references.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import judge
import model
import ral
from data import Example
from model import UserError, flag
from run import flags as run_flags
from tools import answering, display, tasks
from tools.files.split import with_system
from tools.groups import LEGEND
from tools.ral_full import read_prompt
from tools.ral_settings import Settings
from tools.runs import report
from tools.writing.feature_judge import FeatureJudge


@dataclass(frozen=True, kw_only=True)
class _Settings:
    """What to score."""

    prompt: str | None = flag(None, "that the texts answer; not needed if the run had a fixed one")


def main(argv: Sequence[str] | None = None) -> None:
    words, flags = answering.split_arguments(argv)
    given = run_flags.read(flags, __doc__, _Settings, model.Compute)
    if len(words) < 2:
        raise UserError('name a run first, then each "text in quotes". See --help.')
    run, texts = Path(words[0]), words[1:]
    trained = run_flags.create(Settings, answering.settings_of(run))
    if not (run / "judge").is_dir():
        raise UserError(f"{run} has no judge/. A RAL run with a judge saves it when it ends.")
    if trained.judge_head == "likelihood":
        raise UserError("judge/ alone cannot score: a likelihood head also reads its own start.")
    prompt = given.get("prompt", trained.prompt) or ""
    if not prompt.strip() and trained.task != "biomed":  # which has its own
        raise UserError('give the --prompt "in quotes" that the texts answer.')

    task = tasks.without_rows(trained)
    ask = getattr(tasks.module(trained.task), "ask", lambda prompt, _: prompt)
    example = with_system(Example(ask(prompt, trained.first_sentences), ""), trained.system)
    rows = [ral.as_judged(task, example, task.parse(text, True) or text) for text in texts]
    compute = run_flags.create(model.Compute, given)
    scorer = judge.load_judge(str(run / "judge"), trained, compute, rows, frozen=True)
    if trained.judge_prompt:
        scorer.prompt = read_prompt(trained.judge_prompt)
    if not all(scorer.fits(*row) for row in rows):
        raise UserError("a text and its prompt pass the judge's context. Shorten them.")

    terms = scorer.terms(rows) if isinstance(scorer, FeatureJudge) else [{} for _ in rows]
    cells = [["probability", "log-odds", *terms[0], "text"]]
    for text, log_odds, own in zip(texts, scorer.log_odds(rows).tolist(), terms, strict=True):
        probability = (1 + math.tanh(log_odds / 2)) / 2
        signed = (f"{value:+.2f}" for value in (log_odds, *own.values()))
        cells.append([f"{probability:.2f}", *signed, report.shorten(text)])
    print(display.table(cells))
    if terms[0]:
        print(LEGEND)
