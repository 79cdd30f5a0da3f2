"""The model that the user gets is the one that was measured, and no work is lost on the way."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers
from helpers import lines, qwen_tokenizer, random_lm, run, same_weights
from run_folders import TINY, dry_run, hurry_clock, quick, without_the_hub
from safetensors.torch import load_file, save_file

import ral
import recrit
import sampler
from grpo import GRPO
from model import Model, UserError
from tools import compare, export, generate

ROWS = [(f"What is {a} * {b}?", f"It is {a * b}.") for a in range(2, 10) for b in range(2, 8)]


def write_rows(path, rows):
    lines = (json.dumps({"question": question, "answer": answer}) for question, answer in rows)
    path.write_text("\n".join(lines))
    return str(path)


def origin(model):
    return json.loads((model / "run.json").read_text())


def spy(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


@pytest.fixture(scope="module")
def write(small_model, small_encoder):
    def write(out, *more, rows=ROWS, judge=("--judge-model", small_encoder)):
        words = "--task custom --preset toy --device cpu --steps 2 --prompts 2 --group-size 4"
        words += " --lr 1e-3 --warm-start 2 --eval-every 1 --max-new-tokens 24 --lora-rank 2"
        data = write_rows(out.with_suffix(".jsonl"), rows)
        models = "--model", small_model, "--embedding-model", small_encoder, *judge
        ral.main([*words.split(), *models, "--data", data, "--out", str(out), *map(str, more)])
        return out

    return write


@pytest.fixture(scope="module")
def finished(write, tmp_path_factory):
    return write(tmp_path_factory.mktemp("runs") / "mine")


@pytest.fixture
def compared(small_encoder, tmp_path, monkeypatch, capsys):
    def compared(*words):
        monkeypatch.chdir(tmp_path)
        compare.main([*map(str, words), "--embedding-model", small_encoder, "--json"])
        compared.said = capsys.readouterr().out
        return json.loads(compared.said.splitlines()[-1])

    return compared


# best/


def test_a_model_that_writes_nothing_is_not_the_best(write, tmp_path, monkeypatch):
    (own := tmp_path / "own.py").write_text("def reward(answer): return -3 - len(answer) / 9")
    updates, draw = spy(monkeypatch, GRPO, "update"), sampler.Sampler.generate

    def falls_silent(*arguments, **named):
        samples = draw(*arguments, **named)
        for sample in samples[1:] if len(updates) == 2 else ():  # all but one, at the last step
            sample.stopped = False
        return samples

    monkeypatch.setattr(sampler.Sampler, "generate", falls_silent)
    out = write(tmp_path / "run", "--reward-fn", own, "--warm-start", 0, judge=())
    assert 0 < lines(out)[-1]["eval/valid"] < 0.2 and origin(out / "best")["step"] == 1


@pytest.mark.parametrize("changed", ["nothing", "reward", "module", "references"])
def test_scores_are_not_held_against_a_best_that_was_scored_otherwise(write, tmp_path, changed):
    (beside := tmp_path / f"beside_{changed}.py").write_text("SIZE = 5")
    program = f"from {beside.stem} import SIZE\ndef reward(answer): return SIZE"
    (own := tmp_path / "own.py").write_text(program)
    out = write(tmp_path / "run", "--reward-fn", own, "--warm-start", 0, "--steps", 1, judge=())
    if changed == "reward":
        own.write_text(program + " - 9")
    if changed == "module":
        beside.write_text("SIZE = 1")
    if changed == "references":
        write_rows(out.with_suffix(".jsonl"), [(q, f"So {answer}") for q, answer in ROWS])
    ral.main(["--resume", str(out), "--steps", "2"])
    assert len(list(out.glob("best-*"))) == (changed != "nothing")
    assert origin(out / "best")["score"] == (-4 if changed == "reward" else 5)


# Which model, and how it answers.


def test_generate_compare_and_the_adapter_are_all_of_the_last_step(finished, compared, capsys):
    generate.main([str(finished), "What is 2 * 3?"])
    assert f"{finished / 'model'}, step 2, greedily" in capsys.readouterr().err
    assert f"{finished}, step 2" in compared(finished) and origin(finished / "adapter")["step"] == 2
    assert origin(finished / "best/adapter") == origin(finished / "best")


@pytest.mark.parametrize(
    ("flags", "temperature"),
    [("A", 0), ("A --samples 2", 1), ("A --temperature 0.5", 0.5), ("--data ab.txt", 0)]
    + [("--data aa.txt", 1)],
)
def test_generate_is_greedy_unless_variety_is_called_for(
    finished, tmp_path, monkeypatch, flags, temperature
):
    monkeypatch.chdir(tmp_path)
    Path("ab.txt").write_text("a\nb\n"), Path("aa.txt").write_text("a\na\n")
    calls = spy(monkeypatch, sampler.Sampler, "generate")
    generate.main([str(finished), *flags.split()])
    assert calls[0][0].settings.temperature == temperature


def test_a_run_with_one_prompt_is_sampled(write, tmp_path, capsys):
    out = write(tmp_path / "run", "--prompt", "Say a product.", "--steps", 0, "--warm-start", 0)
    generate.main([str(out)])
    assert "at temperature 1" in capsys.readouterr().err


def test_generate_writes_utf_8_on_any_console(finished, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("Café ข้าว?\n", encoding="utf-8")
    done = run("-m", "tools", "generate", finished, "--data", prompts, PYTHONIOENCODING="ascii")
    assert json.loads(done.stdout)["question"] == "Café ข้าว?"


def test_an_export_stops_at_the_token_that_ends_a_turn(tmp_path):
    tokenizer = qwen_tokenizer("qwen3")  # its EOS is not the template's <|im_end|>
    lm = random_lm("qwen3", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    lm.save_pretrained(tmp_path / "base"), tokenizer.save_pretrained(tmp_path / "base")
    flags = "--model", str(tmp_path / "base"), "--steps", "0", "--max-new-tokens", "2"
    ral.main([*quick("ral", tmp_path / "run"), *flags, "--reward", "verifier"])
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    written = exported.generate(
        torch.tensor([[1]]), max_new_tokens=9, sequence_bias=[[[end], 99.0]]
    )
    assert written.tolist() == [[1, end]]


# compare


def test_compare_claims_no_more_than_it_measures(finished, compared):
    results = compared(finished)
    assert "as good as real" not in compared.said and "may still be wrong" in compared.said
    assert min(end for row in results.values() for ends in row.values() for end in ends) >= 0


def test_the_warm_start_gets_its_own_credit(finished, compared):
    evaluations = [row for row in lines(finished) if "eval/valid" in row]
    assert [(row["step"], "after_warm_start" in row) for row in evaluations] == [
        (0, False), (0, True), (1, False), (2, False),
    ]  # fmt: skip
    warm = compared(finished)[f"{finished}, warm start alone"]
    assert warm["valid"][0] == evaluations[1]["eval/valid"]


def test_replies_that_are_cut_off_still_fill_their_row(finished, compared):
    start = next(iter(compared(finished, "--max-new-tokens", 2).values()))
    assert start["valid"][0] == 0 and start.keys() >= {"told_apart", "distance", "words"}


def test_rows_that_were_trained_on_are_never_scored(write, tmp_path, compared, monkeypatch):
    out = write(tmp_path / "run", "--warm-start", 0, "--steps", 1)
    held = {row["question"] for row in lines(out, "samples.jsonl") if row["split"] == "eval"}
    new = [(f"What is {a} * 9?", f"It is {a * 9}.") for a in range(100, 140)]
    write_rows(out.with_suffix(".jsonl"), [row for row in ROWS if row[0] not in held] + new)
    ral.main(["--resume", str(out), "--steps", "2"])
    samples = lines(out, "samples.jsonl")
    scored = {row["question"] for row in samples if (row["step"], row["split"]) == (2, "eval")}
    assert scored and scored <= dict(new).keys()

    calls = spy(monkeypatch, sampler.Sampler, "generate")
    compared(out)
    assert len(calls[0][1]) == len(scored) and "Left out" in compared.said


def test_compare_overwrites_no_picture(finished, compared, tmp_path):
    (mine := tmp_path / "compare.png").write_text("mine")
    compared(finished)
    assert mine.read_text() == "mine" and "Picture: compare-2.png" in compared.said
    with pytest.raises(UserError, match="exists already"):
        compared(finished, "--out", mine)


@pytest.mark.parametrize("judge", ["encoder", "language model"])
def test_an_encoder_that_cannot_read_the_texts_is_refused(write, tmp_path, small_encoder, judge):
    rows = [(f"Write sentence {n}", "วันนี้อากาศดีมาก" * (n + 1)) for n in range(10)]
    named = small_encoder if judge == "encoder" else TINY
    with pytest.raises(UserError, match="cannot read.*--embedding-model .*multilingual"):
        write(tmp_path / "run", rows=rows, judge=("--judge-model", named))


# Work is kept.


def test_a_slow_run_is_saved_by_the_clock(tmp_path, monkeypatch):
    hurry_clock(monkeypatch, "run", 601)
    recrit.main(quick("recrit", tmp_path, "--steps", 3, "--keep-checkpoints", 9))
    assert len(list(tmp_path.glob("checkpoints/step-*"))) == 3


@pytest.mark.parametrize("stops_at", [1, 2])
def test_a_stopped_warm_start_goes_on_where_it_was(
    write, finished, tmp_path, monkeypatch, stops_at
):
    learn, calls = Model.supervised_loss, []

    def interrupted(*arguments):
        if torch.is_grad_enabled():
            calls.append(len(calls) + 1 == stops_at and signal.raise_signal(signal.SIGTERM))
        return learn(*arguments)

    monkeypatch.setattr(Model, "supervised_loss", interrupted)
    with pytest.raises(SystemExit):
        write(tmp_path / "run")
    ral.main(["--resume", str(out := tmp_path / "run")])
    assert len(calls) == 2 and lines(out) == lines(finished)
    assert same_weights(out / "model", finished / "model")


def test_resuming_keeps_the_users_files_among_the_models(finished, tmp_path):
    out = shutil.copytree(finished, tmp_path / "run")
    mine = "model/README.md", "model/model-q4.safetensors", "adapter/notes/a.txt", "judge/b.txt"
    for name in (*mine, "model/model-00001-of-00002.safetensors"):
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("mine")
    ral.main(["--resume", str(out), "--steps", "3"])
    assert [(out / name).read_text() for name in mine] == ["mine"] * 4
    assert origin(out / "model")["step"] == 3 and not list(out.glob("model/*-of-*"))


def test_adapters_are_never_put_on_other_weights(tmp_path):
    base, out = shutil.copytree(TINY, tmp_path / "base"), tmp_path / "run"
    recrit.main([*quick("recrit", out, "--lora-rank", 2, "--steps", 1), "--model", str(base)])
    tensors = {name: t + 0.01 for name, t in load_file(base / "model.safetensors").items()}
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match="have changed"):
        recrit.main(["--resume", str(out), "--steps", "2"])
    with pytest.raises(UserError, match="have changed"):
        export.main([str(out)])
    export.main([str(out), "--model", TINY])
    assert same_weights(out / "model", out / "model-step-1")


@pytest.mark.parametrize(
    ("body", "flags", "cause"),
    [
        ("1", "", "all completions earn the same"),
        ("len(answer)", "--max-new-tokens 1", "cut off"),
    ],
)
def test_a_run_that_teaches_nothing_stops_and_says_why(tmp_path, body, flags, cause):
    (own := tmp_path / "own.py").write_text(f"def reward(answer): return {body}")
    out, words = tmp_path / "run", f"--steps 12 --eval-every 0 --top-k 2 {flags}".split()
    with pytest.raises(UserError, match=f"first 10 steps taught anything: .*{cause}"):
        ral.main(quick("ral", out, "--reward-fn", own, *words))
    assert not (out / "model").exists()


def test_a_few_rows_are_never_evaluated_on_what_is_trained(tmp_path):
    out = tmp_path / "run"
    recrit.main(quick("recrit", out, "--data", write_rows(tmp_path / "few.jsonl", ROWS[:3])))
    asked = [
        {row["question"] for row in lines(out, "samples.jsonl") if row["split"] == split}
        for split in ("train", "eval")
    ]
    assert all(asked) and not asked[0] & asked[1]


def test_a_users_questions_do_not_go_to_the_toy(tmp_path, monkeypatch, capsys):
    without_the_hub(monkeypatch, tmp_path)
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    said = dry_run(recrit, capsys, "--data", data, "--device", "cpu")
    assert "Model HuggingFaceTB/SmolLM2-135M-Instruct" in said


@pytest.mark.parametrize(("preset", "is_floored"), [("toy", True), ("paper", False)])
def test_a_near_tie_teaches_little_outside_the_papers_preset(tmp_path, preset, is_floored):
    (own := tmp_path / "own.py").write_text(
        "def reward(answer): return 0.8 + int(answer) % 7 * 1e-5"
    )
    flags = "--preset", preset, "--reward-fn", own, "--advantages", "scaled", "--top-k", 3
    ral.main(quick("ral", tmp_path / "run", *flags, "--steps", 1))
    step = lines(tmp_path / "run")[1]
    assert step["valid"] == 1 and (0 < step["grad_norm"] < 0.01) == is_floored
