"""The experiments' command: what it reports, how it tunes, and that it resumes."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from helpers import ROOT
from run_folders import write_run

import cli
import ral
import recrit
from bench import real_recrit, reproduce
from data.tasks import multiply
from run import plot


def test_a_table_gives_the_last_step_and_not_the_best(tmp_path):
    def seed(number, *accuracies):
        metrics = [{"step": step, "eval/accuracy": a} for step, a in enumerate(accuracies)]
        metrics[1:1] = [{"step": 1, "judge/skipped": 1.0}, {"step": 2, "judge/skipped": 0.0}]
        return write_run(tmp_path / str(number), metrics=metrics)

    runs = {"ral": [seed(0, 0.1, 0.9, 0.4), seed(1, 0.3, 0.9, 0.6)]}
    table = reproduce._table(runs, {"ral": 1e-4}, ["eval/accuracy", "judge/skipped"])
    assert table.splitlines()[2:] == [
        "| at step 0 | - | 0.200 (0.10, 0.30) | - |",
        "| ral | 0.0001 | 0.500 (0.40, 0.60) | 0.500 (0.50, 0.50) |",
    ]


def test_an_ablation_keeps_the_rate_that_won_on_the_tuning_problems(tmp_path):
    low, high = reproduce._ARMS["ral"][1]
    for lr, accuracy in ((low, 0.3), (high, 0.5)):
        run = reproduce._run(tmp_path, "ral", lr, reproduce._TUNING_SEED)
        assert "--eval-data" in run.arguments
        write_run(run.folder, metrics=[{"step": 1, "eval/accuracy": accuracy}])
        (run.folder / "model").mkdir()
    assert reproduce._tune(tmp_path, ["no-replay"], jobs=1) == {"no-replay": high}


def test_no_tuning_problem_is_reported_or_trained_on(tmp_path):
    reproduce._prepare(tmp_path, [])
    rows = (tmp_path / "tuning.jsonl").read_text().splitlines()
    tuning, task = {json.loads(row)["question"] for row in rows}, multiply.load(digits=2)
    assert len(tuning) > 700
    assert not tuning & {example.question for example in task.train + task.held_out}


@pytest.mark.parametrize("arm", reproduce._ARMS)
def test_every_arm_is_a_valid_command(arm, tmp_path):
    script, *words = reproduce._run(tmp_path, arm, 1e-4, seed=0).arguments
    groups = {"ral.py": ral, "recrit.py": recrit}[script]._Flags.__annotations__.values()
    assert cli.parse(words, "", *groups)["lr"] == 1e-4


@pytest.mark.slow
def test_it_runs_draws_and_does_not_repeat_itself(small_model, tmp_path, monkeypatch, capsys):
    tiny = f"ral.py --model {small_model} --digits 1 --steps 1 --eval-size 4 --max-new-tokens 8"
    monkeypatch.setattr(reproduce, "_ARMS", {"tiny": (tiny, (1e-4,))})
    monkeypatch.setattr(reproduce, "_EXPERIMENTS", {"trial": ("tiny", "eval/accuracy reward")})
    monkeypatch.setattr(reproduce, "_SEEDS", (0,))
    monkeypatch.setattr(reproduce.toy, "folder", lambda name: None)
    monkeypatch.setattr(sys, "argv", ["reproduce.py", "--out", str(tmp_path)])
    reproduce.main()
    first = capsys.readouterr().out
    assert first.startswith("python ral.py") and "| tiny | 0.0001 | 0." in first
    assert (tmp_path / "trial.png").read_bytes().startswith(b"\x89PNG")
    reproduce.main()
    assert capsys.readouterr().out == first.partition("\n")[2]


def test_the_real_model_experiment_compares_both_arms_and_resumes(tmp_path, monkeypatch, capsys):
    def in_process(command):
        recrit.main(command[2:])
        return subprocess.CompletedProcess(command, 0)

    for name, numbers in [("train", range(2, 6)), ("dev", range(6, 8)), ("other", range(8, 10))]:
        rows = (json.dumps({"question": f"What is {n} * 2?", "answer": 2 * n}) for n in numbers)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    short = "--max-new-tokens 8 --device cpu"
    flags = "--train train.jsonl --held-out dev.jsonl --benchmarks other.jsonl --dtype float32"
    flags += f" --steps 2 --prompts 1 --group-size 2 {short}"
    tiny = str(ROOT / "tests" / "released" / "format-1" / "tiny")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["real_recrit.py", "--model", tiny, *flags.split()])
    monkeypatch.setattr(real_recrit, "_TEST", f"{real_recrit._TEST} {short}")
    monkeypatch.setattr(real_recrit, "subprocess", SimpleNamespace(run=in_process))
    monkeypatch.setattr(plot, "draw", lambda *_: None)
    real_recrit.main()
    first = capsys.readouterr().out
    assert first.count("B - A") == 6 and len(re.findall("all, opposing +critic +2 ", first)) == 6
    assert "all, neutral" not in first
    assert (tmp_path / "runs" / "real-recrit" / "final" / "adapter").is_dir()
    real_recrit.main()
    again = capsys.readouterr().out
    assert again.startswith("\nA: ") and first.endswith(again)
    monkeypatch.setattr(sys, "argv", [*sys.argv, "--arms", "continued", "balanced"])
    real_recrit.main()
    assert re.search(r"continued at step 2\.\nChanged: --correction was 2", capsys.readouterr().out)
    monkeypatch.setattr(sys, "argv", [*sys.argv, "--rows", "1"])
    with pytest.raises(cli.UserError, match="held-out-before was run with other flags"):
        real_recrit.main()
