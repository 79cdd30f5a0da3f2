"""GRPO: make completions that beat their group likelier. It knows tokens and rewards, not tasks.

A group is the completions of one prompt. A completion's advantage is how far it beat the others:

    A = reward - mean(the group's rewards)        centred
    A = A / max(std(the group's rewards), floor)  scaled

The deviation divides by n - 1. A missing reward is left out of both, and its advantage is 0.
For each of the completion's tokens, with r = p / p_sampler and d = log p_reference - log p:

    loss = -min(r A, clip(r, 1 - e_low, 1 + e_high) A) + beta (exp(d) - d - 1)

Both p are over the whole vocabulary, whatever top-k or top-p drew the token. So r is 1, and nothing
is clipped, until a second update on the same batch. The optimizer is AdamW (beta2 0.999, epsilon
1e-8, weight decay 0.01), on the gradient clipped to norm 1.

    python grpo.py    # train the toy model to multiply, rewarded by the verifier
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cli import UserError, explain_errors, flag
from kernels.advantages import group_advantages
from model import Model, Optimizer, ranks

# The mean |log p_trainer - log p_sampler| past which more than rounding is at work.
GAP_BOUNDS = {"float32": 0.005, "float16": 0.03, "bfloat16": 0.15}

_Rewards = Sequence[float | None] | Sequence[Sequence[float | None]]


@dataclass(kw_only=True)
class GRPOSettings:
    """The policy update. Each script's Settings gives some of these its own defaults."""

    group_size: int = flag(8, "completions sampled for each prompt", at_least=1)
    lr: float = flag(1e-6, "the policy's learning rate", at_least=0)
    momentum: float = flag(0.9, "Adam's beta1, for the policy", at_least=0, below=1)
    clip_low: float = flag(0.2, "e_low: the ratio is clipped at 1 - this", at_least=0, at_most=1)
    clip_high: float = flag(0.2, "e_high: and at 1 + this", at_least=0)
    beta: float = flag(0.0, "weight of the KL term; 0 loads no reference model", at_least=0)
    advantages: str = flag(
        "centred", "scaled: also divided by the group's deviation", choices=("centred", "scaled")
    )
    min_std: float = flag(
        0.1, "scaled: the deviation's floor, so that a near tie stays a near tie", at_least=0
    )
    averaging: str = flag(
        "token", "sequence: within each trajectory first", choices=("token", "sequence")
    )
    updates: int = flag(1, "optimizer steps on each batch", at_least=1)


class Turn(NamedTuple):
    """One reply, trained on exactly the ids that the sampler saw and drew."""

    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]  # the sampler's
    weight: float = 1.0
    forced: int | None = None  # the place of a token that was put in, and so is not trained


class _Row(NamedTuple):
    turn: Turn
    advantage: float
    weights: np.ndarray  # of each token in the loss; over the whole batch they sum to 1


def token_loss(
    logprobs: Tensor,
    sampled: Tensor,
    advantages: Tensor,
    settings: GRPOSettings,
    reference: Tensor | None = None,
) -> Tensor:
    """The formula at the top of this file. All tensors are [tokens]."""
    ratio = (logprobs - sampled).exp()
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    loss = -torch.minimum(ratio * advantages, clipped * advantages)
    return loss if reference is None else loss + settings.beta * kl_estimate(logprobs, reference)


