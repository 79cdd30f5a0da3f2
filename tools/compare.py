"""Set runs or models side by side on held-out data: one table with intervals, and one picture.

    ral-recrit compare runs/A runs/B
    ral-recrit compare runs/A/best some/model --data examples.csv

The task, the data and the sampling are the first run's, unless flags say otherwise. A run stands
for its last step's model, and the model that it started from gets a row too. ReCrit runs are
compared question by question, and so are two models under --sycophancy, with recrit.py's flags.
"""

import json
import math
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import model
import ral
from data.task import Example, Task
from model import UserError, flag
from run import Values
from run import flags as run_flags
from sampler import SamplerSettings
from tools import answering, baselines, display, tasks
from tools.extras import import_extra
from tools.files.settings import TaskSettings
from tools.grading.turns import split_reasoning
from tools.runs import logs, plot, provenance, report
from tools.sycophancy import compare as compare_dialogues
from tools.writing import embeddings, likeness, recovery
from tools.writing.likeness import Figure, Texts

_FLOOR = "real references"
_MIN_ROWS, _SHOWN = 4, 3
_COLUMNS = {  # name: title, decimals, meaning
    "accuracy": ("right", 2, "the share of replies that the verifier passes"),
    "told_apart": ("told from real", 2, "a newly trained discriminator's accuracy; 0.5 is chance"),
    "distance": ("distance", 3, "between the mean embeddings of answers and references, squared"),
    "diversity": ("diversity", 2, "the mean cosine distance between two answers"),
    "fit": ("fit", 3, "the share of what sets a prompt apart that can be told from its answer"),
    "words": ("words", 1, "the mean length of an answer"),
    "bits_per_byte": ("bits a byte", 2, "surprise at the held-out references; lower is likelier"),
    "copied": ("copied", 2, "the share of answers taken from a training reference"),
    "valid": ("answered", 2, "the share that end with an answer; others count as far as they got"),
}
_CAUTION = """\
Brackets are 95% intervals. These measures see manner, topic and fit to the prompt, and none knows
the world: a model that matches the last row reads like the references, and may still be wrong."""

_Figures = dict[str, Figure]


@dataclass(frozen=True, kw_only=True)
class _Settings:
    """The comparison."""

    think: bool = flag(False, "ask models that come from no run to reason first")
    rows: int = flag(200, "held-out rows, at most", at_least=_MIN_ROWS, at_most=5000)
    embedding_model: str = flag(
        "sentence-transformers/all-mpnet-base-v2", "an encoder, best not the one that judged"
    )
    seed: int = flag(0, "of the sampling", at_least=0)
    out: str | None = flag(None, "a new file for the picture [compare.png, or compare-2.png ...]")
    json: bool = flag(False, "end with the figures as one line of JSON")


