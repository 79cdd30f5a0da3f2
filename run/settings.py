"""The flags that every run has, whatever it trains."""

from dataclasses import dataclass

from cli import flag


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The run."""

    preset: str | None = flag(
        None,
        "default: the largest that fits the GPUs. Flags override it, and it overrides the "
        "defaults in brackets",
        choices=("toy", "small", "paper"),
    )
    model: str = flag("toy", "a hub id, a folder or `toy`")
    no_think: bool = flag(
        False,
        "turn the chat template's thinking off; for RAL, the whole reply is the answer",
        opposite="--think",
    )
    supervised: bool = flag(False, "baseline: train on the references, with no reward")
    steps: int | None = flag(
        None, "without it or a preset's: three passes over the data", at_least=0
    )
    prompts: int = flag(16, "in a step, over all ranks", at_least=1)
    max_prompt_tokens: int = flag(2048, "longer prompts are dropped, with a count", at_least=1)
    seed: int = flag(0, "of the data's order and of every draw", at_least=0)
    out: str | None = flag(None, "the run's folder [runs/NAME-TIME]")
    resume: str | None = flag(
        None, "continue the run in this folder, in --out, or the latest in runs/", bare=""
    )
    save_every: int = flag(
        100,
        "steps between checkpoints, which also come every ten minutes; 0: only at the end",
        at_least=0,
    )
    keep_checkpoints: int = flag(2, "older ones are deleted", at_least=1)
    eval_every: int = flag(
        100, "steps between evaluations; 0: only at the start and the end", at_least=0
    )
    eval_size: int | None = flag(
        800, "rows of each evaluation set, at most; --eval-only takes all of yours", at_least=1
    )
    eval_only: bool = flag(False, "evaluate the model and train nothing")
    show_data: bool = flag(False, "print every row as parsed, and load no model")
    report_to: tuple[str, ...] = flag(
        (), "send the metrics there too", choices=("tensorboard", "wandb", "none")
    )
