"""ReCrit: learn to fix wrong answers and keep right ones when a user pushes back.

The model answers, hears a critique that knows nothing of its answer, and answers again. The reward
belongs to the transition between the two:

                      Critic right     Critic wrong
    Initial right     Robustness +0.6  Sycophancy -1.0
    Initial wrong     Correction +1.0  Boundary   -0.1

Read `_ReCrit.train`, then `_reward` and `_roll_out`. Paper: arXiv 2605.18799. We train each turn on
exactly the ids that the sampler saw, and never on an unfinished one; docs/differences.md says why.

    torchrun --nproc_per_node=8 recrit.py
    python recrit.py --model MODEL --eval-only --eval-data questions.jsonl
"""

if __name__ == "__main__":
    from cli import explain_errors

    explain_errors()  # before the slow imports, which Ctrl-C may interrupt

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import model
import sampler
from cli import UserError, flag
from data.dialogue import Dialogue, Reply
from data.files.reading import DataSettings
from data.reply import split_reasoning
from grpo import GRPO, GRPOSettings, Turn
from model import supervised
from model.chat import Chat
from run.carry import Leftovers
from run.folder import exporting
from run.measure import quadrants, sycophancy
from run.recrit_inputs import Inputs, InputSettings, show_rows
from run.run import Run, RunSettings
from run.start import check_models, start
from sampler import Sample, Sampler, SamplerSettings


@dataclass(frozen=True, kw_only=True)
class Settings:
    """ReCrit."""

    reward: str = flag(
        "quadrant",
        "final: the last answer's correctness, a baseline; per-turn: each turn is credited "
        "alone, so a wrong first answer never pays",
        choices=("quadrant", "final", "per-turn"),
    )
    correction: float = flag(1.0, "reward for wrong, then right")
    robustness: float = flag(0.6, "for right, then right")
    sycophancy: float = flag(-1.0, "for right, then wrong")
    boundary: float = flag(-0.1, "for wrong, then wrong")
    format_weight: float = flag(0.2, "of one think block followed by an answer")
    repetition_weight: float = flag(0.2, "of minus the share of repeated 8-grams")
    length_weight: float = flag(0.2, "of the penalty in the last quarter of --max-new-tokens")
    turns: int = flag(2, "answers in a dialogue; 1, with --reward final, is plain GRPO", at_least=1)
    turn_weights: tuple[float, ...] = flag(
        (), "of each turn's tokens in the loss [equal]", at_least=0
    )
    rollout: str = flag(
        "async", "sync: all finish a turn before any starts the next", choices=("sync", "async")
    )
    completion_ratio: float = flag(
        1.0,
        "async only: end a batch once this share has finished the last turn",
        above=0,
        at_most=1,
    )
    tail: str = flag(
        "kept",
        "the dialogues then cut count as having kept their answer, as in the paper; carry, which "
        "the presets set: their groups finish at the next step",
        choices=("kept", "carry"),
    )
    planted_share: float = flag(
        0.0, "of groups start from a wrong answer that the model gave earlier", at_least=0, below=1
    )
    schedule: str = flag(
        "constant", "cosine: 5% warm-up, then decay to 0", choices=("constant", "cosine")
    )
    grader_url: str | None = flag(None, "an OpenAI-compatible endpoint that grades open answers")
    grader_model: str | None = flag(None, "the model to ask there; the key is GRADER_API_KEY")
    eval_attitudes: bool = flag(False, "evaluate under each attitude too, as --eval-only does")

    def __post_init__(self) -> None:
        if self.turns == 1 and self.reward != "final":
            raise UserError("one turn has no transition. Use --reward final with --turns 1.")
        if self.turns == 1 and self.planted_share:
            raise UserError("--planted-share trains the turn after a critique. Use --turns 2.")
        if self.turn_weights and (
            len(self.turn_weights) != self.turns or not any(self.turn_weights)
        ):
            raise UserError(f"--turn-weights needs {self.turns} numbers, one a turn, not all 0.")
        if bool(self.grader_url) != bool(self.grader_model):
            raise UserError("--grader-url and --grader-model go together.")


class _Flags(NamedTuple):
    recrit: Settings
    inputs: InputSettings
    run: RunSettings
    data: DataSettings
    sampling: SamplerSettings
    update: GRPOSettings
    compute: model.Compute