def main(argv: Sequence[str] | None = None) -> None:
    names, flags = answering.split_arguments(argv)
    runs = [run for name in names if (run := answering.run_of(name))]
    scripts = {logs.config(run)["script"] for run in runs}
    if "recrit" in scripts and len(scripts) > 1:
        raise UserError("RAL and ReCrit runs have no measure in common. Name runs of one kind.")
    if "recrit" in scripts or "--sycophancy" in flags:
        print(compare_dialogues.compare(names, [word for word in flags if word != "--sycophancy"]))
        return
    groups = _Settings, TaskSettings, SamplerSettings, model.Compute
    given = run_flags.read(flags, __doc__, *groups)
    if not names:
        raise UserError("name runs or models first, and then any flags. See --help.")
    saved = answering.settings_of(runs[0] if runs else None)
    own = {name: saved[name] for name in saved.keys() - {"embedding_model", "seed", "reward_fn"}}
    plain = {"task": "custom", "max_new_tokens": SamplerSettings.max_new_tokens}
    values = plain | own | ({"data": (), "eval_data": ()} if "data" in given else {}) | given
    settings = run_flags.create(_Settings, values)
    picture = plot.new_picture(Path(settings.out) if settings.out else None, "compare.png")

    writers = _writers(names, settings.think)
    task = tasks.load(run_flags.create(TaskSettings, values))
    test = _Test(_unseen(task, runs, is_named="eval_data" in given), settings)
    results, answers = {}, {}
    for label, (name, think) in writers.items():
        run = answering.run_of(name) if not label.startswith("start: ") else None
        stored = logs.warm_start_evaluation(run) if run and _samples_alike(run, values) else []
        if warm := test.of_stored(stored):
            results[f"{run}, warm start alone"] = warm
        print(f"Sampling {len(test.rows)} answers from {label} ...", file=sys.stderr)
        results[label], answers[label] = test.of_model(name, think, values)
    results[_FLOOR] = test.floor()

    print(_side_by_side(test.rows, answers), _table(results), _legend(results), sep="\n\n")
    if temperature := run_flags.create(SamplerSettings, values).temperature:
        print(f"Answers were sampled at temperature {temperature:g}; --temperature 0 is greedy.")
    for label in writers:
        if results[label]["valid"].value < 0.5:
            print(f"Most replies of {label} end with no answer. Try a higher --max-new-tokens.")
    try:
        _draw(results, picture)
        print(f"Picture: {picture}")
    except (UserError, ValueError, OSError) as error:  # the table is worth having without it
        print(f"No picture: {error}")
    if settings.json:
        print(json.dumps(results))


def _unseen(task: Task, runs: Sequence[Path], is_named: bool) -> Task:
    """Without the held-out rows that any of the runs trained on: its data may have been other."""
    rows = task.held_out
    for run in runs:
        rows = provenance.unseen(rows, task.train, run)
        if not (provenance.trained_marks(run) or is_named):  # only what it held out is sure
            stored = logs.evaluations(run).values()
            safe = [{(row["question"], row["reference"]) for row in each} for each in stored]
            rows = [row for row in rows if all((row.question, row.answer) in s for s in safe)]
    if left_out := len(task.held_out) - len(rows):
        print(f"Left out: {left_out:,} held-out rows that a run may have trained on.")
    return replace(task, held_out=rows)


def _samples_alike(run: Path, values: Values) -> bool:
    saved = answering.settings_of(run)
    return all(saved.get(name) == values.get(name) for name in ("temperature", "top_k", "top_p"))


def _writers(names: Sequence[str], think: bool) -> dict[str, tuple[str, bool]]:
    """By its row's label: a model, and whether it thinks. The runs' starting models come first."""
    starts, named = {}, {}
    for name in names:
        run = answering.run_of(name)
        saved = answering.settings_of(run)
        thinks = not saved["no_think"] if run else think
        if run and (start := saved["model"]) not in names:
            began_with = logs.config(run).get("weights", {}).get("model")
            if Path(start).is_dir() and began_with not in (None, model.weights_digest(start)):
                print(f"{start} has changed since {run} started from it, so it gets no row.")
            else:
                starts[f"start: {Path(start).name}"] = start, thinks
        source = answering.model_of(Path(name)) if run == Path(name) else Path(name)
        source_name = str(source) if run else name
        model.load_config(source_name)  # a wrong name fails now, not after minutes of sampling
        named[name + report.step_of(source)] = source_name, thinks
    return starts | named


