"""ral.py's settings, with the flags that tools/ adds."""

from dataclasses import dataclass

import ral
from model import UserError, flag
from tools import tasks
from tools.command import ToolSettings
from tools.files.settings import TaskSettings
from tools.writing.judge import PenaltySettings

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
WARM_START_ROWS = 16  # in a step
_REWARDS_WITH_A_JUDGE = "judge", "both", "frozen"


@dataclass(frozen=True, kw_only=True)
class Settings(ral.Settings, TaskSettings, PenaltySettings, ToolSettings):
    task: str = flag(
        "multiply",
        "what to learn: multiply, smiles, countdown, biomed, nih, custom (your --data) or FILE.py",
        fixed=True,
    )
    reward: str = flag(
        "judge",
        "baselines: verifier; both (judge x verifier); frozen (a judge that never learns); "
        "remote (a frozen judge that picks the real one of a pair); "
        "proxy (countdown: the test passes, honestly or not); function (--reward-fn alone)",
        choices=("judge", "verifier", "both", "frozen", "remote", "proxy", "function"),
    )
    supervised: bool = flag(False, "baseline: train on the references, with no reward")
    eval_only: bool = flag(False, "evaluate the model and train nothing", fixed=True)
    warm_start: int = flag(
        0, f"supervised steps of {WARM_START_ROWS} references, before RL", at_least=0
    )
    warm_start_lr: float = flag(1e-3, "their learning rate, and --supervised's", at_least=0)
    vary_references: bool = flag(
        False, "set each completion against any reference of its prompt, not all against one"
    )
    judge_head: str = flag(
        "verdict",
        "likelihood: how much likelier the judge has come to find the answer; features: logistic "
        "regression on an encoder's embedding, the fit to the prompt and more, refitted each step",
        choices=("verdict", "likelihood", "features"),
        fixed=True,
    )
    judge_prompt: str | None = flag(
        None, "a text file with {question} and {answer}, which asks for R (reference) or G"
    )
    judge_url: str | None = flag(
        None, "remote: the OpenAI-compatible endpoint of --judge-model; the key is JUDGE_API_KEY"
    )
    embedding_model: str = flag(
        ENCODER, "measures diversity and domain where there is no verifier; or `none`"
    )

    @property
    def models(self) -> dict[str, str]:
        has_judge = self.reward in _REWARDS_WITH_A_JUDGE and not self.supervised
        return super().models if has_judge else {"model": self.model}

    @property
    def lora_rates(self) -> tuple[str, ...]:
        has_adapters = self.models.get("judge_model") not in (None, ENCODER)
        return "warm_start_lr", *(super().lora_rates if has_adapters else ["lr"])

    @property
    def needs_references(self) -> bool:
        return self.reward != "function" or self.supervised or self.warm_start > 0

    def check(self) -> None:
        TaskSettings.check(self)
        is_remote = self.reward == "remote"
        if is_remote != bool(self.judge_url) or (is_remote and "judge_model" not in self.given):
            raise UserError("--reward remote and --judge-url go together, with --judge-model.")
        task = tasks.module(self.task)
        if self.reward in ("verifier", "both") and not (self.verifier or hasattr(task, "verify")):
            raise UserError("this task has no verifier. Use --reward judge, or give --verifier.")
        if self.reward == "proxy" and not hasattr(task, "proxy"):
            raise UserError("this task has no proxy. Use --reward judge, or --task countdown.")
        if self.reward == "function" and not self.reward_fn:
            raise UserError("--reward function needs --reward-fn FILE.py.")
        if self.reward == "both" and self.judge_reward == "log-odds":
            raise UserError("--reward both multiplies by a probability. Leave out --judge-reward.")