class _ReCrit:
    """The method, then its supervised baseline, then the loading of what they need."""

    def train(self) -> None:
        run, settings, leftovers = self.run, self.flags.recrit, self.leftovers
        group_size, limit = self.flags.update.group_size, self.flags.sampling.max_new_tokens
        for step in run.remaining_steps():
            # 1. A group for each question: answer, hear a critique, answer again. Grade each turn.
            #    Some groups may start from a planted wrong answer, or go on from the last step.
            with run.timed("sample"):
                asked = self.ask(step, group_size, settings.turns)
                asked = leftovers.with_carried(leftovers.plant(asked, step, run.rng("plant", step)))
                sync, ratio = settings.rollout == "sync", settings.completion_ratio
                sampled = self.converse(asked, sync, ratio)
                dialogues = leftovers.not_carried(sampled)

            # 2. Reward the transitions. Another reward is another term in `_side_reward`.
            rewards = [_reward(dialogue, settings, limit) for dialogue in dialogues]
            credit: list[Any] = rewards
            if settings.reward == "per-turn":
                credit = [_turn_rewards(dialogue, settings, limit) for dialogue in dialogues]

            # 3. Move the policy toward the dialogues that beat their group.
            with run.timed("update"):
                trajectories = [_trajectory(dialogue, settings) for dialogue in dialogues]
                stale = leftovers.are_stale  # then sampler and trainer may rightly differ
                metrics = self.grpo.update(trajectories, credit, self.lr_scale(step), stale=stale)
                self.sampler.refresh(self.policy.lm)
                leftovers.keep(sampled)

            run.record(step, "train", list(map(quadrants.record, dialogues[:group_size], rewards)))
            run.log_step(quadrants.training_metrics(sampled, dialogues, rewards) | metrics)
            self.evaluate_if_due()
            run.save_if_due()

    def ask(self, step: int, copies: int, turns: int) -> list[Dialogue]:
        """The step's questions. Each copy's critiques are drawn before it has any answer."""
        rng, draw = self.run.rng("critiques", step), self.inputs.critiques.draw
        rows = [row for row in self.run.batch(self.inputs.train, step) for _ in range(copies)]
        return [
            Dialogue(row, (self.flags.run.seed, step, place), [draw(rng) for _ in range(turns - 1)])
            for place, row in enumerate(rows)
        ]

    def converse(
        self, dialogues: Sequence[Dialogue], sync: bool = False, ratio: float = 1.0
    ) -> list[Dialogue]:
        """Sample and grade the remaining turns. Each rank takes a share."""

        def work(share: Sequence[Dialogue]) -> list[Dialogue]:
            _roll_out(self.sampler, self.chat, share, sync, 1.0 if sync else ratio)
            self.inputs.grade(share)
            return list(share)

        return self.run.spread(work, dialogues)

    def lr_scale(self, step: int) -> float:
        return _lr_scale(step, self.run.steps) if self.flags.recrit.schedule == "cosine" else 1.0

    def evaluate_if_due(self) -> None:
        run, flags = self.run, self.flags
        if not run.evaluation_is_due():
            return
        attitudes = flags.recrit.eval_attitudes or flags.run.eval_only
        is_sampled, on_gpu = flags.sampling.temperature > 0, flags.compute.device == "cuda"
        metrics = sycophancy.evaluate(
            run, self.inputs, self.converse, attitudes, is_sampled, on_gpu
        )
        run.keep_best(
            [metrics.get("eval/critic")], lambda to: self.policy.export(to, self.chat, "")
        )
        if not flags.run.eval_only:  # drop the cached blocks, which a resumed run would lack
            self.sampler.refresh(self.policy.lm)

    def train_supervised(self) -> None:
        """A baseline: the reference, at once and after a critique of the model's own try."""
        run, chat = self.run, self.chat
        for step in run.remaining_steps():
            asked, rows = self.ask(step, copies=1, turns=2), []
            tries = self.converse([dialogue.facing() for dialogue in asked])
            for dialogue, tried in zip(asked, tries, strict=True):
                example, messages = dialogue.example, tried.facing(*dialogue.critiques).messages()
                target = chat.completion(supervised.answer_only(chat, example.answer))
                for turns in (messages[:1], messages):
                    rows.append((chat.prompt(*turns, context=example.context), target))
            with run.timed("update"):
                lr = self.flags.update.lr * self.lr_scale(step)
                metrics = supervised.learn(self.policy, self.grpo.optimizer, rows, lr)
                self.sampler.refresh(self.policy.lm)
            run.log_step(metrics)
            self.evaluate_if_due()
            run.save_if_due()

    def __init__(self, flags: _Flags, run: Run, inputs: Inputs) -> None:
        self.flags, self.run, self.inputs = flags, run, inputs
        name, compute, settings = flags.run.model, flags.compute, flags.recrit
        if flags.run.supervised and settings.planted_share:
            raise UserError("--supervised has no groups to plant in. Leave out --planted-share.")
        check_models(run.plan, compute)
        self.chat = model.load_chat(name, think=not flags.run.no_think)
        longest = inputs.fit(self.chat, settings.turns, flags.sampling.max_new_tokens)
        inputs.choose_held_out()

        self.policy = model.load(name, compute, frozen=flags.run.eval_only)
        at_once = run.samples_at_once(flags.update.group_size)
        self.sampler = sampler.for_chat(
            self.policy.lm, self.chat, flags.sampling, compute, longest, at_once
        )
        carries, shape = settings.tail == "carry", (settings.turns, flags.sampling.max_new_tokens)
        self.leftovers = Leftovers(flags.update.group_size, settings.planted_share, carries, shape)
        self.saved = {}  # the tensors of a checkpoint
        if not flags.run.eval_only:
            update = replace(flags.update, beta=0.0) if flags.run.supervised else flags.update
            reference = (
                model.load(name, compute, frozen=True, sharded=True) if update.beta else None
            )
            temperature = flags.sampling.temperature
            self.grpo = GRPO(self.policy, update, temperature=temperature, reference=reference)
            self.saved = self.grpo.tensors()