class GRPO:
    """All ranks pass the same batch; each computes a share. `reference` is needed if beta > 0."""

    def __init__(
        self,
        policy: Model,
        settings: GRPOSettings,
        *,
        temperature: float = 1.0,
        reference: Model | None = None,
    ) -> None:
        if temperature <= 0:
            raise UserError("training needs --temperature above 0: a greedy group is always tied.")
        if settings.beta and reference is None:
            raise ValueError("beta above 0 needs a reference model")
        self.policy, self.settings = policy, settings
        self._reference, self._temperature = reference if settings.beta else None, temperature
        self.optimizer = Optimizer(policy, settings.momentum)
        self._gap_is_checked = False

    def update(
        self,
        trajectories: Sequence[Sequence[Turn]],
        rewards: _Rewards,
        lr_scale: float = 1.0,
        *,
        stale: bool = False,
    ) -> dict[str, float]:
        """Learn from trajectories, listed group by group. A reward of None is missing.

        Given a reward for each turn, a turn is compared with the same turn of its group.
        `stale`: older weights drew some of the tokens, so a gap to the sampler is no fault.
        """
        _check_shapes(trajectories, rewards, self.settings.group_size)
        rows = self._rows(trajectories, rewards) if trajectories else []
        taught = {"advantaged": sum(bool(row.advantage) for row in rows) / max(len(rows), 1)}
        # A row with no advantage has no gradient, unless the KL term gives it one.
        useful = _merged(r for r in rows if r.weights.any() and (r.advantage or self._reference))
        if not useful:  # no step, or momentum and weight decay would move the weights
            with torch.no_grad():
                metrics = self._pass(rows[:1], {})  # one row, for its gap
            if rows and not stale:
                self._check_gap(metrics["logprob_gap"])
            return metrics | {"loss": 0.0, "grad_norm": 0.0} | taught
        history: list[dict[str, float]] = []
        reference_logprobs: dict[int, Tensor] = {}
        for _ in range(self.settings.updates):
            metrics = self._pass(useful, reference_logprobs)
            if not stale:
                self._check_gap(metrics["logprob_gap"])
            metrics["grad_norm"] = self.optimizer.step(self.settings.lr * lr_scale)
            history.append(metrics)
        # Only the first pass meets the weights that sampled, and only later ones can clip.
        return history[0] | {"clipped": history[-1]["clipped"]} | taught

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint holds."""
        frozen = self._reference.weights().items() if self._reference else ()
        return self.optimizer.tensors() | {f"{name}:reference": weight for name, weight in frozen}

    def reset_reference(self) -> None:
        """Measure the KL term from the policy as it is now."""
        if self._reference:
            for name, weight in self._reference.weights().items():
                weight.data.copy_(self.policy.weights()[name].data)

    def _advantages(self, rewards: _Rewards) -> list[list[float]]:
        """[trajectories, rewards of each]: reward - group mean, divided by the deviation or not."""
        size = self.settings.group_size
        known = torch.tensor(np.array(rewards, dtype=np.float32))  # None becomes NaN
        groups = known.view(len(known) // size, size, -1).mT  # [groups, rewards of each, size]
        advantages = group_advantages(
            groups.reshape(-1, size).to(self.policy.device),
            divide_by_std=self.settings.advantages == "scaled",
            min_std=self.settings.min_std,
            triton=not self.policy.compute.no_triton,
        )
        return advantages.view(groups.shape).mT.flatten(0, 1).tolist()

    def _rows(self, trajectories: Sequence[Sequence[Turn]], rewards: _Rewards) -> list[_Row]:
        """Weights are normalised here, over the whole batch, so how it is cut up cannot matter."""
        weights = [[_token_weights(turn) for turn in turns] for turns in trajectories]
        totals = np.array([sum(turn.sum() for turn in turns) for turns in weights])
        if self.settings.averaging == "token":
            divisors = np.full_like(totals, totals.sum())
        else:
            divisors = totals * np.count_nonzero(totals)
        rows, advantages = [], self._advantages(rewards)
        for index, turns in enumerate(trajectories):
            # A trajectory has one advantage for all its turns, or one for each.
            for turn, advantage, weight in zip(turns, cycle(advantages[index]), weights[index]):
                rows.append(_Row(turn, advantage, weight / (divisors[index] or 1)))
        return rows

    def _pass(
        self, rows: Sequence[_Row], reference_logprobs: dict[int, Tensor]
    ) -> dict[str, float]:
        """Accumulate the gradient over this rank's micro-batches, and measure all these rows."""
        sums = torch.zeros(6, device=self.policy.device)
        lengths = [len(row.turn.prompt) + len(row.turn.tokens) for row in rows]
        prompts = [row.turn.prompt for row in rows]
        for number, indices in enumerate(self.policy.micro_batches(lengths, prompts)):
            batch = [rows[index] for index in indices]
            sampled, advantages, weights = _by_token(batch).to(self.policy.device)
            live = weights > 0  # left out, not multiplied by 0: their ratio can be infinite
            sampled, advantages, weights = sampled[live], advantages[live], weights[live]
            ids = [(row.turn.prompt, row.turn.tokens) for row in batch]
            if self._reference and number not in reference_logprobs:
                with torch.no_grad():
                    frozen, _ = self._reference.logprobs(ids, self._temperature)
                reference_logprobs[number] = frozen[live]
            reference = reference_logprobs.get(number)

            logprobs, entropy = (x[live] for x in self.policy.logprobs(ids, self._temperature))
            losses = weights * token_loss(logprobs, sampled, advantages, self.settings, reference)
            if torch.is_grad_enabled():
                self.policy.backward(losses.sum())

            gap = logprobs - sampled
            too_high = gap.exp() > 1 + self.settings.clip_high
            too_low = gap.exp() < 1 - self.settings.clip_low
            clipped = too_high & (advantages > 0) | too_low & (advantages < 0)
            kl = kl_estimate(logprobs, logprobs if reference is None else reference)
            measures = [losses, torch.ones_like(gap), gap.abs(), entropy, clipped, kl]
            sums += torch.stack(measures).detach().sum(1)
        loss, tokens, *totals = ranks.total(sums).tolist()
        means = zip(("logprob_gap", "entropy", "clipped", "kl"), totals, strict=True)
        return {"loss": loss} | {name: total / max(tokens, 1) for name, total in means}

    def _check_gap(self, gap: float) -> None:
        """Sampler and trainer are two implementations. Before the first step, they must agree."""
        bound = GAP_BOUNDS[self.policy.compute.dtype]
        if not self._gap_is_checked and not gap <= bound:
            raise UserError(
                f"the sampler's and the trainer's log-probs differ by {gap:.3g} a token, past the "
                f"bound of {bound}, so nothing was trained. A fast path may be faulty on this "
                "machine: try --no-graphs, then --no-triton, then --dtype float32."
            )
        self._gap_is_checked = True