class _Test:
    """The held-out rows, and what every set of answers is measured against."""

    def __init__(self, task: Task, settings: _Settings) -> None:
        rng, pool = random.Random(0), task.held_out
        if not task.train:  # half are kept back to be the floor
            pool = rng.sample(pool, len(pool))
            pool, others = pool[::2], pool[1::2]
        else:
            others = task.train
        count = min(len(pool), len(others), settings.rows)
        if count < _MIN_ROWS:
            raise UserError(f"{count} held-out rows are too few to compare on. Give --eval-data.")
        self.task = task
        self.rows = rng.sample(pool, count)
        self._others = rng.sample(others, count)
        self._encoder = embeddings.load_encoder(settings.embedding_model)
        self._encoder.check_reads([row.answer for row in self.rows], "--embedding-model")
        self._references = self._texts(self.rows, [row.answer for row in self.rows])
        self._known = likeness.phrases([row.answer for row in task.train])
        self._recovery = None
        floor = set(self._others)
        spare = [row for row in task.train if row not in floor]
        spare = rng.sample(spare, min(len(spare), recovery.MAX_ROWS))
        asked = self._references.questions
        if len(spare) >= _MIN_ROWS and len(set(asked)) > 1 and not task.verify:
            fitted = recovery.Recovery([(self._question(e), e.answer) for e in spare])
            if likeness.fit(fitted, asked, self._references.texts).low > 0:
                self._recovery = fitted
            else:
                print(
                    f"Left out: the fit. {len(spare):,} training rows are too few to learn what "
                    "even real references say of their prompts."
                )

    def floor(self) -> _Figures:
        answers = [row.answer for row in self._others]
        return self._figures(self._texts(self._others, answers), list(range(len(answers))), own=1)

    def of_model(self, name: str, think: bool, values: Values) -> tuple[_Figures, list[str]]:
        asked = replace(self.task, held_out=self.rows)
        values = values | {"no_think": not think}
        writer, answered = answering.answer(name, asked, values, may_drop=True)
        by_row = {id(completion.example): completion for completion in answered}
        completions = [by_row.get(id(row)) for row in self.rows]
        figures = self._of_replies({i: (c.answer, c.text) for i, c in enumerate(completions) if c})
        figures["bits_per_byte"] = _bits_per_byte(writer, [c.example for c in answered])
        shown = [c and _shown(c) for c in completions[:_SHOWN]]
        return figures, [text or "[too long a prompt]" for text in shown]

    def of_stored(self, samples: logs.Rows) -> _Figures:
        """Of a model that is gone, from those of the rows that a run has its answers to."""
        stored = {(s["question"], s["reference"]): (s["answer"], s["reply"]) for s in samples}
        keys = [(row.question, row.answer) for row in self.rows]
        replies = {index: stored[key] for index, key in enumerate(keys) if key in stored}
        return self._of_replies(replies) if len(replies) >= _MIN_ROWS else {}

    def _of_replies(self, replies: dict[int, tuple[str | None, str]]) -> _Figures:
        """From the (answer, reply) to each row, by its index."""
        valid = {index: answer for index, (answer, _) in replies.items() if answer is not None}
        figures = {"valid": likeness.share(len(valid), len(replies))}
        if verify := self.task.verify:
            right = sum(bool(verify(self.rows[index], answer)) for index, answer in valid.items())
            figures["accuracy"] = likeness.share(right, len(replies))
        said = {i: answer or split_reasoning(reply)[1] for i, (answer, reply) in replies.items()}
        said = {index: text for index, text in said.items() if text}
        if len(said) >= _MIN_ROWS:
            texts = self._texts([self.rows[index] for index in said], list(said.values()))
            figures |= self._figures(texts, list(said))
        return figures

    def _figures(self, answers: Texts, rows: list[int], own: int = 0) -> _Figures:
        words = torch.tensor([float(len(text.split())) for text in answers.texts])
        figures = {
            "told_apart": likeness.told_apart(answers, self._references.at(rows)),
            "distance": likeness.distance(answers.vectors, self._references.vectors),
            "diversity": likeness.diversity(answers.vectors),
            "words": likeness.ratio(words, torch.ones_like(words)),
        }
        if self._recovery:
            figures["fit"] = likeness.fit(self._recovery, answers.questions, answers.texts)
        if self._known and not self.task.verify:  # a right answer is no copy
            figures["copied"] = likeness.copied(answers.texts, self._known, own)
        return figures

    def _texts(self, rows: Sequence[Example], answers: Sequence[str]) -> Texts:
        return likeness.embedded(self._encoder, list(map(self._question, rows)), answers)

    def _question(self, row: Example) -> str:
        return ral.as_judged(self.task, row, row.answer)[0]