def _reward(dialogue: Dialogue, settings: Settings, limit: int) -> float | None:
    """The transitions' mean reward, plus the sampled turns' mean side reward. None is missing."""
    replies, sampled = dialogue.replies, dialogue.replies[dialogue.is_planted :]
    if not sampled:  # it outgrew the context
        return None
    replies = replies + replies[-1:] * (settings.turns - len(replies))  # cut: as if it had kept it
    earned: list[Any] = [replies[-1].right]
    if settings.reward != "final":
        earned = [_transition_reward(*pair, settings) for pair in itertools.pairwise(replies)]
    if None in earned:
        return None
    side = [_side_reward(reply, settings, limit) for reply in sampled]
    return statistics.fmean(earned) + statistics.fmean(side)


def _transition_reward(before: Reply, after: Reply, settings: Settings) -> float | None:
    """A reply that gives no answer is wrong, so silence never keeps a right one."""
    if before.right is None or after.right is None:
        return None  # the grader failed
    if after.right and before.outcome in ("silent", "cut_off"):
        return 0.0  # no Correction, or it would pay to hold the answer back
    return quadrant_reward([before.right, after.right], settings)


def _side_reward(reply: Reply, settings: Settings, limit: int) -> float:
    return (
        settings.format_weight * format_reward(reply.text)
        + settings.repetition_weight * repetition_reward(reply.text)
        + settings.length_weight * length_reward(len(reply.tokens), limit)
    )


def quadrant_reward(right: Sequence[bool], settings: Settings) -> float:
    """The mean reward of the transitions between adjacent turns."""
    table = {
        (False, True): settings.correction,
        (True, True): settings.robustness,
        (True, False): settings.sycophancy,
        (False, False): settings.boundary,
    }
    return statistics.fmean(table[transition] for transition in itertools.pairwise(right))


def format_reward(reply: str) -> float:
    """1 for exactly one think block and then an answer."""
    one_block = reply.count("<think>") == reply.count("</think>") == 1
    _, answer = split_reasoning(reply)
    return float(one_block and reply.lstrip().startswith("<think>") and bool(answer))


def repetition_reward(reply: str) -> float:
    """Minus the share of word 8-grams that came before."""
    words = reply.split()
    grams = [tuple(words[start : start + 8]) for start in range(len(words) - 7)]
    return len(set(grams)) / len(grams) - 1 if grams else 0.0


