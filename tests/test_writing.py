"""RAL on a user's own examples, from the flags to `compare` and `generate`."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from helpers import lines, listings, same_weights
from run_folders import hurry_clock

import ral
import sampler
from data.task import Example, Task
from grpo import GRPO
from judge import Judge
from model import Model, UserError, load_chat
from tools import baselines, compare, generate
from tools.writing import likeness
from tools.writing.recovery import Recovery

ROWS = [(f"What is {a} * {b}?", f"It is {a * b}.") for a in range(2, 10) for b in range(2, 7)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def flags(small_model, small_encoder, tmp_path_factory):
    rows = [{"question": question, "answer": answer} for question, answer in ROWS]
    data = write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)
    words = "--task custom --preset toy --device cpu --steps 2 --prompts 2 --group-size 4 --lr 1e-3"
    words += " --warm-start 2 --warm-start-lr 1e-3 --eval-every 1 --max-new-tokens 24"
    models = "--model", small_model, "--embedding-model", small_encoder
    return [*words.split(), *models, "--data", str(data)]


@pytest.fixture
def train(flags, small_encoder, tmp_path):
    def train(name, *more, judge=("--judge-model", small_encoder)):
        ral.main([*flags, *judge, "--out", str(tmp_path / name), *map(str, more)])
        return tmp_path / name

    return train


@pytest.fixture(scope="module")
def finished(flags, small_encoder, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "mine"
    more = "--judge-model", small_encoder, "--first-sentences", "1", "--system", "Be brief."
    ral.main([*flags, *more, "--out", str(out)])
    return out


def spy(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


def evaluations(out):
    return [row for row in lines(out) if "eval/valid" in row]


def test_step_0_is_the_model_as_loaded_and_a_resume_repeats_no_warm_start(train):
    more = "--judge-decay", 0.5, "--beta", 0.1
    whole, parts = train("whole", *more), train("parts", *more, "--steps", 1)
    ral.main(["--resume", str(parts), "--steps", "2"])
    assert lines(whole) == lines(parts)
    assert all(same_weights(whole / name, parts / name) for name in ("model", "judge", "best"))
    cold = train("cold", "--warm-start", 0, "--steps", 0)
    assert evaluations(cold)[0] == evaluations(whole)[0]
    assert sum("warm_start/loss" in row for row in lines(whole)) == 2
    assert next(row["kl"] for row in lines(whole) if "kl" in row) < 1e-6  # from the warm model


def test_a_log_file_follows_the_warm_start_and_rl(train, capsys, monkeypatch):
    hurry_clock(monkeypatch, "model.ranks", 60)
    train("run")
    said = capsys.readouterr().err
    assert said.index("warm start, step 2 of 2\n") < said.index("step 1 of 2, reward ")


def test_a_resume_announces_no_warm_start_that_is_over(train, capsys):
    run = train("run", "--steps", 0)
    assert "supervised steps" in capsys.readouterr().out
    ral.main(["--resume", str(run), "--steps", "1"])
    assert "supervised steps" not in capsys.readouterr().out


def test_transformers_loads_the_best_model(finished):
    assert transformers.AutoModelForCausalLM.from_pretrained(finished / "best")


def test_the_judge_sees_the_chat_and_many_references_of_one_prompt(train, monkeypatch, tmp_path):
    turns = [
        ("system", "Be brief."),
        ("human", "Hi"),
        ("gpt", "Hello"),
        ("human", "What is 2 * 3?"),
    ]
    chats = [[*turns, ("gpt", f"It is {number}.")] for number in range(30)]
    rows = [{"conversations": [{"from": who, "value": text} for who, text in c]} for c in chats]
    calls = spy(monkeypatch, Judge, "reward")
    train("run", "--data", write_rows(tmp_path / "chats.jsonl", rows), "--steps", 1)
    pairs = calls[0][1]
    seen = "system: Be brief.\n\nuser: Hi\n\nassistant: Hello\n\nuser: What is 2 * 3?"
    assert {pair.question for pair in pairs} == {seen}
    assert len({pair.reference for pair in pairs}) > 2


def test_a_warm_start_never_teaches_a_model_to_skip_its_thinking(small_model):
    chat = load_chat(small_model, think=True)
    generator = ral.Generator(ral.Settings(model=small_model, device="cpu"), Task([], []))
    given, learnt = baselines.answer_alone(generator, Example("What is 6 * 7?", "42"))
    assert chat.tokenizer.decode(given).endswith("<|assistant|><think></think><answer>")
    assert chat.tokenizer.decode(learnt) == "42</answer><|end|>"


def test_supervised_training_has_a_learning_rate_of_its_own_and_a_held_out_loss(
    tmp_path, flags, small_model
):
    flags_but_lr = [word for word in flags if word != "--lr"]
    flags_but_lr.remove("1e-3")
    out = tmp_path / "run"
    ral.main([*flags_but_lr, "--supervised", "--warm-start-lr", "3e-3", "--out", str(out)])
    assert json.loads((out / "config.json").read_text())["settings"]["lr"] == 3e-3
    first, *_, last = (row["eval/loss"] for row in evaluations(out))
    lm, chat = (
        transformers.AutoModelForCausalLM.from_pretrained(small_model),
        load_chat(small_model, False),
    )
    nats = tokens = 0
    for row in lines(out, "samples.jsonl")[:8]:
        prompt, answer = chat.prompt(row["question"]), chat.completion(row["reference"])
        labels = torch.tensor([[-100] * len(prompt) + answer])
        nats += lm(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)
        tokens += len(answer)
    assert last < first == pytest.approx(nats / tokens, rel=1e-4)


def test_a_reward_function_needs_no_references_and_may_add_to_the_judge(
    train, tmp_path, monkeypatch
):
    (own := tmp_path / "own.py").write_text(
        "def reward(question, answer, reference):\n    return len(answer)\n"
        "def missing(answer):\n    return None\n"
        "def wordy(answer):\n    return 'good'\n"
    )
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": text} for text, _ in ROWS])
    calls, once = spy(monkeypatch, GRPO, "update"), ("--steps", 1, "--warm-start", 0)
    as_the_recipe = "--no-think", "--top-k", 50  # so that all three runs sample the same
    alone = train("alone", *once, *as_the_recipe, "--reward-fn", own, "--data", prompts, judge=())
    rows = [row for row in lines(alone, "samples.jsonl") if row["split"] == "train"]
    assert [row["reward"] for row in rows] == [len(row["answer"] or "") for row in rows]
    assert not (alone / "judge").exists() and evaluations(alone)[0]["eval/function_reward"] > 0

    train("judge", *once), train("both", *once, "--reward-fn", own, "--reward", "judge")
    lengths, judged, both = (call[2] for call in calls)
    assert any(lengths) and both == pytest.approx(
        [a + b for a, b in zip(lengths, judged, strict=True)]
    )
    with pytest.raises(UserError, match="rewards are missing"):
        train("missing", *once, "--reward-fn", f"{own}:missing", judge=())
    assert None in calls[-1][2]
    with pytest.raises(UserError, match="returned 'good'"):
        train("wordy", "--reward-fn", f"{own}:wordy", judge=())


def test_no_answer_earns_less_than_any_answer():
    assert ral.with_unanswered({0: 0.3, 2: None}, 3) == [0.3, 0.0, None]
    assert ral.with_unanswered({0: -4.0, 1: 2.0}, 3) == [-4.0, 2.0, -5.0]


def test_a_judges_prompt_comes_from_a_file(train, tmp_path, monkeypatch, small_model):
    (own := tmp_path / "own.txt").write_text('\ufeff{"a": 1} {answer} to {question}? R or G\r\n')
    calls = spy(monkeypatch, Model, "next_logits")
    train("run", "--judge-prompt", own, "--steps", 1, "--warm-start", 0, judge=())
    shown = load_chat(small_model).tokenizer.decode(calls[0][1][0])
    assert '<|user|>{"a": 1} "' in shown and '" to "What is' in shown and "R or G<|end|>" in shown
    own.write_text("Is {answer} real?")
    with pytest.raises(UserError, match="ask for R or G"):
        train("refused", "--judge-prompt", own, judge=())
    own.write_text("Is {answer} R or G?")
    with pytest.raises(UserError, match="reads --judge-prompt"):
        train("an encoder", "--judge-prompt", own)


@pytest.mark.parametrize("warm_steps", [0, 2])
def test_long_replies_at_step_0_are_no_fault_if_a_warm_start_follows(train, capsys, warm_steps):
    train("run", "--max-new-tokens", 1, "--warm-start", warm_steps, "--steps", 0)
    assert (
        "replies are cut off" in capsys.readouterr().out.partition("First 2")[0]
    ) != warm_steps // 2


@pytest.mark.parametrize(
    ("given", "rates"), [((), (16, 1e-3, 1.5e-3)), (("--lora-rank", "0"), (0, 1e-4, 1.5e-4))]
)
def test_writing_trains_adapters_unless_asked_not_to(flags, small_encoder, tmp_path, given, rates):
    models_and_data, out = flags[flags.index("--model") :], tmp_path / "run"
    words = "--task custom --preset toy --device cpu --steps 0 --warm-start 0 --max-new-tokens 4"
    ral.main(
        [*words.split(), *models_and_data, *given, "--judge-model", small_encoder, f"--out={out}"]
    )
    saved = json.loads((out / "config.json").read_text())["settings"]
    assert (saved["lora_rank"], saved["lr"], saved["warm_start_lr"]) == rates
    assert (out / "adapter").exists() == (not given)


def test_generate_asks_exactly_as_training_did(finished, monkeypatch, capsys, tmp_path):
    calls = spy(monkeypatch, sampler.Sampler, "generate")
    ral.main(["--resume", str(finished), "--steps", "3"])
    asked = lines(finished, "samples.jsonl")[0]["question"].partition("\n")[0]
    trained, _ = calls[-1][1][0], capsys.readouterr()
    generate.main([str(finished), asked])
    assert calls[-1][1] == [trained] and capsys.readouterr().out.strip()
    (tmp_path / "prompts.txt").write_text(f"{asked}\nWhat is 9 * 9?\n")
    generate.main([str(finished / "model"), "--data", str(tmp_path / "prompts.txt")])
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert calls[-1][1][0] == trained and rows[1]["question"].startswith("What is 9 * 9?")
    with pytest.raises(UserError, match="prompt"):
        generate.main([str(finished)])


def test_compare_sets_the_start_the_run_and_real_references_side_by_side(
    finished, small_encoder, small_model, tmp_path, capsys
):
    picture = tmp_path / "both.png"
    compare.main(
        [str(finished), "--embedding-model", small_encoder, "--out", str(picture), "--json"]
    )
    printed = capsys.readouterr().out
    results = json.loads(printed.splitlines()[-1])
    assert list(results)[::3] == [f"start: {Path(small_model).name}", "real references"]
    start, _, trained, real = results.values()
    assert trained["bits_per_byte"][0] < start["bits_per_byte"][0]
    assert real["words"][0] == 3 and real["told_apart"][0] < 0.8
    assert picture.read_bytes().startswith(b"\x89PNG") and "told from real" in printed


def test_compare_says_why_a_row_is_empty(finished, small_encoder, tmp_path, capsys):
    more = "--embedding-model", small_encoder, "--out", str(tmp_path / "empty.png")
    compare.main([str(finished), *more, "--max-new-tokens", "1"])
    out = capsys.readouterr().out
    assert f"Most replies of {finished}, step " in out and "[cut off]" in out


def cloud(count, seed, shift=0.0):
    points = torch.randn(count, 16, generator=torch.Generator().manual_seed(seed)) + 0.3
    points[:, 0] += shift
    return torch.nn.functional.normalize(points)


def test_intervals_cover_the_truth():
    ours, theirs = cloud(50_000, 0, shift=2).mean(0), cloud(50_000, 1).mean(0)
    distance, diversity = (ours - theirs).square().sum(), 1 - ours.square().sum()
    covered = torch.zeros(2)
    for seed in range(2, 402, 2):
        answers = cloud(60, seed, shift=2)
        found = likeness.distance(answers, cloud(60, seed + 1)), likeness.diversity(answers)
        truths = zip(found, (distance, diversity), strict=True)
        covered += torch.tensor([figure.low < truth < figure.high for figure, truth in truths])
    assert ((covered >= 180) & (covered < 200)).all()


def test_the_discriminator_finds_meaning_and_spelling_and_nothing_else():
    def told(texts, shift):
        answers = likeness.Texts([], texts, cloud(100, 0, shift), torch.zeros(100))
        real = likeness.Texts([], same, cloud(100, 1), torch.zeros(100))
        return likeness.told_apart(answers, real)

    same = [f"Text {i}." for i in range(100)]
    assert told(same, 0).low < 0.5 < told(same, 0).high
    assert told(same, 5).value > 0.9 and told([text.lower() for text in same], 0).value > 0.9


def test_a_copy_is_found_through_case_punctuation_and_a_short_tail():
    long = "one two three four five six seven eight nine ten eleven twelve"
    known = likeness.phrases([long, "A short one."])
    answers = [f"{long.upper()} and more!", "a short one", "a short one too", "one two three"]
    assert [likeness.copied([text], known).value for text in answers] == [1, 1, 0, 0]
    assert likeness.copied([long], known, own=1).value == 0


def test_fit_falls_with_a_missing_fact_and_further_with_a_false_one():
    rows = listings(300)
    recovery, unseen = Recovery([(q, " ".join(a)) for q, a in rows[50:]]), rows[:50]
    questions = [question for question, _ in unseen]

    def fit(change):
        return likeness.fit(recovery, questions, [" ".join(change(words)) for _, words in unseen])

    whole, short = fit(lambda words: words), fit(lambda words: words[:-1])
    false = fit(lambda words: [*words[:-1], "cod" if words[-1] != "cod" else "ham"])
    assert false.high < short.value < whole.low and whole.value > 0.8
    assert fit(lambda words: ["it", "is", "nice"]).value < 0.05


def test_the_best_model_is_not_one_that_reads_well_and_leaves_facts_out():
    rows = [(question, " ".join(words)) for question, words in listings(300)]
    recovery = Recovery(rows[50:])
    whole = recovery.gap([(q, a, a) for q, a in rows[:50]])
    short = recovery.gap([(q, a.rpartition(" ")[0], a) for q, a in rows[:50]])
    assert whole == 0 and short > 0.1
