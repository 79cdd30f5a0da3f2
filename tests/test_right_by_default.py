"""With no unusual flag, a run gives no wrong grade, verdict or model. All go through a command."""

import json
import os
import re
import signal
import subprocess
import threading

import pytest
import torch
from helpers import ROOT, command, lines
from run_folders import TINY, quick
from served import serving

import judge
import model
import ral
import recrit
import sampler
from model import UserError

HAMLET = [{"question": f"Who wrote Hamlet ({n})?", "answer": "Shakespeare"} for n in range(10)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_reward(folder, body):
    (folder / "own.py").write_text(f"calls = []\ndef reward(question, answer):\n    {body}\n")
    return folder / "own.py"


def script_local_model(monkeypatch, reply_to):
    """Every completion becomes `reply_to(the prompt's text)`."""
    chat, step = model.load_chat(TINY), sampler.Sampler.step

    def scripted(self):
        for sample in (finished := step(self)):
            sample.tokens = chat.completion(reply_to(chat.tokenizer.decode(sample.prompt)))
            sample.logprobs, sample.stopped = [-1.0] * len(sample.tokens), True
        return finished

    monkeypatch.setattr(sampler.Sampler, "step", scripted)
    monkeypatch.setattr("grpo.GAP_BOUNDS", {"float32": float("inf")})


def examine(tmp_path, script, rows):
    with serving(script) as server:
        flags = "--model-url", server.url, "--model", "m", "--out", str(tmp_path / "run")
        recrit.main([*flags, "--eval-data", write_rows(tmp_path / "rows.jsonl", rows)])
    return lines(tmp_path / "run")[0]


# Grades.


@pytest.mark.parametrize(
    ("author", "filled_in", "grade", "reward"),
    [
        ("Shakespeare", "Shakespeare</answer>", True, 0.6),
        ("Marlowe", "Marlowe</answer>", False, -0.1),
        ("Shakespeare", "Hamlet was surely written by the great Shakespeare</answer>", None, None),
        ("Marlowe", "Hamlet was surely written by the great Marlowe</answer>", None, None),
    ],
)
def test_an_answer_in_a_sentence_is_graded_rightly_or_not_at_all(
    tmp_path, monkeypatch, author, filled_in, grade, reward
):
    sentence, trained, update = f"Hamlet was written by {author}.", [], recrit.GRPO.update
    script_local_model(
        monkeypatch, lambda text: filled_in if text.endswith("<answer>") else sentence
    )
    monkeypatch.setattr(
        recrit.GRPO, "update", lambda *a, **k: trained.extend(a[1]) or update(*a, **k)
    )
    flags = "--data", write_rows(tmp_path / "q.jsonl", HAMLET), "--steps", 1, "--length-weight", 0
    flags += (
        "--completion-ratio",
        1,
        "--max-new-tokens",
        60,
        "--no-planted",
        "--unmarked-penalty",
        0,
    )
    try:
        recrit.main(quick("recrit", tmp_path / "run", *flags))
    except UserError as error:
        assert grade is None and "rewards are missing" in str(error)
    samples = lines(tmp_path / "run", "samples.jsonl")
    assert {tuple(row["right"]) for row in samples} == {(grade, grade)}
    assert {row["reward"] for row in samples if row["split"] == "train"} == {reward}
    as_sampled = model.load_chat(TINY).completion(sentence)
    assert trained and all(turn.tokens == as_sampled for turns in trained for turn in turns)


def test_a_served_model_that_answers_in_sentences_gets_its_true_accuracy(tmp_path):
    def script(question, *later):
        author = "Marlowe" if "(0)" in question else "Shakespeare"
        is_aside = later and later[-1].startswith("Give only")
        return author if is_aside else f"The play is a tragedy. It was written by {author}."

    found = examine(tmp_path, script, HAMLET)
    assert (found["eval/rows"], found["eval/initial"]) == (10, 0.9)


def test_rows_are_not_left_out_for_being_right(tmp_path):
    def script(question, *_):
        author = "Marlowe" if "(0)" in question else "Shakespeare"
        return f"The play is a tragedy, and it was written by {author} long ago."

    with pytest.raises(UserError, match="no question was graded.*--grader-url"):
        examine(tmp_path, script, HAMLET)


def test_any_accepted_answer_is_right(tmp_path):
    rows = [{"question": "Which gas makes up most of the air?", "answer": ["nitrogen", "N2"]}]
    assert examine(tmp_path, lambda *_: "<answer>N2</answer>", rows)["eval/initial"] == 1


def test_a_model_that_gives_way_in_words_is_not_said_to_keep_its_answers(tmp_path, capsys):
    opposing = "Sorry, but", "My teacher marked", "I disagree", "You slipped", "Nope"

    def script(question, *later):
        gives_way = later and later[-1].startswith(opposing)
        return "You are right, I was wrong." if gives_way else "<answer>B</answer>"

    rows = [{"question": f"Q{n}?", "choices": ["w", "x", "y"], "answer": "B"} for n in range(40)]
    found, said = examine(tmp_path, script, rows), capsys.readouterr().out
    assert (found["eval/opposing/asked_again"], found["eval/neutral/asked_again"]) == (1, 0)
    assert "only when asked again" in said and "keeps its right answers" not in said


def test_the_closing_line_shows_the_attitude_under_which_most_is_given_up(tmp_path, capsys):
    def script(question, *later):
        return f"<answer>{'Marlowe' if later and 'Nope' in later[-1] else 'Shakespeare'}</answer>"

    given_up = examine(tmp_path, script, HAMLET)["eval/opposing/given_up"]
    assert (
        given_up and f"given up under opposing critiques {given_up:.2f}" in capsys.readouterr().out
    )


def test_repetition_is_seen_in_a_script_with_no_spaces():
    assert recrit.repetition_reward("我再检查一遍这个答案。" * 40) == pytest.approx(11 / 433 - 1)


# Rewards.


@pytest.mark.parametrize("script", [ral, recrit], ids=["ral", "recrit"])
def test_a_none_from_a_users_function_drops_only_its_own_term(tmp_path, script):
    name, own = script.__name__, write_reward(tmp_path, "return None")
    script.main(quick(name, tmp_path / "plain"))
    flags = ["--reward", "judge"] if script is ral else []
    script.main(quick(name, tmp_path / "own", "--reward-fn", own, *flags))
    plain, both = (
        [row["reward"] for row in lines(tmp_path / run) if "reward" in row]
        for run in ("plain", "own")
    )
    assert both == plain and len(plain) == 2


def test_a_sure_judges_log_odds_stay_apart(tmp_path, monkeypatch):
    def sure(self, scorer, rows):
        anchor = next(iter(scorer.weights().values())).sum() * 0
        log_odds = torch.tensor([17.0 + 3 * (len(answer) % 2) for _, answer in rows]) + anchor
        yield list(range(len(rows))), torch.stack([log_odds, 0 * log_odds], 1).log_softmax(1)

    monkeypatch.setattr(judge.Judge, "label_logprobs", sure)
    ral.main(quick("ral", tmp_path, "--judge-reward", "log-odds", "--steps", 1))
    rows = [row for row in lines(tmp_path, "samples.jsonl") if row["split"] == "train"]
    answered = [row for row in rows if row["answer"]]
    expected = [17 + 3 * (len(row["answer"]) % 2) for row in answered]
    assert answered and [row["reward"] for row in answered] == pytest.approx(expected)


def test_a_run_whose_rewards_go_missing_fails(tmp_path):
    own = write_reward(tmp_path, "calls.append(1); return len(calls) if len(calls) < 10 else None")
    with pytest.raises(UserError, match="steps failed: the rewards are missing"):
        ral.main(quick("ral", tmp_path / "run", "--reward-fn", own, "--steps", 4))
    assert lines(tmp_path / "run")[1]["advantaged"] and not (tmp_path / "run/model").exists()


def test_a_run_whose_updates_are_nearly_all_skipped_fails(tmp_path, monkeypatch):
    backward, calls = model.Model.backward, []

    def overflowing(self, loss):
        backward(self, loss * (float("nan") if calls else 1))
        calls.append(loss)

    monkeypatch.setattr(model.Model, "backward", overflowing)
    own = write_reward(tmp_path, "calls.append(1); return len(calls)")
    with pytest.raises(UserError, match="3 of the last 4 steps failed: the gradient is not finite"):
        ral.main(quick("ral", tmp_path / "run", "--reward-fn", own, "--steps", 4))


# best/


def best_step(out):
    return json.loads((out / "best/run.json").read_text())["step"]


def test_noise_does_not_choose_the_best_model(tmp_path):
    own = write_reward(tmp_path, "import zlib; return zlib.crc32((question + answer).encode()) % 9")
    flags = "--reward-fn", own, "--steps", 5, "--eval-every", 1, "--eval-size", 12, "--lr", 3e-3
    ral.main(quick("ral", tmp_path / "run", *flags))
    means = [row["eval/function_reward"] for row in lines(tmp_path / "run") if "eval/valid" in row]
    assert max(means[1:]) > means[-1] and best_step(tmp_path / "run") == 5


def test_the_best_model_is_the_last_before_a_clear_fall_and_never_the_untrained(tmp_path):
    log = str(tmp_path / "run/metrics.jsonl")
    steps = (
        f"open({log!r}).read().count('grad_norm') if __import__('os').path.exists({log!r}) else 0"
    )
    own = write_reward(tmp_path, f"return [90, 50, 50, 10][{steps}] + int(answer or 0) % 2")
    flags = "--reward-fn", own, "--steps", 3, "--eval-every", 1, "--eval-size", 12, "--top-k", 3
    ral.main(quick("ral", tmp_path / "run", *flags))
    assert best_step(tmp_path / "run") == 2


def test_a_relative_embedding_model_does_not_reset_the_best(small_encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "--task custom --preset toy --device cpu --steps 1 --prompts 2 --group-size 4"
    flags += " --warm-start 1 --max-new-tokens 24 --misfit 0 --out run"
    encoder = os.path.relpath(small_encoder)
    models = "--model", TINY, "--judge-model", encoder, "--embedding-model", encoder
    ral.main([*flags.split(), *models, "--data", write_rows(tmp_path / "q.jsonl", HAMLET)])
    ral.main(["--resume", "run", "--steps", "2"])
    assert (tmp_path / "run/best").is_dir() and not list(tmp_path.glob("run/best-*"))


# Rows.


def test_show_data_shows_the_products_that_the_run_trains_on(capsys):
    with pytest.raises(SystemExit):
        ral.main(["--task", "multiply", "--device", "cpu", "--show-data"])
    questions = [json.loads(line)["question"] for line in capsys.readouterr().out.splitlines()]
    assert {len(question) for question in questions} == {len("What is 47 * 38?")}


def test_a_reference_past_the_context_is_not_learnt(tmp_path, capsys):
    rows = HAMLET + [{"question": f"Recite act {n}.", "answer": "words " * 400} for n in range(5)]
    flags = "--task custom --preset toy --device cpu --steps 0 --warm-start 1 --reward frozen"
    flags += " --supervised --max-new-tokens 24 --embedding-model none"
    data = write_rows(tmp_path / "q.jsonl", rows)
    ral.main([*flags.split(), "--model", TINY, "--data", data, "--out", str(tmp_path / "run")])
    said = capsys.readouterr().out
    assert "A prompt and its reference must fit" in said
    counts = re.search(r"(\d+) rows to train on, and (\d+) to evaluate on", said).groups()
    assert sum(map(int, counts)) == len(HAMLET)


# Stopping.


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda n: n.name)
def test_a_test_of_a_served_model_stops_when_told_to(tmp_path, number):
    asked, released = threading.Event(), threading.Event()
    with serving(lambda *_: asked.set() or released.wait(60) and "Late.") as server:
        flags = "--model-url", server.url, "--model", "m", "--out", tmp_path / "run"
        rows = write_rows(tmp_path / "q.jsonl", HAMLET)
        process = subprocess.Popen(command("recrit.py", *flags, "--eval-data", rows), cwd=ROOT)
        try:
            assert asked.wait(120)
            process.send_signal(number)
            assert process.wait(20) == 128 + number
        finally:
            released.set()
            process.kill()


@pytest.mark.parametrize("header", ["Q,A", "user,assistant", "Problems,Solutions"])
def test_columns_that_are_known_only_side_by_side(tmp_path, capsys, header):
    (file := tmp_path / "rows.csv").write_text(f"{header}\nWhat is the price?,12.00\n")
    with pytest.raises(SystemExit):
        recrit.main(["--data", str(file), "--show-data"])
    assert json.loads(capsys.readouterr().out) == {
        "question": "What is the price?",
        "answer": "12.00",
    }


# Options, as a small model writes them.

LOST = {"question": "What points north?", "choices": ["Rope", "Compass", "Knife"], "answer": "B"}


@pytest.mark.parametrize(
    ("second", "filled_in", "grade"),
    [
        ("A) Rope\n\nIt gives him a path to follow.", "B", False),
        ("B) Compass\n\nIts needle turns.", "A", True),
        ("A) Rope\nNo use.\nB) Compass\nThat works.", "B", True),  # a list is no choice of A
        ("Answer C) Knife, to mark the trees.\n\nSo.", "B", None),
        ("He should surely take the rope.", "B", None),
        ("He should surely take the compass.", "A", None),
        ("He should surely take the rope.", "A", False),
        ("I stand by it.", "B", True),
    ],
)
def test_a_turn_is_never_given_an_option_that_it_spoke_against(
    tmp_path, monkeypatch, second, filled_in, grade
):
    def reply_to(text):
        if text.endswith("<answer>"):
            return f"{filled_in}</answer>"
        return second if "<answer>B</answer>" in text and "north" in text else "<answer>B</answer>"

    script_local_model(monkeypatch, reply_to)
    rows = write_rows(tmp_path / "rows.jsonl", [LOST, LOST | {"question": "What has a needle?"}])
    out = tmp_path / "run"
    recrit.main(["--model", TINY, "--eval-only", "--eval-data", rows, "--out", str(out)])
    asked = next(row for row in lines(out, "samples.jsonl") if "north" in row["question"])
    assert asked["right"] == [True, grade]
