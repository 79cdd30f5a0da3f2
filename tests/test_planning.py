"""Presets, --dry-run, the memory estimate and the warnings about settings."""

import json
import re

import pytest
import torch
from helpers import random_lm

import model
import ral
import recrit
from cli import UserError
from model import freezing, recompute, toy
from run import start, tasks
from run.planning import shapes


@pytest.fixture(autouse=True)
def nothing_is_loaded(monkeypatch, tmp_path):
    def refuse(name, *_, **__):
        raise AssertionError(f"{name} was opened")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(model, "load_config", refuse)
    monkeypatch.setattr(toy, "folder", refuse)
    yield
    assert not (tmp_path / "runs").exists()


@pytest.fixture
def plan(capsys):
    def planned(script, flags):
        with pytest.raises(SystemExit) as end:
            script.main(["--dry-run", *flags.split()])
        text = capsys.readouterr().out
        assert end.value.code == 0
        return text, json.loads(text.splitlines()[-1])

    return planned


def started(flags, script=ral):
    return start.start(script.__name__, ["--device", "cpu", *flags.split()], None, script._Flags)


def test_the_shapes_give_the_published_sizes():
    billions = {
        "Qwen/Qwen3-0.6B": 0.6,
        "Qwen/Qwen3-1.7B": 1.7,
        "Qwen/Qwen3-8B": 8.2,
        "Qwen/Qwen3-32B": 32.8,
        "Qwen/Qwen3-235B-A22B": 235.1,
        "Qwen/Qwen3.5-4B": 4.2,
        "Qwen/Qwen3.5-9B": 9.0,
        "HuggingFaceTB/SmolLM2-1.7B-Instruct": 1.7,
    }
    assert {name: round(shapes.sizes(name).whole / 1e9, 1) for name in billions} == billions
    in_and_out = 2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 12288)  # q, o; k, v; the MLP
    assert shapes.sizes("Qwen/Qwen3-8B").adapters == 36 * in_and_out


@pytest.mark.parametrize(
    ("script", "flags", "preset", "also"),
    [
        (ral, "--gpu-memory 79", "paper", "Qwen3-1.7B"),
        (ral, "--gpu-memory 11.6", "small", "Qwen3-0.6B"),
        (ral, "--gpu-memory 8", "toy", "12 GB"),
        (recrit, "--gpu-memory 79", "small", "Qwen3-14B"),
        (recrit, "--gpus 8", "paper", "--prompts 64"),
    ],
)
def test_the_preset_follows_the_gpus(plan, script, flags, preset, also):
    text, summary = plan(script, flags)
    assert text.startswith(f"Preset {preset}") and also in text and summary["fits"]


@pytest.mark.parametrize("script", [ral, recrit])
@pytest.mark.parametrize(("size", "gib", "too_few"), [(4, 16, 8), (8, 24, 16)])
def test_real_models_fit_one_card_with_adapters(plan, script, size, gib, too_few):
    flags = f"--model Qwen/Qwen3-{size}B --max-new-tokens 1024"
    text, summary = plan(script, f"{flags} --gpu-memory {gib}")
    assert "adapters of rank" in text and summary["fits"]
    assert too_few < summary["memory_gib"] <= gib and summary["disk_gib"] > 4 * size


def test_a_plan_that_does_not_fit_says_so_and_needs_no_data(plan):
    text, summary = plan(ral, "--task nih --preset paper --gpus 8 --gpu-memory 79")
    assert "235B" in text and "does not fit" in text and not summary["fits"]