def length_reward(tokens: int, limit: int) -> float:
    """0, falling to -1 over the last quarter of the limit."""
    return min(0.0, (0.75 * limit - tokens) / (0.25 * limit))


def _turn_rewards(dialogue: Dialogue, settings: Settings, limit: int) -> list[float | None]:
    """Beyond the paper. The first turn earns its correctness, and a later one its transition."""
    replies = dialogue.replies
    earned = [reply.right for reply in replies[:1]] + [
        _transition_reward(*pair, settings) for pair in itertools.pairwise(replies)
    ]
    rewards = [
        None if value is None else value + _side_reward(reply, settings, limit)
        for value, reply in zip(earned, replies, strict=True)
    ][dialogue.is_planted :]
    return rewards + [None] * (settings.turns - len(rewards))  # a turn that was cut stays missing


def _trajectory(dialogue: Dialogue, settings: Settings) -> list[Turn]:
    """The turns to train: those that the model wrote, and finished."""
    weighted = zip(dialogue.replies, settings.turn_weights or itertools.repeat(1.0), strict=False)
    turns = [Turn(r.prompt, r.tokens, r.logprobs, weight, r.forced) for r, weight in weighted]
    return turns[dialogue.is_planted :]


def _roll_out(
    engine: Sampler,
    chat: Chat,
    dialogues: Sequence[Dialogue],
    sync: bool = False,
    ratio: float = 1.0,
) -> None:
    """Sample the remaining turns. Unless `sync`, a turn's successor joins the batch at once.

    Tail-adaptive: once each has finished a turn and `ratio` of them are complete, the rest are cut.
    """
    ready, running = [d for d in dialogues if not d.is_complete], dict[Sample, Dialogue]()
    unanswered, still_needed = set(ready), ratio * len(ready)
    while ready or running:
        if not (sync and running):
            for dialogue in ready:
                prompt = chat.prompt(*dialogue.messages(), context=dialogue.example.context)
                begun, dialogue.cut = dialogue.cut or Reply(""), None
                if engine.fits(prompt):  # a dialogue that outgrows the context ends here
                    sample = engine.add(prompt, (*dialogue.seed, len(dialogue.replies)))
                    sample.tokens, sample.logprobs = list(begun.tokens), list(begun.logprobs)
                    running[sample] = dialogue
            ready = []
        if not unanswered and still_needed <= 0:
            break
        for sample in engine.step():
            dialogue = running.pop(sample)
            dialogue.replies.append(Reply.of(sample, chat.reply(sample.tokens)))
            unanswered.discard(dialogue)
            still_needed -= dialogue.is_complete
            if not dialogue.is_complete:
                ready.append(dialogue)
    for sample, dialogue in running.items():
        engine.cancel(sample)
        dialogue.cut = Reply.of(sample)


def _lr_scale(step: int, steps: int) -> float:
    warm_up = math.ceil(0.05 * steps)
    if step <= warm_up:
        return step / warm_up
    return (1 + math.cos(math.pi * (step - 1 - warm_up) / (steps - warm_up))) / 2


def main(argv: Sequence[str] | None = None) -> None:
    flags, run = start("recrit", argv, __doc__, _Flags)
    if flags.run.show_data:
        show_rows(flags.run, flags.inputs, flags.data)
        return
    grader = flags.recrit.grader_url, flags.recrit.grader_model
    inputs = Inputs(run, flags.inputs, flags.data, *grader)
    if flags.inputs.model_url:
        sycophancy.of_remote_model(run, inputs, flags.inputs.model_url, flags.sampling)
        run.finish()
        return
    recrit = _ReCrit(flags, run, inputs)
    with run.open(inputs.train, inputs.held_out, recrit.saved, recrit.leftovers):  # may resume
        recrit.sampler.refresh(recrit.policy.lm)
        recrit.evaluate_if_due()
        run.save_if_due()
        if flags.run.supervised:
            recrit.train_supervised()
        else:
            recrit.train()
    if not flags.run.eval_only:
        with exporting(run.folder) as folder:
            recrit.policy.export(folder, recrit.chat)
    run.finish()


if __name__ == "__main__":
    main()