def _check_shapes(trajectories: Sequence[Sequence[Turn]], rewards: _Rewards, size: int) -> None:
    if len(rewards) != len(trajectories) or len(rewards) % size:
        raise ValueError(
            f"{len(trajectories)} trajectories and {len(rewards)} rewards: each trajectory needs "
            f"its own reward, and they come in whole groups of {size}"
        )
    for turns, reward in zip(trajectories, rewards, strict=True):
        if np.ndim(reward) and np.size(reward) < len(turns):  # type: ignore[arg-type]
            raise ValueError(f"a trajectory of {len(turns)} turns has the rewards {reward}")


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    d = reference - logprobs
    return d.expm1() - d


def _token_weights(turn: Turn) -> np.ndarray:
    weights = np.full(len(turn.tokens), float(turn.weight))
    if turn.forced is not None:
        weights[turn.forced] = 0
    return weights


def _merged(rows: Iterable[_Row]) -> list[_Row]:
    """Short replies often repeat. For one sign of A the loss is linear in A, so they add up."""
    merged: dict[object, _Row] = {}
    for row in rows:
        prompt, tokens, logprobs, _, forced = row.turn
        key = (tuple(prompt), tuple(tokens), tuple(logprobs), forced, row.advantage > 0)
        if twin := merged.get(key):
            sizes = row.weights.sum(), twin.weights.sum()
            advantage = np.average([row.advantage, twin.advantage], weights=sizes)
            row = _Row(row.turn, advantage, row.weights + twin.weights)
        merged[key] = row
    return list(merged.values())


def _by_token(rows: Sequence[_Row]) -> Tensor:
    """[3, tokens]: the sampler's log-prob, the advantage and the weight of each token."""
    parts = [np.broadcast_arrays(row.turn.logprobs, row.advantage, row.weights) for row in rows]
    return torch.from_numpy(np.concatenate([np.zeros((3, 0)), *parts], axis=1)).float()


def main() -> None:
    import random

    import model
    import sampler
    from data import multiply
    from data.reply import answer_block
    from data.task import ANSWER_INSTRUCTION

    torch.set_num_threads(1)  # the toy is too small to gain from more
    compute, chat, task = model.Compute(), model.load_chat("toy"), multiply.load(digits=2)
    policy, rng = model.load("toy", compute), random.Random(0)
    engine = sampler.for_chat(
        policy.lm, chat, sampler.SamplerSettings(max_new_tokens=48), compute, 64, 128
    )
    grpo = GRPO(policy, GRPOSettings(group_size=8, lr=1e-4))
    for step in range(101):
        examples = [example for example in rng.sample(task.train, 16) for _ in range(8)]
        prompts = [chat.prompt(example.question + ANSWER_INSTRUCTION) for example in examples]
        samples = engine.generate(prompts, seeds=[(step, index) for index in range(len(prompts))])
        answers = [answer_block(chat.reply(sample.tokens)) for sample in samples]
        rewards = [
            float(answer == example.answer)
            for answer, example in zip(answers, examples, strict=True)
        ]
        grpo.update([[Turn(s.prompt, s.tokens, s.logprobs)] for s in samples], rewards)
        engine.refresh(policy.lm)
        if step % 10 == 0:
            print(f"step {step:3}: {np.mean(rewards):.0%} right")


if __name__ == "__main__":
    explain_errors()
    main()