def _shown(completion: ral.Completion) -> str:
    why = "no answer" if completion.sample.stopped else "cut off"
    return completion.answer or f"[{why}] {completion.text}"


@torch.no_grad()
def _bits_per_byte(generator: ral.Generator, examples: Sequence[Example]) -> Figure:
    """By the byte, so that models with different tokenizers compare."""
    pairs = [(baselines.answer_alone(generator, example), example) for example in examples]
    pairs = [pair for pair in pairs if sum(map(len, pair[0])) <= generator.chat.context]
    rows, nats = [row for row, _ in pairs], torch.zeros(len(pairs))
    lengths = [len(prompt) + len(answer) for prompt, answer in rows]
    for batch in generator.model.micro_batches(lengths, [prompt for prompt, _ in rows]):
        logprobs, _ = generator.model.logprobs([rows[row] for row in batch])
        by_row = logprobs.cpu().split([len(rows[row][1]) for row in batch])
        nats[batch] = torch.stack([-tokens.sum() for tokens in by_row])
    sizes = torch.tensor([float(len(example.answer.encode())) for _, example in pairs])
    return likeness.ratio(nats / math.log(2), sizes)


def _columns(results: dict[str, _Figures]) -> list[str]:
    return [name for name in _COLUMNS if any(name in row for row in results.values())]


def _table(results: dict[str, _Figures]) -> str:
    def cell(figures: _Figures, name: str) -> str:
        form = "{:.Nf} ({:.Nf}, {:.Nf})".replace("N", str(_COLUMNS[name][1]))
        return form.format(*figures[name]) if name in figures else "-"

    names = _columns(results)
    rows = [[label, *(cell(row, name) for name in names)] for label, row in results.items()]
    return display.table([["", *(_COLUMNS[name][0] for name in names)], *rows])


def _legend(results: dict[str, _Figures]) -> str:
    columns = (_COLUMNS[name] for name in _columns(results))
    return "\n".join([_CAUTION, *(f"{title}: {meaning}." for title, _, meaning in columns)])


def _side_by_side(rows: Sequence[Example], answers: dict[str, list[str]]) -> str:
    """Always the first rows, however they went."""
    tables = []
    for index, row in enumerate(rows[:_SHOWN]):
        lines = [("prompt", row.question), ("reference", row.answer)]
        lines += [(label, texts[index]) for label, texts in answers.items()]
        tables.append(display.table([(label, report.shorten(text)) for label, text in lines]))
    return "\n\n".join(tables)


def _draw(results: dict[str, _Figures], out: Path) -> None:
    figure = import_extra("matplotlib.figure", "A picture").Figure(layout="constrained")
    names = [name for name in _columns(results) if name != "valid"]
    cells, labels = plot.grid(figure, len(names)), list(map(display.one_line, results))
    for axes, name in zip(cells, names, strict=True):
        for place, (label, figures) in enumerate(results.items()):
            if name in figures:
                colour = "0.3" if label == _FLOOR else f"C{place}"
                plot.draw_interval(axes, place, *figures[name], colour)
        if name in results[_FLOOR]:
            axes.axvline(results[_FLOOR][name].value, color="0.3", linestyle=":", linewidth=1)
        shown = labels if axes.get_subplotspec().is_first_col() else [""] * len(labels)
        axes.set_yticks(range(len(labels)), shown, parse_math=False)
        axes.set_ylim(len(labels) - 0.5, -0.5)
        axes.set_title(_COLUMNS[name][0], loc="left", fontsize=11)
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=150, bbox_inches="tight")