def test_a_dry_run_counts_the_users_rows_and_takes_an_encoder_as_judge(plan, tmp_path):
    rows = [{"prompt": f"Say {n}.", "reference": f"It is {n}."} for n in range(100)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    text, summary = plan(ral, "--task custom --data rows.jsonl --gpu-memory 16")
    counts = re.search(r"Rows: (\d+) to train on and (\d+) held out", text).groups()
    assert sum(map(int, counts)) == 100 and "MiniLM" in text and summary["fits"]


def test_planning_flags_need_a_dry_run():
    with pytest.raises(UserError, match="--dry-run"):
        started("--gpus 2")


def test_every_task_has_every_preset():
    for task in tasks.RAL_TASKS.values():
        assert {"toy", "small", "paper"} <= task.PRESETS.keys()
        assert task.PRESETS["small"]["lora_rank"]


def test_a_toy_is_sized_without_being_built():
    flags, run = started("--judge-model toy-large")
    start.check_models(run.plan, flags.compute)
    assert shapes.sizes("toy-large").whole == shapes.sizes("toy").whole + shapes.sizes("toy").layer


def test_adapters_raise_a_presets_rates_but_not_the_users_or_an_encoders():
    def rates(flags):
        settings = started(flags)[0]
        return settings.update.lr, settings.judging.judge_lr

    lr, judge_lr = rates("--preset paper")
    assert rates("--preset paper --lora-rank 8") == pytest.approx((10 * lr, 10 * judge_lr))
    assert rates("--preset paper --lora-rank 8 --lr 3e-6") == pytest.approx((3e-6, 10 * judge_lr))
    lr, judge_lr = rates("--task custom --preset small")
    assert rates("--task custom --preset small --lora-rank 0") == pytest.approx((lr / 10, judge_lr))
    assert rates("--task custom") == (2e-4, 2e-5)
    assert rates("--task custom --judge-head likelihood") == (2e-4, 2e-4)
    assert rates("--task custom --judge-head likelihood --lora-rank 0") == (2e-5, 2e-5)


def test_an_encoder_cannot_be_the_generator():
    flags, run = started("--model sentence-transformers/all-MiniLM-L6-v2")
    with pytest.raises(UserError, match="cannot write"):
        start.check_models(run.plan, flags.compute)


@pytest.mark.parametrize(
    ("script", "flags", "expected"),
    [
        (ral, "", None),
        (recrit, "--group-size 2 --top-k 2 --updates 2 --clip-low 0.1", None),
        (ral, "--supervised --top-k 1", None),
        (ral, "--group-size 1", "--group-size 1 .* nothing can be learned"),
        (recrit, "--top-k 1", "--top-k 1 .* nothing can be learned"),
        (recrit, "--lr 0", "--lr 0"),
        (ral, "--reward verifier --judge-lr 1", "--judge-lr has no effect with --reward verifier"),
        (recrit, "--eval-only --lr 0 --beta 1", "--lr, --beta have no effect with --eval-only"),
        (recrit, "--rollout sync --completion-ratio 0.5", "--completion-ratio has no effect"),
        (recrit, "--tail kept", "--tail has no effect with --completion-ratio 1"),
        (recrit, "--tail kept --completion-ratio 0.5", None),
        (recrit, "--model-url http://127.0.0.1:1/v1 --model m --steps 3", "with --model-url"),
        (ral, "--clip-high 0.3", "--clip-high has no effect with --updates 1"),
    ],
)
def test_futile_and_idle_settings_get_one_warning(script, flags, expected, capsys):
    started(f"--preset toy {flags}", script)
    warned = re.findall("warning: .*", capsys.readouterr().out)
    assert len(warned) == bool(expected) and all(re.search(expected, line) for line in warned)


@pytest.mark.parametrize(
    ("has_it", "flags", "warns"),
    [(False, "", True), (True, "", False), (False, "--eval-only", False)],
)
def test_training_in_bfloat16_on_a_cpu_without_it_gets_a_warning(
    has_it, flags, warns, monkeypatch, capsys
):
    monkeypatch.setattr(freezing, "cpu_has_bfloat16", lambda: has_it)
    started(f"--preset toy --dtype bfloat16 {flags}")
    assert ("lacks bfloat16" in capsys.readouterr().out) == warns


def kept_for_backward(learner, tokens):
    """Bytes that autograd holds after a forward pass, the weights apart."""
    kept = {}

    def count(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        result = learner.logprobs([([1] * (tokens - 1), [2, 3])])
    weights = {weight.untyped_storage().data_ptr() for weight in learner.parameters()}
    return sum(size for place, size in kept.items() if place not in weights), result


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_layers_activations_are_estimated_within_a_fifth(family, rank, dtype, monkeypatch):
    monkeypatch.setattr(freezing, "cpu_has_bfloat16", lambda: True)
    compute = model.Compute(device="cpu", dtype=dtype, lora_rank=rank, gradient_checkpointing="off")
    lms = [random_lm(family, num_hidden_layers=n, intermediate_size=96) for n in (1, 2)]
    weights = sum(weight.numel() for weight in lms[0].model.layers[0].parameters())
    one, two = (kept_for_backward(model.Model(lm, compute), 520)[0] for lm in lms)
    size = getattr(torch, dtype).itemsize
    estimate = recompute.layer_bytes(lms[0].config, weights, 520, size, bool(rank))
    assert estimate == pytest.approx(two - one, rel=0.2)


@pytest.mark.parametrize(("room", "recomputed"), [(0.5, 3), (2.5, 1), (9, 0)])
def test_only_the_layers_that_do_not_fit_are_recomputed(room, recomputed, monkeypatch):
    lm, runs = random_lm("qwen3", num_hidden_layers=3), []
    each = recompute.layer_bytes(lm.config, 0, 20, 4, False)
    monkeypatch.setattr(recompute, "cpu_room", lambda *_: room * each)
    for layer in lm.model.layers:
        layer.input_layernorm.register_forward_hook(lambda *_: runs.append(1))
    learner = model.Model(lm, model.Compute(device="cpu"))
    learner.backward(learner.logprobs([([1] * 20, [2])])[0].sum())
    assert len(runs) == 3 + recomputed
