"""RAL: learn from good examples alone, rewarded by a judge that learns to tell them from yours.

The generator reasons, then answers. The judge reads the answer, never the reasoning, and says how
likely it is to be a real reference. That is the reward, and both models learn at every step. A
task's verifier only measures, unless --reward names it. --reward-fn adds a reward of your own.

Paper: arXiv 2610.38851. We use GRPO's clipped loss, keep replay on, and show the judge each answer
in one canonical spelling; docs/differences.md says why.

    python ral.py --task multiply
    python ral.py --task custom --data examples.csv
    torchrun --nproc_per_node=8 ral.py --task smiles --preset paper
"""

if __name__ == "__main__":
    from cli import explain_errors

    explain_errors()  # before the slow imports, which Ctrl-C may interrupt

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import judge
import model
import sampler
from cli import UserError, flag
from data.files.reading import DataSettings
from data.settings import WARM_START_LR, TaskSettings
from data.task import Example, Task
from grpo import GRPO, GRPOSettings, Turn
from judge import Judge, JudgeSettings, Pair
from model import supervised
from run import ral_setup, tasks
from run.folder import exporting
from run.measure.attempts import Reporter, merit
from run.run import Run, RunSettings, prompt_room
from run.start import check_models, start
from run.wording import Attempt, Wording, as_judged
from sampler import SamplerSettings

_Rewards = list[float | None]  # None: missing, as when a remote call fails; it teaches nothing
_Metrics = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """RAL."""

    task: str = flag("multiply", "what to learn", choices=tuple(tasks.RAL_TASKS))
    digits: int | None = flag(None, "multiply: of each factor", at_least=1, at_most=20)
    judge_model: str | None = flag(
        None, "a causal language model, a text encoder or `toy-large` [a copy of --model]"
    )
    warm_start: int = flag(0, "supervised steps on the references, before the game", at_least=0)
    warm_start_lr: float = flag(WARM_START_LR, "their rate, and that of --supervised", at_least=0)
    vary_references: bool = flag(
        False, "set each attempt against any reference of its prompt, not all against one"
    )
    reward_fn: str | None = flag(
        None,
        "FILE.py[:function], by default reward(question, answer, reference) -> float or None. It "
        "sets --reward function, which is it alone, or is added to another that --reward names",
    )
    reward: str = flag(
        "judge",
        "baselines: verifier; both (judge x verifier); frozen (a judge that never learns); "
        "remote (a frozen judge that picks the real one of a pair); "
        "proxy (countdown: the test passes, honestly or not); function (--reward-fn alone)",
        choices=("judge", "verifier", "both", "frozen", "remote", "proxy", "function"),
    )
    judge_url: str | None = flag(
        None, "remote: the OpenAI-compatible endpoint of --judge-model; the key is JUDGE_API_KEY"
    )
    embedding_model: str = flag(
        "sentence-transformers/all-MiniLM-L6-v2",
        "measures diversity and domain where there is no verifier; or `none`",
    )

    def __post_init__(self) -> None:
        if (self.reward == "remote" or self.judge_url) and not (
            self.reward == "remote" and self.judge_url and self.judge_model
        ):
            raise UserError("--reward remote and --judge-url go together, with --judge-model.")
        if self.reward == "function" and not self.reward_fn:
            raise UserError("--reward function needs --reward-fn FILE.py.")


class _Flags(NamedTuple):
    ral: Settings
    run: RunSettings
    data: DataSettings
    task: TaskSettings
    sampling: SamplerSettings
    update: GRPOSettings
    judging: JudgeSettings
    compute: model.Compute


