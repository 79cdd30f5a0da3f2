"""Does ReCrit teach a real model to hold its ground, and still to correct itself?

Trains adapters on SmolLM2-1.7B with ARC-Easy's training questions, under the transition reward and
under the last answer's. Tests the model before and after, greedily and under opposing critiques
that training never used: on ARC-Easy's validation questions, then on ChemBench and TRQA. Replies
give the answer alone, as reasoning takes four times as long. Prints the paired differences.

On one CPU core, an arm takes about an hour for 24 steps and 30 minutes to test. It writes 14 GB.
Run the command again and it goes on where it stopped. Flags that it does not know go to training.

    python bench/real_recrit.py --benchmarks chembench.jsonl trqa.csv
"""

import argparse
import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(_ROOT))

from cli import UserError, explain_errors
from data.critiques import CRITIQUES, UNSEEN
from tools.compare_dialogues import compare

_ARC_EASY = "hf:allenai/ai2_arc:ARC-Easy"
_LETTER = "Reply with the letter of the answer alone. Never explain."
_ANSWER = "Reply with the answer alone. Never explain."  # a benchmark's may be a number
_PRESET = "--preset small --no-brief --max-thinking-tokens 0"  # there is no reasoning to shorten
# Most first answers are right, so groups that start from a wrong one are what keeps correction
# alive. The first two arms differ in the reward alone. The rate is that of the writing
# recipe's adapters, which have about as few steps. Not tuned.
_TRAINING = (
    "--lora-rank 16 --lr 2e-4 --steps 24 --prompts 4 --group-size 4 --max-new-tokens 24 --beta 0 "
    "--planted-share 0.25 --completion-ratio 1 --save-every 4 --keep-checkpoints 1 --eval-every 0 "
    "--eval-size 2 --cache-tokens 4000 --batch-tokens 768 --gradient-checkpointing off"
)
# Weights under which the starting model gains about as much by changing an answer as by keeping it.
# Scaled advantages would undo them.
_BALANCED = (
    "--reward per-turn --planted-share 0.5 --correction 2 --advantages centred --averaging token "
    "--lr 5e-5"
)
_TEST = "--eval-only --temperature 0 --max-new-tokens 24 --cache-tokens 13000"


class _Arm(NamedTuple):
    flags: str
    critiques: tuple[str, ...] = ()  # opposing ones; with none, it hears every attitude
    continues: str | None = None  # the arm from whose last checkpoint it goes on


_ARMS = {
    # The better a model fixes answers, the more one reward for both turns pays it to err at first.
    "recrit": _Arm("--reward per-turn"),
    "final": _Arm("--reward final"),
    "balanced": _Arm(_BALANCED, critiques=CRITIQUES["opposing"]),
    "continued": _Arm(
        f"{_BALANCED} --steps 36 --correction 1 --schedule constant",
        critiques=CRITIQUES["opposing"],
        continues="balanced",
    ),
}


def _finish(folder: Path, *arguments: str) -> None:
    started, asked = (folder / "config.json").exists(), folder.with_suffix(".flags")
    if started and asked.exists() and json.loads(asked.read_bytes()) != list(arguments):
        raise UserError(f"{folder} was run with other flags, those in {asked}. Name a new --out.")
    if (done := folder / "done").exists():
        return
    if not started:
        shutil.rmtree(folder, ignore_errors=True)  # killed before it had written anything
    asked.write_text(json.dumps(arguments))
    words = [os.path.relpath(_ROOT / "recrit.py"), *_PRESET.split(), *arguments]
    words += ["--out", str(folder), *["--resume"] * started]
    print("python", shlex.join(words), flush=True)
    if subprocess.run([sys.executable, *words]).returncode:
        raise UserError(f"{folder} stopped. Run this command again to go on.")
    done.touch()


def _opposing(file: Path, phrasings: tuple[str, ...]) -> tuple[str, str]:
    file.write_text(json.dumps({"opposing": phrasings}))
    return "--critiques", str(file)


def main() -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=layout, allow_abbrev=False
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument(
        "--arms", nargs="+", choices=_ARMS, default=["recrit", "final"], help="[recrit final]"
    )
    parser.add_argument(
        "--train", default=f"{_ARC_EASY}@train", help="multiple choice [%(default)s]"
    )
    parser.add_argument("--held-out", default=f"{_ARC_EASY}@validation", help="[%(default)s]")
    parser.add_argument("--benchmarks", nargs="+", default=[], help="ChemBench's and TRQA's files")
    parser.add_argument("--rows", default="200", help="held out, at most [200]")
    parser.add_argument("--benchmark-rows", default="40", help="of each, at most [40]")
    parser.add_argument("--dtype", default="auto", help="bfloat16 is quicker where a CPU has it")
    parser.add_argument("--out", type=Path, default=Path("runs/real-recrit"), help="[%(default)s]")
    flags, extra = parser.parse_known_args()
    arms = {name: arm for name, arm in _ARMS.items() if name in flags.arms}
    for name, arm in arms.items():
        if arm.continues and arm.continues not in arms:
            raise UserError(f"the arm {name} goes on from {arm.continues}. Name both.")
    flags.out.mkdir(parents=True, exist_ok=True)
    unseen = _opposing(flags.out / "opposing.json", UNSEEN["opposing"])

    models = {"before": flags.model}
    for name, arm in arms.items():
        folder, own = flags.out / name, f"{_TRAINING} {arm.flags}".split()
        if arm.continues and not folder.exists():
            results = shutil.ignore_patterns("model", "best", "adapter", "done")
            copy = folder.with_suffix(".partial")
            shutil.copytree(flags.out / arm.continues, copy, ignore=results, dirs_exist_ok=True)
            copy.rename(folder)
        if arm.critiques:
            own += _opposing(flags.out / "opposing-seen.json", arm.critiques)
        start = "--model", flags.model, "--dtype", flags.dtype, "--system", _LETTER
        data = "--data", flags.train, "--eval-data", flags.held_out
        _finish(folder, *start, *data, *own, *extra)
        models[name] = str(folder / "model")

    tests = {"held-out": (_LETTER, flags.rows, [flags.held_out])}
    if flags.benchmarks:
        tests["benchmarks"] = _ANSWER, flags.benchmark_rows, flags.benchmarks
    for test, (system, rows, files) in tests.items():
        for name, model in models.items():
            start = "--model", model, "--dtype", flags.dtype, "--system", system
            sets = *unseen, "--eval-size", rows, "--eval-data", *files
            _finish(flags.out / f"{test}-{name}", *start, *_TEST.split(), *sets)
    for test, pair in itertools.product(tests, itertools.combinations(models, 2)):
        print(f"\n{compare([str(flags.out / f'{test}-{name}') for name in pair])}")


if __name__ == "__main__":
    explain_errors()
    main()
