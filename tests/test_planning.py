"""Presets, --help, --dry-run, and the memory estimate."""

import json
import os
import pkgutil
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from helpers import qwen_tokenizer, random_lm
from run_folders import TINY, dry_run, hurry_clock, parsed, quick, saved_settings, without_the_hub

import judge
import model
import ral
import recrit
from model import UserError, toy, trainer
from run import flags as run_flags
from tools import ral_full, recrit_full, tasks
from tools.planning import shapes
from tools.ral_settings import ENCODER
from tools.runs.full import FullRun

PRESETS = "toy", "quick", "small", "paper"
TASKS = [found.name for found in pkgutil.iter_modules(tasks.__path__)]


@pytest.fixture(autouse=True)
def nothing_is_fetched_or_built(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    without_the_hub(monkeypatch, tmp_path)
    monkeypatch.setattr(toy, "folder", lambda name: pytest.fail(f"{name} was built"))
    yield
    assert not (tmp_path / "runs").exists()


@pytest.fixture
def plan(capsys):
    def planned(script, flags, *more):
        text = dry_run(script, capsys, *flags.split(), *more)
        return text, json.loads(text.splitlines()[-1])

    return planned


@pytest.fixture
def weightless(tmp_path):
    """A model's folder with no weights. A byte is a token, and Qwen3's template can think."""

    def weightless(context):
        tokenizer, folder = qwen_tokenizer("qwen3"), tmp_path / f"context-{context}"
        lm = random_lm("qwen3", vocab_size=len(tokenizer), max_position_embeddings=context)
        lm.config.save_pretrained(folder), tokenizer.save_pretrained(folder)
        return folder

    return weightless


def shown(text):
    """A dry run's settings: each flag's value, as it would be typed."""
    block = text.partition("\nSettings:\n")[2].partition("\n\n")[0]
    return dict(line.strip().partition(" ")[::2] for line in block.splitlines())


def write_sums():
    Path("rows.csv").write_text("question,answer\n1 + 1?,2\n1 + 2?,3\n1 + 3?,4\n")


def write_examples(folder, count, length):
    """The flags for so many rows to train on, whose references have `length` bytes."""
    for name, numbers in [("train", range(count)), ("held", range(count, count + 4))]:
        rows = ({"prompt": f"Say {n}.", "reference": f"{n}".ljust(length, "x")} for n in numbers)
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "--task custom --data train.jsonl --eval-data held.jsonl"


def started(flags, script=ral):
    return parsed(script, "--device", "cpu", *flags.split())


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
        (ral, "--gpu-memory 79", "small", "Qwen3-1.7B"),
        (ral, "--gpu-memory 11.6", "quick", "Qwen3-1.7B"),
        (ral, "--gpu-memory 8", "toy", "Model toy"),
        (ral, "--gpu-memory 79 --preset paper", "paper", "Qwen3-0.6B"),
        (recrit, "--gpu-memory 79", "small", "Qwen3-1.7B"),
        (recrit, "--gpus 8", "small", "--prompts 64"),
        (recrit, "--gpus 8 --preset paper", "paper", "Qwen3.5-4B"),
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
    text, summary = plan(ral, "--task custom --data rows.jsonl")
    counts = re.search(r"Rows: (\d+) to train on and (\d+) held out", text).groups()
    assert sum(map(int, counts)) == 100 and "MiniLM" in text and summary["fits"]
    text, _ = plan(ral, "--task custom --data rows.jsonl --supervised")
    assert "200 steps of 16 rows." in text


def test_on_a_gpu_writing_is_the_papers_method_after_a_warm_start():
    for preset in ("quick", "small"):
        settings = started(f"--task custom --preset {preset}")
        assert settings.models["judge_model"] == settings.model and not settings.no_think
        assert (settings.judge_head, settings.judge_reward) == ("verdict", "probability")
        assert 16 * settings.warm_start >= 4000 and settings.max_skips


def test_a_dry_run_refuses_a_verifier_that_the_task_lacks(tmp_path):
    with pytest.raises(UserError, match="no verifier"):
        ral.main(f"{write_examples(tmp_path, 6, 9)} --reward verifier --dry-run".split())


def test_a_real_judge_leaves_the_toy_as_the_generator():
    assert started(f"--judge-model {ral.SMOL}").model == "toy"


def test_planning_flags_need_a_dry_run():
    with pytest.raises(UserError, match="--dry-run"):
        started("--gpus 2")


@pytest.mark.parametrize("task", TASKS)
def test_every_task_has_every_preset(task):
    found = {name: started(f"--task {task} --preset {name}") for name in PRESETS}
    assert [settings.preset for settings in found.values()] == list(PRESETS)
    assert found["quick"].lora_rank and found["small"].lora_rank


@pytest.mark.parametrize(
    ("script", "flags"), [(recrit, "--data rows.csv"), *((ral, f"--task {task}") for task in TASKS)]
)
def test_a_larger_gpu_changes_neither_the_model_nor_the_recipe(plan, monkeypatch, script, flags):
    monkeypatch.setattr(tasks, "load", tasks.without_rows)  # some take seconds to generate
    write_sums()
    names = "model lora-rank reward advantages averaging beta"
    names += " judge-model judge-head judge-reward sameness" * (script is ral)
    recipes = []
    for gib, preset in [(12, "quick"), (16, "quick"), (24, "small"), (48, "small"), (80, "small")]:
        text, summary = plan(script, f"{flags} --gpu-memory {gib}")
        assert shown(text)["--preset"] == preset and summary["fits"]
        recipes.append({name: shown(text).get(f"--{name}") for name in names.split()})
    assert recipes == recipes[:1] * 5 and recipes[0]["model"] == "Qwen/Qwen3-1.7B"


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(("full", "task"), [(recrit_full, None), *((ral_full, t) for t in TASKS)])
def test_a_preset_holds_only_flags_that_could_be_typed(full, task, preset):
    column = full.preset(preset, {"task": task, "model": ral.SMOL}, 2)
    values = {name: v for name, v in column.items() if v is not None and v is not False}
    words = " ".join(run_flags.as_flag(*item) for item in values.items()).split()
    assert run_flags.read(words, None, full.Settings) == values
    assert values["model"] in (*shapes.SHAPES, "toy")


def test_a_flag_is_shown_as_a_shell_takes_it():
    text = "Put it inside <answer></answer>."
    assert shlex.split(run_flags.as_flag("instruction", text)) == ["--instruction", text]


def test_the_small_preset_needs_no_datasets(plan, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    text, _ = plan(recrit, "--preset small")
    assert "generated science" in text and "Rows: 8,000 to train on" in text
    assert "  --steps 300\n" in text  # three passes over them would be 3,000


# Fitting a preset to the model and the data.


def test_a_dry_run_prints_what_the_run_then_saves_and_each_change_is_said(
    plan, small_encoder, tmp_path, capsys
):
    flags = write_examples(tmp_path, 6, 9) + " --device cpu --steps 1 --prompts 1 --lora-rank 0"
    flags += " --misfit 0"  # which first trains a model of its own, for seconds
    models = "--model", TINY, "--judge-model", small_encoder, "--embedding-model", "none"
    text, _ = plan(ral, flags, *models, "--out", "run")
    assert not (tmp_path / "run").exists()
    ral.main([*flags.split(), *models, "--out", "run"])
    log, saved = capsys.readouterr().out, saved_settings(tmp_path / "run")
    in_force = {n: v for n, v in saved.items() if v is not False and v not in (None, [])}
    assert shown(text) == dict(
        run_flags.as_flag(*item).partition(" ")[::2] for item in in_force.items()
    )

    preset = run_flags.defaults(ral_full.Settings) | ral_full.preset("toy", {"task": "custom"}, 1)
    preset = json.loads(json.dumps(preset))
    untyped = (
        saved.keys() - run_flags.read([*flags.split(), *models], None, ral_full.Settings).keys()
    )
    changed = {name: saved[name] for name in untyped - {"preset"} if saved[name] != preset[name]}
    assert changed == {"max_new_tokens": 32, "warm_start": 1, "lr": 1e-4, "warm_start_lr": 1.5e-4}
    for said in (log, text.partition("Settings:")[0]):
        assert all(
            re.search(f"[:,] {run_flags.as_flag(*item)}[,.]", said) for item in changed.items()
        )


def test_long_references_get_more_room_and_fewer_steps(plan, weightless, tmp_path):
    def fitted(length):
        flags = write_examples(tmp_path, 800, length) + " --preset toy"
        found = shown(plan(ral, flags, "--model", weightless(4096))[0])
        return int(found["--steps"]), int(found["--max-new-tokens"])

    (many, short), (few, long) = fitted(20), fitted(300)
    assert many == ral_full.preset("toy", {"task": "custom"}, 1)["steps"] > 3 * few
    assert 20 < short < 300 < long


@pytest.mark.parametrize(
    ("preset", "rows", "steps"),
    [("toy", 5, 1), ("toy", 32, 4), ("toy", 400, 50), ("small", 128, 16), ("small", 800, 100)],
)
def test_a_warm_start_reads_a_small_file_about_twice(plan, tmp_path, preset, rows, steps):
    text, _ = plan(ral, f"{write_examples(tmp_path, rows, 20)} --preset {preset}", "--model", TINY)
    assert shown(text)["--warm-start"] == str(steps)


@pytest.mark.parametrize(
    ("script", "flags", "context", "lengths"),
    [
        (ral, "", 8192, ("2048", "1536")),
        (ral, "", 1024, ("512", "384")),
        (ral, "--max-new-tokens 600", 1024, ("600", "450")),
        (recrit, "", 2048, ("512", "384")),
    ],
)
def test_a_presets_lengths_follow_a_short_context(
    plan, weightless, script, flags, context, lengths
):
    write_sums()
    flags += " --preset small" + " --data rows.csv" * (script is recrit)
    text, _ = plan(script, flags, "--model", weightless(context))
    assert (shown(text)["--max-new-tokens"], shown(text)["--max-thinking-tokens"]) == lengths
    assert (f"context has {context} tokens: --max-new-tokens 512" in text) == ("512" in lengths)


def test_a_model_that_cannot_think_gets_no_thinking_cap(plan, weightless):
    folder = weightless(8192)
    for file in folder.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("think>", "unused>"))
    (folder / "chat_template.jinja").write_text(qwen_tokenizer("qwen2_5").chat_template)
    text, _ = plan(ral, "--preset small", "--model", folder)
    assert "no think block to cap" in text and shown(text)["--max-thinking-tokens"] == "0"


# What a command says.


@pytest.fixture
def helped(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")  # so that no value is broken across lines

    def helped(script, flags):
        """The value in brackets, or None, for each flag that is listed."""
        with pytest.raises(SystemExit) as end:
            script.main(["--device", "cpu", *flags.split()])
        assert end.value.code == 0
        entries = re.findall(r"(?m)^  (--[\w-]+)(.*(?:\n   .*)*)", capsys.readouterr().out)
        values = (re.search(r" \[([^\[]+)\]$", " ".join(text.split())) for _, text in entries)
        return {name: value and value[1] for (name, _), value in zip(entries, values, strict=True)}

    return helped


@pytest.mark.parametrize("script", [ral, recrit])
def test_help_lists_the_first_flags_and_help_all_every_one(helped, script):
    first, every = helped(script, "--help"), helped(script, "--help-all")
    assert 15 <= len(first) <= 25 and first.items() < every.items()
    assert {"--model", "--data", "--resume", "--dry-run"} <= first.keys()
    assert every.keys() == {
        *map(
            run_flags.spell,
            run_flags.defaults({ral: ral_full, recrit: recrit_full}[script].Settings),
        ),
        "--think",
        "--no-brief",
    } | ({"--no-planted", "--no-insisting"} if script is recrit else set())


@pytest.mark.parametrize(
    ("script", "flags", "expected"),
    [
        (ral, "--help", {"--model": "toy", "--steps": "800"}),
        (ral, "--task custom --help", {"--judge-model": ENCODER, "--no-think": "on"}),
        (ral, "--task custom --lora-rank 0 --help", {"--lr": "0.0001", "--steps": "40"}),
        (ral, "--help-all", {"--beta": "0.0", "--advantages": "centred"}),
        (recrit, "--help-all", {"--beta": "0.0", "--advantages": "scaled"}),
    ],
)
def test_help_shows_what_the_command_would_get(helped, plan, script, flags, expected):
    found = helped(script, flags)
    assert found.items() >= expected.items()
    planned = shown(plan(script, "--device cpu " + flags.partition("--help")[0])[0])
    values = {name: value for name, value in found.items() if value and name != "--dtype"}
    assert values == {name: planned[name] or "on" for name in values}


@pytest.mark.skipif(torch.cuda.is_available(), reason="this PyTorch can use its GPU")
@pytest.mark.parametrize(
    ("device", "is_hidden", "warns"),
    [("auto", False, True), ("cpu", False, False), ("auto", True, False)],
)
def test_a_driver_that_torch_cannot_use_is_said_first(
    tmp_path, monkeypatch, capsys, device, is_hidden, warns
):
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "" if is_hidden else "0")
    ral.main(quick("ral", tmp_path / "run", "--steps", 0, "--device", device))
    before, training, _ = capsys.readouterr().out.partition("rows to train on")
    assert training and ("cannot use this machine's NVIDIA GPU" in before) == warns


def test_a_slow_run_gives_the_time_left_and_a_quick_one_nothing(tmp_path, monkeypatch, capsys):
    hurry_clock(monkeypatch, "model.ranks", 0)
    recrit.main(quick("recrit", tmp_path / "quick", "--steps", 1))
    assert not re.search(r"(step|dialogue|question) \d+ of", capsys.readouterr().err)
    hurry_clock(monkeypatch, "model.ranks", 60)
    ral.main(quick("ral", tmp_path / "ral", "--steps", 3, "--eval-every", 0))
    assert re.search(r"(?m)^step 2 of 3, reward .*, about [\d:]+ left$", capsys.readouterr().err)


@pytest.mark.parametrize("script", [ral, recrit])
def test_a_slow_evaluation_shows_its_progress(tmp_path, monkeypatch, capsys, script):
    hurry_clock(monkeypatch, "model.ranks", 60)
    script.main(quick(script.__name__, tmp_path / "run", "--eval-only", "--eval-size", 8))
    results, progress = capsys.readouterr()
    assert "step 0, held out" in results and " left" not in results
    assert re.search(r"(?m) \d of 8, about [\d:]+ left$", progress)


def test_the_toy_has_read_the_judges_prompt():
    assert judge.PROMPT == toy.JUDGE_PROMPT


# Models, rates and warnings.


def test_a_toy_is_sized_without_being_built(plan):
    assert plan(ral, "--device cpu --judge-model toy-large")[1]["fits"]
    assert shapes.sizes("toy-large").whole == shapes.sizes("toy").whole + shapes.sizes("toy").layer


def test_adapters_raise_a_presets_rates_but_not_the_users_or_an_encoders():
    def rates(flags):
        settings = started(flags)
        return settings.lr, settings.judge_lr

    lr, judge_lr = rates("--preset paper")
    assert rates("--preset paper --lora-rank 8") == pytest.approx((10 * lr, 10 * judge_lr))
    assert rates("--preset paper --lora-rank 8 --lr 3e-6") == pytest.approx((3e-6, 10 * judge_lr))
    assert rates("--task custom") == (1e-3, 2e-5)
    assert rates("--task custom --lora-rank 0") == (1e-4, 2e-5)
    assert rates("--task custom --judge-head likelihood") == (1e-3, 2e-4)
    assert rates("--task custom --judge-head likelihood --lora-rank 0") == (1e-4, 2e-5)


@pytest.mark.parametrize("more", [[], ["--dry-run"]])
def test_an_encoder_cannot_be_the_generator(more):
    with pytest.raises(UserError, match="cannot write"):
        ral.main(["--device", "cpu", "--model", ENCODER, *more])


@pytest.mark.parametrize(
    ("has_it", "flags", "warns"),
    [(False, "", True), (True, "", False), (False, "--eval-only", False)],
)
def test_training_in_bfloat16_on_a_cpu_without_it_gets_a_warning(
    has_it, flags, warns, monkeypatch, capsys
):
    monkeypatch.setattr(model.settings, "cpu_has_bfloat16", lambda: has_it)
    FullRun(started(f"--preset toy --model {TINY} --dtype bfloat16 {flags}"))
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
    monkeypatch.setattr(model.settings, "cpu_has_bfloat16", lambda: True)
    compute = model.Compute(device="cpu", dtype=dtype, lora_rank=rank, gradient_checkpointing="off")
    lms = [random_lm(family, num_hidden_layers=n, intermediate_size=96) for n in (1, 2)]
    weights = sum(weight.numel() for weight in lms[0].model.layers[0].parameters())
    one, two = (kept_for_backward(model.Model(lm, compute), 520)[0] for lm in lms)
    size = getattr(torch, dtype).itemsize
    estimate = trainer.layer_bytes(lms[0].config, weights, 520, size, bool(rank))
    assert estimate == pytest.approx(two - one, rel=0.2)


@pytest.mark.parametrize(("room", "recomputed"), [(0.5, 3), (2.5, 1), (9, 0)])
def test_only_the_layers_that_do_not_fit_are_recomputed(room, recomputed, monkeypatch):
    lm, runs = random_lm("qwen3", num_hidden_layers=3), []
    each = trainer.layer_bytes(lm.config, 0, 20, 4, False)
    monkeypatch.setattr(trainer, "cpu_room", lambda *_: room * each)
    for layer in lm.model.layers:
        layer.input_layernorm.register_forward_hook(lambda *_: runs.append(1))
    learner = model.Model(lm, model.Compute(device="cpu"))
    learner.backward(learner.logprobs([([1] * 20, [2])])[0].sum())
    assert len(runs) == 3 + recomputed