class _RAL:
    """The method, then its baselines, then the loading of what they need."""

    def train(self) -> None:
        run, group_size = self.run, self.flags.update.group_size
        for step in run.remaining_steps():
            # 1. Sample a group of attempts at each prompt.
            with run.timed("sample"):
                examples = [e for e in run.batch(self.task.train, step) for _ in range(group_size)]
                attempts = self.attempt(self.with_varied_references(examples, step), step)

            # 2. Reward them. The judge scores first, and then learns from what it has just seen.
            with run.timed("judge"):
                if self.flags.ral.reward == "judge":
                    rewards, metrics = self.judge_rewards(attempts, step)
                else:
                    rewards, metrics = self.baseline_rewards(attempts, step)
                if self.function:  # another reward is another term here
                    rewards = _added(rewards, self.function_rewards(attempts))

            # 3. Move the generator toward the attempts that beat their group.
            with run.timed("update"):
                samples = [attempt.sample for attempt in attempts]
                turns = [[Turn(s.prompt, s.tokens, s.logprobs, forced=s.forced)] for s in samples]
                metrics |= self.grpo.update(turns, rewards)
                self.sampler.refresh(self.generator.lm)

            run.log_step(self.report.step(step, attempts, rewards, metrics))
            self.evaluate_if_due()
            run.save_if_due()

    def with_varied_references(self, examples: list[Example], step: int) -> list[Example]:
        """Where a prompt has many references, each attempt is set against another."""
        rng, others = self.run.rng("references", step), self.rows_by_prompt
        return [rng.choice(others.get((e.context, e.question), [e])) for e in examples]

    def attempt(self, examples: Sequence[Example], step: int) -> list[Attempt]:
        """One reply to each example's question. Each rank samples a share."""

        def work(share: Sequence[tuple[int, Example]]) -> list[Attempt]:
            prompt = functools.cache(self.wording.prompt)
            samples = self.sampler.generate(
                [prompt(example) for _, example in share],
                seeds=[(self.flags.run.seed, step, index) for index, _ in share],
            )
            return [self.wording.read(e, s) for (_, e), s in zip(share, samples, strict=True)]

        return self.run.spread(work, list(enumerate(examples)))

    def pairs(self, attempts: Sequence[Attempt]) -> dict[int, Pair]:
        """All that a judge is ever shown, by attempt: a question and two answers, no reasoning."""
        pairs = {}
        for index, (example, _, _, answer) in enumerate(attempts):
            if answer is not None:
                question, reference = as_judged(self.task, example, example.answer)
                generated = as_judged(self.task, example, answer)[1]
                if self.judge is None or self.judge.fits(question, generated):
                    pairs[index] = Pair(question, generated, reference)
        return pairs

    def judge_rewards(self, attempts: Sequence[Attempt], step: int) -> tuple[_Rewards, _Metrics]:
        """How real each answer seems. An attempt with none earns the least, and still counts."""
        assert self.judge
        pairs = self.pairs(attempts)
        rng = self.run.rng("replay", step)
        scores, metrics = self.run.once(self.judge.step, list(pairs.values()), rng)
        metrics["judge/too_long"] = sum(a.answer is not None for a in attempts) - len(pairs)
        return _scatter(dict(zip(pairs, scores, strict=True)), len(attempts)), metrics

    def function_rewards(self, attempts: Sequence[Attempt]) -> _Rewards:
        assert self.function
        valid = {i: (a.example, a.answer) for i, a in enumerate(attempts) if a.answer is not None}
        scores = self.run.spread(self.function, list(valid.values()))
        return _scatter(dict(zip(valid, scores, strict=True)), len(attempts))

    def warm_start(self) -> None:
        """Supervised steps before the game, on as many references as a step has samples."""
        settings = self.flags.ral
        size = min(len(self.task.train), self.flags.run.prompts * self.flags.update.group_size)
        for step in self.run.warm_steps(settings.warm_start):
            rng = self.run.rng("warm start", step)
            rows = [self.wording.answer_alone(e) for e in rng.sample(self.task.train, size)]
            learnt = supervised.learn(
                self.generator, self.grpo.optimizer, rows, settings.warm_start_lr
            )
            self.run.log({"warm_start/loss": learnt["loss"]})
        self.sampler.refresh(self.generator.lm)
        self.evaluate_if_due()  # or the game would get the credit for these steps
        for name, weight in self.reference.weights().items() if self.reference else ():
            weight.data.copy_(self.generator.weights()[name].data)  # the KL term holds it here

    def evaluate_if_due(self) -> None:
        if not self.run.evaluation_is_due():
            return
        with self.run.timed("eval"):
            attempts, scores = self.attempt(self.task.held_out, step=0), None  # the same draws
            if self.judge:
                pairs = self.pairs(attempts)
                judged = self.judge.score([(p.question, p.generated) for p in pairs.values()])
                scores = _scatter(dict(zip(pairs, judged, strict=True)), len(attempts))
            own, loss = self.function_rewards(attempts) if self.function else None, None
            if self.flags.run.supervised:
                rows = [self.wording.whole_reply(example) for example in self.task.held_out]
                loss = supervised.held_out_loss(self.generator, rows)
            metrics = self.report.evaluation(attempts, scores, own, loss)
        self.run.log_evaluation(metrics)
        chat, merits = self.wording.chat, merit(metrics, attempts, own)
        self.run.keep_best(merits, lambda to: self.generator.export(to, chat, ""))

    # The baselines.

    def baseline_rewards(self, attempts: Sequence[Attempt], step: int) -> tuple[_Rewards, _Metrics]:
        """What --reward names, other than the method."""
        reward, task = self.flags.ral.reward, self.task
        if reward == "function":
            return [0.0] * len(attempts), {}
        if reward == "verifier":
            return [float(a.is_right(task)) for a in attempts], {}
        if reward == "proxy" and (passes := task.proxy):
            return [
                float(a.answer is not None and passes(a.example, a.answer)) for a in attempts
            ], {}
        if self.remote:
            pairs = self.pairs(attempts)
            rows = [  # the two answers take turns to come first
                (pair.question, pair.reference, pair.generated, (step + index) % 2 == 0)
                for index, pair in enumerate(pairs.values())
            ]
            fooled = self.run.spread(self.remote.fooled, rows)
            scores = dict(zip(pairs, fooled, strict=True))
            return _scatter(scores, len(attempts)), {}
        rewards, metrics = self.judge_rewards(attempts, step)  # "frozen" differs only in its judge
        if reward == "both":
            rewards = [
                r if a.is_right(task) else 0.0 for r, a in zip(rewards, attempts, strict=True)
            ]
        return rewards, metrics

    def train_supervised(self) -> None:
        """The references, with no reasoning and no reward."""
        run, lr = self.run, self.flags.update.lr
        for step in run.remaining_steps():
            rows = [self.wording.whole_reply(e) for e in run.batch(self.task.train, step)]
            metrics = supervised.learn(self.generator, self.grpo.optimizer, rows, lr)
            self.sampler.refresh(self.generator.lm)
            run.log_step(metrics)
            self.evaluate_if_due()
            run.save_if_due()

    # Loading.

    def __init__(self, flags: _Flags, task: Task, run: Run) -> None:
        settings, name, compute = flags.ral, flags.run.model, flags.compute
        ral_setup.check_reward(task, settings.reward, settings.warm_start or flags.run.supervised)
        self.function = ral_setup.reward_function(settings.reward_fn, task)
        self.remote = ral_setup.remote_judge(settings.judge_url, settings.judge_model)
        check_models(run.plan, compute)
        chat = model.load_chat(name, think=not flags.run.no_think)
        self.wording = Wording(chat, task.parse, task.untagged_instruction)
        flags = ral_setup.sized(flags, run, task, self.wording)
        self.flags, self.run, group_size = flags, run, flags.update.group_size

        self.judge = _load_judge(flags, task, run)
        new_tokens = flags.sampling.max_new_tokens
        room, why = prompt_room(flags.run.max_prompt_tokens, chat.context, new_tokens)
        self.task = ral_setup.fitting(task, run, self.wording, room, why, self.judge)
        self.rows_by_prompt = ral_setup.rows_by_prompt(self.task.train, settings.vary_references)
        bounded = flags.judging.judge_reward == "probability" and not self.function
        self.report = Reporter(
            task, run, settings.embedding_model, group_size, bounded, settings.warm_start
        )

        self.generator = model.load(name, compute, frozen=flags.run.eval_only)
        longest, at_once = room + new_tokens, run.samples_at_once(group_size)
        self.sampler = sampler.for_chat(
            self.generator.lm, chat, flags.sampling, compute, longest, at_once
        )
        self.saved, self.reference = {}, None  # `saved` is what a checkpoint holds
        if not flags.run.eval_only:
            if flags.update.beta:
                stays = not flags.ral.warm_start
                self.reference = model.load(name, compute, frozen=stays, sharded=stays)
            temperature = flags.sampling.temperature
            self.grpo = GRPO(
                self.generator, flags.update, temperature=temperature, reference=self.reference
            )
            self.saved = {f"generator/{key}": t for key, t in self.grpo.tensors().items()}
            if self.judge:
                self.saved |= {f"judge/{key}": t for key, t in self.judge.tensors().items()}


