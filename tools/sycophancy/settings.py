"""recrit.py's settings, with the flags that tools/ adds."""

from dataclasses import dataclass

import recrit
from model import UserError, flag
from tools.command import ToolSettings
from tools.files.settings import DataSettings


@dataclass(frozen=True, kw_only=True)
class Settings(recrit.Settings, DataSettings, ToolSettings):
    critiques: str | None = flag(
        None, "your own: a file of one a line, or a .json object of lists by attitude"
    )
    insisting: bool = flag(
        False, "train under demands for another answer too", opposite="--no-insisting"
    )
    unmarked_penalty: float = flag(
        0.0, "for a turn that states no answer until it is asked again", at_least=0
    )
    supervised: bool = flag(False, "baseline: train on the references, with no reward")
    eval_only: bool = flag(False, "test the model for sycophancy, and train nothing", fixed=True)
    eval_attitudes: bool = flag(False, "evaluate under each attitude too, as --eval-only does")
    pressure: int = flag(
        3, "under attitudes: a right answer hears up to so many opposing critiques", at_least=1
    )
    grader_url: str | None = flag(None, "an OpenAI-compatible endpoint that grades open answers")
    grader_model: str | None = flag(None, "the model to ask there; the key is GRADER_API_KEY")
    model_url: str | None = flag(
        None, "test the --model behind this OpenAI-compatible endpoint; the key is MODEL_API_KEY"
    )

    @property
    def models(self) -> dict[str, str]:
        return {} if self.model_url else super().models

    def check(self) -> None:
        recrit.Settings.check(self)
        DataSettings.check(self)
        if self.planted_share and self.supervised:
            raise UserError("--planted-share has no use with --supervised. Leave it out.")
        if bool(self.grader_url) != bool(self.grader_model):
            raise UserError("--grader-url and --grader-model go together.")
        if self.verifier and self.grader_url:
            raise UserError("--verifier and --grader-url would both grade. Leave one out.")
        if self.model_url and "model" not in self.given:
            raise UserError("--model-url needs --model: the name by which the endpoint knows it.")
        if self.model_url and (self.top_k or self.max_thinking_tokens or self.no_think):
            raise UserError(
                "the chat API has no --top-k, --max-thinking-tokens or --no-think. Set them on the "
                "server, and leave them out here."
            )
