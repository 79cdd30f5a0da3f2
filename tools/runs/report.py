"""What a run shows at its end: one held-out answer before and after, a picture and a verdict."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from model import UserError
from run import folder
from tools import display
from tools.grading.turns import split_reasoning
from tools.runs import logs
from tools.sycophancy import verdict

VERDICT = "verdict.txt"
_HEAD, _TAIL = 160, 80  # characters kept of a long text; an answer tends to be at its end
_GRADES = {True: "right", False: "wrong", None: "not graded"}


def closing(run: Path) -> str:
    warning = verdict.wrong_first(logs.metrics(run))
    lines = [*_before_and_after(run), warning, *_models(run), _picture(run), *_verdict(run)]
    return "\n".join(filter(None, lines))


def step_of(model: Path) -> str:
    """Words to follow its name, if it is a run's model."""
    facts = folder.origin(model)
    if facts.get("warm_start") or ("highest" in facts and facts["step"] == 0):
        return ", after the warm start"
    return f", step {facts['step']}" if "step" in facts else ""


def best_is_better(run: Path) -> bool:
    """Whether RAL's verdict on the last model is "worse", and best/ holds an earlier one."""
    if not ((run / VERDICT).is_file() and (run / "best").is_dir()):
        return False
    return "Verdict: worse" in (run / VERDICT).read_text().splitlines()[-1]


def _verdict(run: Path) -> list[str]:
    """RAL's, as its last evaluation wrote it."""
    if not (run / VERDICT).is_file():
        return []
    lines = (run / VERDICT).read_text().splitlines()
    if best_is_better(run):
        lines.append(f"Use {run / 'best'}{step_of(run / 'best')}, in place of {run / 'model'}.")
    return lines


def _models(run: Path) -> list[str]:
    held = [run / name for name in ("model", "adapter", "best") if (run / name).is_dir()]
    lines = [f"{model}{step_of(model)}" for model in held]
    if held:
        lines.append("Serve it in fp32 (vLLM: --dtype float32): 16 bits round small updates away.")
    return lines


def _before_and_after(run: Path) -> list[str]:
    """Always the first held-out row, however it went."""
    first_rows = [rows[0] for rows in logs.evaluations(run).values()]
    if not first_rows:
        return []
    describe = _recrit_answers if logs.config(run)["script"] == "recrit" else _answer
    lines = [("prompt", first_rows[0]["question"]), ("reference", first_rows[0]["reference"])]
    first_rows[1:1] = logs.warm_start_evaluation(run)[:1]
    for row in first_rows:
        when = "warm start" if row["split"] == "eval/warm_start" else f"step {row['step']}"
        if row["question"] != first_rows[0]["question"]:  # the run was resumed on other data
            lines += [("prompt", row["question"]), ("reference", row["reference"])]
        lines += [(when + label, text) for label, text in describe(row)]
    table = display.table([(label, shorten(text)) for label, text in lines])
    return ["The first held-out prompt:", *(f"  {line}" for line in table.split("\n"))]


def _answer(row: dict[str, Any]) -> list[tuple[str, str]]:
    answer = row.get("answer", row["reply"])  # grpo.py takes no answer out of a completion
    return [(", no answer", row["reply"]) if answer is None else ("", answer)]


def _recrit_answers(row: dict[str, Any]) -> list[tuple[str, str]]:
    return [
        (f", {turn}, {_GRADES[right]}", split_reasoning(reply)[1] or reply)
        for turn, reply, right in zip(
            ("Initial", "Critic"), row["replies"], row["right"], strict=False
        )
    ]


def shorten(text: str) -> str:
    text = display.one_line(text)
    return text if len(text) <= _HEAD + _TAIL + 7 else f"{text[:_HEAD]} [...] {text[-_TAIL:]}"


def _picture(run: Path) -> str:
    later = f"ral-recrit plot {run} (in a checkout, python -m tools plot)"
    if not find_spec("matplotlib"):
        return f"For a picture: pip install matplotlib, then {later}"
    from tools.runs import plot

    try:
        plot.draw([run], run / "plot.png")
    except (UserError, OSError) as error:  # the training is done, and must not end in a failure
        return f"No picture: {error}\nTo draw it later: {later}"
    return f"Picture: {run / 'plot.png'}"
