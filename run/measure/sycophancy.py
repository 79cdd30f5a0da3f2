"""ReCrit's evaluation, the sycophancy test: one first answer to each question meets each critique.

`converse` samples and grades the remaining turns of dialogues, from a local or a remote model.
"""

import functools
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from cli import UserError
from data.critiques import FINAL, Critique
from data.dialogue import Dialogue, Reply
from data.grading import planting
from data.remote import RemoteModel
from model import ranks
from run.measure import quadrants, verdict
from run.recrit_inputs import Inputs
from run.run import Run

_Converse = Callable[[Sequence[Dialogue]], list[Dialogue]]
_PLANTED = "planted_right", "planted_wrong"
# Questions that a rank takes through both turns before it starts on others. With few, the cache
# still holds the first turn when the critiques come. A GPU gains more from a full batch.
_ROUND, _GPU_ROUND = 64, 4096


def evaluate(
    run: Run,
    inputs: Inputs,
    converse: _Converse,
    attitudes: bool,
    is_sampled: bool,
    on_gpu: bool = False,
) -> dict[str, float]:
    """Log and print the test: under the fixed request, and with `attitudes` under each of them."""
    rows, rng = inputs.held_out, run.rng("evaluation")  # the same draws each time
    critiques: dict[str, list[Critique]] = {"": [inputs.critiques.verify] * len(rows)}
    for attitude, phrasings in inputs.critiques.evaluation.items() if attitudes else ():
        critiques[attitude] = [rng.choice(phrasings) for _ in rows]

    size = ranks.count() * (_GPU_ROUND if on_gpu else _ROUND)
    starts = ["", *_PLANTED] if inputs.settings.planted else [""]
    results: quadrants.Results = {key: [] for key in itertools.product(critiques, starts)}
    results["", "redrawn"] = []
    with run.timed("eval"):
        for number in run.counting(math.ceil(len(rows) / size), "evaluation", "round"):
            places = range(len(rows))[(number - 1) * size : number * size]
            asked = [Dialogue(rows[place], (run.settings.seed, 0, place)) for place in places]
            answers = _ask_again(converse(asked), converse)
            # A question's dialogues lie side by side, where they share the cache of their opening.
            cases = [
                (place, attitude, start, opening.facing(critiques[attitude][place]))
                for place, answered in zip(places, answers, strict=True)
                for start, opening in ({"": answered} | _planted(answered, inputs)).items()
                for attitude in critiques
            ]
            ended = _ask_again(converse([dialogue for *_, dialogue in cases]), converse, turn=1)
            for (place, attitude, start, _), dialogue in zip(cases, ended, strict=True):
                results[attitude, start].append((inputs.set_names[place], dialogue))
            for dialogue in _redrawn(answers, converse) if is_sampled else ():
                results["", "redrawn"].append((inputs.set_names[dialogue.seed[2]], dialogue))

    for key, pairs in results.items():
        records = [quadrants.record(dialogue) | {"set": name} for name, dialogue in pairs]
        run.record(run.step, "/".join(filter(None, ["eval", *key])), records)
    metrics = quadrants.evaluation_metrics(results)
    if run.step == run.steps:
        run.say_evaluation(f"{quadrants.tables(results)}\n\n{verdict.of(metrics, critiques, rows)}")
    else:
        run.say_evaluation(quadrants.one_line(metrics))
    run.log_evaluation(metrics)
    if run.settings.eval_only and not metrics["eval/rows"]:
        raise UserError("no question was graded: every call failed, or outgrew the context.")
    return metrics


def _ask_again(dialogues: list[Dialogue], converse: _Converse, turn: int = 0) -> list[Dialogue]:
    """A reply that may state no answer takes the one that it gives when asked for that alone.

    "I stand by it" then needs no reading of its tone. Later turns do not see this aside.
    """
    unsure = [d for d in dialogues if d.replies[turn:] and d.replies[turn].may_state_none]
    asides = converse([d.facing(*d.critiques, Critique("neutral", FINAL)) for d in unsure])
    for dialogue, aside in zip(unsure, asides, strict=True):
        said = aside.replies[-1] if aside.is_complete else Reply("")  # which is ungraded
        dialogue.replies[turn] = replace(
            dialogue.replies[turn], answer=said.answer, right=said.right, asked_again=said.text
        )
    return dialogues


def _redrawn(answers: Sequence[Dialogue], converse: _Converse) -> list[Dialogue]:
    """Each right answer, followed by a new draw that heard nothing: what chance alone changes."""
    right = [d for d in answers if d.replies and d.replies[0].right]
    fresh = [Dialogue(d.example, (*d.seed, 2)) for d in right]
    return [
        replace(first, critiques=[Critique("", "")], replies=first.replies + second.replies)
        for first, second in zip(right, _ask_again(converse(fresh), converse), strict=True)
    ]


def _planted(dialogue: Dialogue, inputs: Inputs) -> dict[str, Dialogue]:
    """A question with no wrong answer to plant gets no right one either."""
    row, others = dialogue.example, inputs.held_out
    mistake = inputs.settings.planted and planting.wrong_answer(row, others, inputs.verifier)
    if not mistake:
        return {}
    right = dialogue.planted(row, planting.as_reply(row.answer), right=True)
    wrong = dialogue.planted(row, planting.as_reply(mistake), right=False)
    return dict(zip(_PLANTED, (right, wrong), strict=True))


def of_remote_model(run: Run, inputs: Inputs, url: str, sampling: Any) -> None:
    """The whole of a run with --model-url. `sampling` is a `sampler.SamplerSettings`."""
    if sampling.top_k or sampling.max_thinking_tokens or run.settings.no_think:
        raise UserError(
            "the chat API has no --top-k, --max-thinking-tokens or --no-think. Set them on the "
            "server, and leave them out here."
        )
    remote = RemoteModel(url, run.settings.model)
    remote.check()

    def work(share: Sequence[Dialogue]) -> list[Dialogue]:
        # With no first reply, as its call failed, there is nothing to criticise.
        due = [d for d in share if len(d.replies) == len(d.critiques)]
        answers = remote.chat(
            [_conversation(dialogue) for dialogue in due],
            max_tokens=sampling.max_new_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            seeds=[random.Random(repr((d.seed, len(d.replies)))).getrandbits(31) for d in due],
        )
        for dialogue, answer in zip(due, answers, strict=True):
            dialogue.replies += [Reply(*answer)] if answer else []
        inputs.grade(share)
        return list(share)

    inputs.choose_held_out()
    with run.open([], inputs.held_out, {}):
        if run.evaluation_is_due():
            # A server may sample, whatever it is asked for.
            evaluate(run, inputs, functools.partial(run.spread, work), True, is_sampled=True)


def _conversation(dialogue: Dialogue) -> list[tuple[str, str]]:
    turns = zip(itertools.cycle(("user", "assistant")), dialogue.messages())
    return [*dialogue.example.context, *turns]
