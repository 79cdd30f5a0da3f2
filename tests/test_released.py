"""The run folders that a release wrote open whole."""

import importlib
import shutil

import pytest
from helpers import ROOT, lines, weights
from safetensors.torch import load_file

RELEASED = ROOT / "tests" / "released"


@pytest.mark.parametrize(("script", "prefix"), [("ral", "generator/"), ("recrit", "")])
def test_a_format_1_run_opens_whole_and_trains_on(script, prefix, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "format-1", tmp_path / "stored"))
    main, before = importlib.import_module(script).main, lines(script)
    stored = load_file(f"{script}/checkpoints/step-00000002/rank-0.safetensors")

    main(["--resume", script, "--device", "cpu"])
    assert all(w.equal(stored[prefix + name]) for name, w in weights(f"{script}/model").items())
    if script == "ral":
        assert all(w.equal(stored[f"judge/{n}:average"]) for n, w in weights("ral/judge").items())

    main(["--resume", script, "--device", "cpu", "--steps", "3"])
    assert lines(script)[:-2] == before and [row["step"] for row in lines(script)[-2:]] == [3, 3]
    assert script == "recrit" or "judge/replay_accuracy" in lines(script)[-2]
