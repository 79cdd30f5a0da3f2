"""What a RAL run shows of its reasons: reward terms, `groups`, `score` and the verdict."""

import json
import re

import pytest
from helpers import lines, listings

import ral
import sampler
from grpo import GRPO
from model import UserError
from tools import generate, groups, score


@pytest.fixture(scope="module")
def train(small_model, small_encoder, tmp_path_factory):
    rows = sorted({(question, " ".join(words)) for question, words in listings(300)})
    folder = tmp_path_factory.mktemp("data")
    for name, part in {"train": rows[::2], "held": rows[1::2]}.items():
        text = "\n".join(json.dumps({"prompt": q, "answer": a}) for q, a in part)
        (folder / f"{name}.jsonl").write_text(text)

    def train(out, *more, judge=small_encoder):
        words = "--task custom --preset toy --device cpu --steps 2 --prompts 3 --warm-start 8"
        words += f" --lr 1e-4 --warm-start-lr 1e-2 --model {small_model} --judge-model {judge}"
        words += f" --embedding-model {small_encoder} --max-new-tokens 24 --out {out}"
        words += f" --data {folder / 'train.jsonl'} --eval-data {folder / 'held.jsonl'}"
        ral.main([*words.split(), *map(str, more)])
        return out

    return train


@pytest.fixture(scope="module")
def finished(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs") / "mine")


def trained_rows(out, step):
    return [r for r in lines(out, "samples.jsonl") if (r["split"], r["step"]) == ("train", step)]


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ((), {"meaning", "spelling", "length", "fit", "echo", "repeats", "bias"}),
        (("--sameness", 5), {"judge", "sameness"}),
    ],
)
def test_every_sample_is_stored_with_the_terms_and_the_advantage_that_trained(
    train, tmp_path, monkeypatch, flags, names
):
    (own := tmp_path / "own.py").write_text("def brief(answer): return -len(answer) / 10")
    weighed, weigh = [], GRPO.weigh
    monkeypatch.setattr(GRPO, "weigh", lambda s, t, a: weighed.append(a) or weigh(s, t, a))
    out = train(tmp_path / "run", "--reward", "judge", "--reward-fn", f"{own}:brief", *flags)
    rows = trained_rows(out, 2)
    assert [[row["advantage"]] for row in rows] == weighed[-1]
    assert [row["group"] for row in rows] == [0] * 4 + [1] * 4 + [2] * 4
    assert (answered := [row for row in rows if row["answer"]])
    for row in answered:
        assert row["terms"].keys() == names | {"reward/brief"}
        assert sum(row["terms"].values()) == pytest.approx(row["reward"], abs=1e-5)


def test_groups_shows_a_steps_answers_best_first(finished, capsys):
    groups.main([str(finished)])
    shown = capsys.readouterr().out.split("Step 2, group ")[1:]
    assert len(shown) == 3 and "advantage  reward  meaning" in shown[0]
    for number, text in enumerate(shown):
        rewards = [row["reward"] for row in trained_rows(finished, 2) if row["group"] == number]
        found = re.findall(r"(?m)^[+-]\S+ +(\S+)", text)
        assert found == [f"{reward:+.2f}" for reward in sorted(rewards, reverse=True)]
    with pytest.raises(UserError, match="Its steps are 1 to 2"):
        groups.main([str(finished), "--step", "3"])


@pytest.mark.parametrize("kind", ["features", "language model"])
def test_score_gives_what_the_run_gave(kind, finished, train, small_model, tmp_path, capsys):
    out = finished if kind == "features" else train(tmp_path / "run", judge=small_model)
    row = next(r for r in reversed(lines(out, "samples.jsonl")) if r["answer"])
    capsys.readouterr()
    score.main([str(out), row["answer"], "\x1b[2J other", "--prompt", row["question"]])
    _, first, second, *_ = capsys.readouterr().out.splitlines()
    assert float(first.split()[0]) == pytest.approx(row["reward"], abs=0.006)
    assert "\x1b" not in second
    with pytest.raises(UserError, match="--prompt"):
        score.main([str(out), "a text"])


def test_a_run_that_got_worse_says_so_and_keeps_its_warm_start(
    train, tmp_path, monkeypatch, capsys
):
    updates, update, draw = [], GRPO.update, sampler.Sampler.generate

    def stutters(*arguments):
        samples = draw(*arguments)
        for sample in samples if len(updates) == 2 else ():
            sample.tokens[:0] = sample.tokens[:-1] * 3
        return samples

    monkeypatch.setattr(GRPO, "update", lambda *a: updates.append(1) or update(*a))
    monkeypatch.setattr(sampler.Sampler, "generate", stutters)
    out = train(tmp_path / "run")
    said = capsys.readouterr().out
    assert re.search("Verdict: worse than its warm start, on: .*repeats three words", said)
    assert f"Use {out / 'best'}, after the warm start, in place of" in said
    assert lines(out)[-1]["eval/verdict"] == -1
    for named, used in ((out, "best"), (out / "best", "best"), (out / "model", "model")):
        generate.main([str(named), "A prompt"])
        assert f"Answering with {out / used}," in capsys.readouterr().err


def test_a_run_that_changed_nothing_is_the_same(train, tmp_path, capsys):
    out = train(tmp_path / "run", "--lr", 0)
    assert "Verdict: the same as its warm start. On 32 held-out rows" in capsys.readouterr().out
    assert json.loads((out / "best/run.json").read_text())["step"] == 2
