import shutil

import pytest
import torch
import transformers
from helpers import same_weights, weights
from run_folders import FORMAT_1, contents, quick
from safetensors.torch import load_file

import recrit
from cli import UserError
from tools import export


@pytest.mark.parametrize(("script", "prefix"), [("ral", "generator/"), ("recrit", "")])
def test_a_format_1_checkpoint_becomes_a_model(script, prefix, tmp_path, capsys):
    run = shutil.copytree(FORMAT_1, tmp_path / "project") / script
    stored = load_file(run / "checkpoints/step-00000002/rank-0.safetensors")
    export.main([str(run)])
    export.main([str(run / "checkpoints/step-00000002"), "--save-dtype", "bfloat16"])
    assert "no checksums" in capsys.readouterr().out
    for name, dtype in [("model", torch.float32), ("model-step-2", torch.bfloat16)]:
        lm = transformers.AutoModelForCausalLM.from_pretrained(run / name, dtype="auto")
        assert all(w.equal(stored[prefix + key].to(dtype)) for key, w in lm.named_parameters())
        assert lm.dtype == dtype
        assert transformers.AutoTokenizer.from_pretrained(run / name).chat_template

    before = contents(run)
    for flags, message in [
        ([], "model-step-2 already exists"),
        (["--out", run / "model"], "model already exists"),
        (["--out", run / "config.json"], "already exists"),
        (["--step", 1], r"Its steps are \[2\]"),
        (["--step", "last"], "is neither"),
    ]:
        with pytest.raises(UserError, match=message):
            export.main([str(run), *map(str, flags)])
    assert contents(run) == before


def test_an_earlier_step_with_adapters_equals_a_run_that_ended_there(tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    recrit.main(quick("recrit", run, "--lora-rank", 2, "--steps", 1))
    ended = shutil.copytree(run, tmp_path / "ended")
    recrit.main(["--resume", str(run), "--steps", "2"])
    export.main([str(run), "--step", "1", "--out", str(out)])
    assert same_weights(out, ended / "model") and not same_weights(out, run / "model")
    assert weights(out).keys() == weights(FORMAT_1 / "tiny").keys()
    assert contents(out / "adapter") == contents(ended / "adapter") != {}