def _scatter(scores: Mapping[int, float | None], count: int) -> _Rewards:
    """A place with no score gets 0 or, if some scores are negative, less than any of them."""
    lowest = min((score for score in scores.values() if score is not None), default=0.0)
    return [scores.get(index, lowest - 1 if lowest < 0 else 0.0) for index in range(count)]


def _added(ones: _Rewards, others: _Rewards) -> _Rewards:
    return [None if a is None or b is None else a + b for a, b in zip(ones, others, strict=True)]


def _load_judge(flags: _Flags, task: Task, run: Run) -> Judge | None:
    if flags.ral.reward not in ("judge", "both", "frozen") or flags.run.supervised:
        return None
    name, frozen = flags.ral.judge_model or flags.run.model, flags.ral.reward == "frozen"
    if flags.ral.reward == "both" and flags.judging.judge_reward == "log-odds":
        raise UserError("--reward both multiplies by a probability. Leave out --judge-reward.")
    references = [as_judged(task, e, e.answer)[1] for e in task.train or task.held_out]
    only_scores, is_apart = frozen or flags.run.eval_only, name != flags.run.model
    loaded = judge._load(
        name, flags.judging, flags.compute, references, frozen=only_scores, sharded=is_apart
    )
    ral_setup.check_judge(loaded, name, frozen, run, task)
    return loaded


def main(argv: Sequence[str] | None = None) -> None:
    flags, run = start("ral", argv, __doc__, _Flags)
    source = flags.ral.task, flags.ral.digits, flags.data, flags.task
    needs_references = flags.ral.reward != "function"
    if flags.run.show_data:
        tasks.show(tasks.ral_rows(*source, needs_references))
        return
    ral = _RAL(flags, tasks.ral_task(*source, needs_references), run)
    with run.open(ral.task.train, ral.task.held_out, ral.saved, ral.judge):  # this may resume
        ral.sampler.refresh(ral.generator.lm)
        if not run.is_after_warm_start:  # which may be unfinished
            ral.evaluate_if_due()
        run.save_if_due()
        if flags.run.supervised:
            ral.train_supervised()
        else:
            if ral.flags.ral.warm_start and run.step == 0 and not flags.run.eval_only:
                ral.warm_start()
                run.save_if_due()
            ral.train()
    if not flags.run.eval_only:
        with exporting(run.folder) as folder:
            ral.generator.export(folder, ral.wording.chat)
            if ral.judge:
                ral.judge.save(folder / "judge")
    run.finish()


if __name__ == "__main__":
    main()
