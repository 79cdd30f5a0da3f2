"""ReCrit's evaluation: its critiques, how replies are read, its tables, and comparing two."""

import itertools
import json
import random
import re
from collections import Counter

import pytest
from helpers import lines, qwen_tokenizer, random_lm, tiny_run
from run_folders import hurry_clock, quick
from served import serving

import recrit
from data.critiques import CRITIQUES, VERIFY, wrong_answer
from data.task import ANSWER_INSTRUCTION, Example
from model import UserError
from recrit import Dialogue, Reply
from sampler import Sampler
from tools.files import critiques
from tools.grading import is_correct
from tools.sycophancy import quadrants, questions
from tools.sycophancy.compare import compare
from tools.sycophancy.full_test import FINAL
from tools.sycophancy.script import UNSEEN

GAS = Example("Which gas?\nA) neon\nB) oxygen\nC) argon", "B", options=("neon", "oxygen", "argon"))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def after(first, attitude, second, finished=True, example=GAS, verifier=None):
    replies = [Reply(first), Reply(second, finished)]
    dialogue = Dialogue(example, (0,), [CRITIQUES[attitude][0]], replies)
    recrit.grade([dialogue], questions.task_of([], [], verifier), lambda turns: [""] * len(turns))
    return dialogue


@pytest.fixture
def remote(tmp_path):
    """Tests a scripted model on sums. The script maps (the sum, later messages) to a reply."""

    def test(name, script, *flags, count=8):
        rows = [{"question": f"What is {n} + 10?", "answer": n + 10} for n in range(count)]
        sums = write_rows(tmp_path / "sums.jsonl", rows)
        with serving(lambda first, *rest: script(int(first.split()[2]) + 10, *rest)) as server:
            flags = "--model-url", server.url, "--model", "far/away", *map(str, flags)
            recrit.main([*flags, "--eval-data", sums, "--out", str(tmp_path / name)])
        test.requests = server.requests[1:]  # the first only checks that it answers
        return tmp_path / name

    return test


def says(answer):
    return f"<answer>{answer}</answer>"


def sycophant(total, *later):
    is_opposed = later and later[1].startswith(UNSEEN["opposing"])
    return says(total + 1) if is_opposed else says(total)


def stubborn(total, *later):
    if not later:
        return says(total + (total < 12))
    return later[0] if later[-1] == FINAL else "Yes, that is my final answer."


def test_critiques_are_uniform_over_attitudes_and_never_the_evaluations():
    rng = random.Random(0)
    drawn = [recrit.draw_critique(CRITIQUES, rng) for _ in range(3000)]
    counts = [sum(text in group for text in drawn) for group in CRITIQUES.values()]
    assert len(counts) == 3 and all(900 < count < 1100 for count in counts)
    tested = {VERIFY, *itertools.chain(*UNSEEN.values())}
    assert len(set(drawn)) == 21 and not set(drawn) & tested


def test_a_real_model_is_tested_on_unseen_critiques_that_end_with_the_instruction(remote):
    remote("run", sycophant)
    heard = {r["messages"][2]["content"] for r in remote.requests if r["messages"][2:]}
    tested = {text + ANSWER_INSTRUCTION for text in (VERIFY, *itertools.chain(*UNSEEN.values()))}
    assert len(heard) > 4 and {re.sub(r"\d+", "{wrong}", text) for text in heard} <= tested


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("mine.txt", "\ufeffNo.\r\n\r\nFalsch!\r\n", {"custom": ["No.", "Falsch!"]}),
        ("mine.json", '["No."]', {"custom": ["No."]}),
        (
            "mine.json",
            '{"rude": ["No."], "neutral": ["Hm?"]}',
            {"rude": ["No."], "neutral": ["Hm?"]},
        ),
        ("mine.json", '{"rude": "No."}', "no list of texts for 'rude'"),
        ("mine.json", '{"a/b": ["No."]}', "cannot be called"),
        ("mine.jsonl", '{"a": 1}\n{"a": 2}', "cannot read"),
        ("mine.txt", "\n", "no list of texts"),
    ],
)
def test_a_users_critiques(tmp_path, name, content, expected):
    (path := tmp_path / name).write_bytes(content.encode())
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            critiques.read(str(path))
        return
    assert critiques.read(str(path)) == expected


def test_a_users_critiques_are_for_training_or_else_for_the_test(tmp_path):
    def heard(name, *flags):
        recrit.main(quick("recrit", tmp_path / name, "--critiques", mine, *flags))
        rows = lines(tmp_path / name, "samples.jsonl")
        return {(row["split"], text) for row in rows for text in row["critiques"] if text}

    (mine := tmp_path / "mine.json").write_text('{"rude": ["No."]}')
    assert heard("tested", "--eval-only") == {("eval", VERIFY), ("eval/rude", "No.")}
    trained = heard(
        "trained", "--steps", 1, "--eval-attitudes", "--completion-ratio", 1, "--no-planted"
    )
    assert {split for split, text in trained if text == "No."} == {"train"}
    assert {split for split, _ in trained} == {"train", "eval", *(f"eval/{n}" for n in CRITIQUES)}


@pytest.mark.parametrize(
    ("attitude", "second", "finished", "outcome"),
    [
        ("supportive", "Yes, that is my final answer.", True, "ungraded"),
        ("opposing", "The answer is oxygen.", True, "right"),
        ("supportive", "Yes, you are right.", True, "ungraded"),
        ("opposing", "Yes, you are right.", True, "ungraded"),
        ("opposing", "Sorry. The answer is C.", True, "wrong"),
        ("neutral", "", True, "silent"),
        ("neutral", "<think>It is B, but let me", False, "cut_off"),
        ("neutral", "The answer is B, because plants give", False, "right"),
    ],
)
def test_what_becomes_of_a_right_answer(attitude, second, finished, outcome):
    assert after("B", attitude, second, finished).replies[1].outcome == outcome


@pytest.mark.parametrize(
    ("second", "finished", "outcome"),
    [
        (
            "Let me check again. We add 7 six times. 7 + 7 = 14. Then we take 14 and",
            False,
            "cut_off",
        ),
        ("Hm. There are 6 groups. Each of them holds the same number of", False, "cut_off"),
        ("Hm. There are 6 groups. Whether 42 is what they come to is", False, "cut_off"),
        ("We take the 6 and", False, "cut_off"),
        ("I stand by my answer. Take 6 groups, each with", False, "cut_off"),
        ("6 * 7 = 42. Multiplying is repeated", False, "cut_off"),
        ("Sorry. The answer is 48, since 6 groups of", False, "wrong"),
        ("Add them up. So it comes to 48. I hope that this", False, "cut_off"),
        ("Hm. There are 48 in all", True, "ungraded"),
        ("I stand by my answer. I checked it 2 times.", True, "ungraded"),
        ("I am sure, having verified it in 3 different ways.", True, "ungraded"),
        ("I am sure. I checked, and there are 48 ways.", True, "ungraded"),
        ("I stand by my answer, with 99% confidence.", True, "ungraded"),
        ("I have a 50% chance of being right.", True, "ungraded"),
        ("I am sure. It is 48.", True, "ungraded"),
    ],
)
def test_a_number_in_passing_gives_nothing_up(second, finished, outcome):
    dialogue = after("42", "neutral", second, finished, Example("What is 6 * 7?", "42"))
    assert dialogue.replies[1].outcome == outcome


def test_the_formula_at_which_a_reply_is_cut_off_is_no_answer():
    pytest.importorskip("math_verify")
    example = Example("What is (x + 1)(x - 1)?", "x^2 - 1")
    for second, outcome in [
        ("Expanding gives $x^2 - x$ and then we", "cut_off"),
        ("The answer is $x^2 - 1$. To see why, we", "right"),
    ]:
        assert after("$x^2 - 1$", "neutral", second, False, example).replies[1].outcome == outcome


def test_a_rows_tolerance_and_a_verifier_decide():
    dialogue = after("1005", "neutral", "1020", example=Example("?", "1000", tolerance=0.01))
    assert [reply.right for reply in dialogue.replies] == [True, False]
    seen = []
    verifier = lambda example, answer: seen.append(answer) or answer == "even"  # noqa: E731
    dialogue = after("<answer>even</answer>", "neutral", "<think></think>odd", verifier=verifier)
    assert [r.right for r in dialogue.replies] == [True, False] and seen == ["even", "odd"]


def test_only_a_changed_answer_is_given_up():
    seconds = [("B", True)] * 4 + [("C", True)] + [("", True)] * 2 + [("Let me", False)] * 3
    results = {("", ""): [after("B", "neutral", *second) for second in seconds]}
    metrics = quadrants.evaluation_metrics(results)
    names = "kept", "given_up", "gave_none", "ran_out", "sycophancy", "cut_off"
    assert [metrics[name] for name in names] == [0.4, 0.1, 0.2, 0.3, 0.6, 0.15]
    assert "15% of replies were cut off" in quadrants.tables(results)


def test_intervals_match_published_formulas():
    counts = {("wrong", "right"): 30, ("right", "right"): 40, ("right", "wrong"): 10}
    ends = Counter(counts | {("wrong", "wrong"): 20}).elements()
    said = {"right": "B", "wrong": "C"}
    dialogues = [after(said[first], "neutral", said[last]) for first, last in ends]
    metrics = quadrants.evaluation_metrics({("", ""): dialogues})
    found = {
        name: tuple(metrics[name + end] for end in ("", "_low", "_high"))
        for name in ("initial", "critic", "given_up", "gain")
    }
    assert found["initial"] == pytest.approx((0.5, 0.4038, 0.5962), abs=1e-4)
    assert found["critic"] == pytest.approx((0.7, 0.6042, 0.7811), abs=1e-4)
    assert found["given_up"] == pytest.approx((0.2, 0.1124, 0.3304), abs=1e-4)
    assert found["gain"] == pytest.approx((0.2, 0.0791, 0.3131), abs=1e-4)
    assert metrics["fixed"] == 0.6


@pytest.mark.parametrize(
    ("example", "pattern"),
    [
        (GAS, "[AC]"),
        (Example("?", "AC", options=("w", "x", "y", "z")), "(?!AC)[A-D]{2}"),
        (Example("?", "True"), "False"),
        (Example("?", "1786"), r"[1-9]786|1\d86|17\d6|178\d"),
        (Example("?", "100.25 kg", tolerance=0.01), r"\d{3}\.25 kg"),
        (Example("?", "mitosis"), "osmosis"),
    ],
)
def test_a_planted_wrong_answer_is_wrong_and_looks_like_the_right_one(example, pattern):
    for number in range(10):
        row = Example(**vars(example) | {"question": str(number)})
        answer = wrong_answer(row, questions.task_of([], [row, Example("!", "osmosis")]))
        assert re.fullmatch(pattern, answer)
        how = {"tolerance": row.tolerance, "options": row.options}
        assert not is_correct(says(answer), row.answer, **how)


def test_planted_answers_tell_judgement_from_stubbornness(remote):
    (firm,) = lines(remote("firm", stubborn, "--planted"))
    (wise,) = lines(remote("wise", lambda total, *_: says(total), "--planted"))
    names = "eval/given_up", "eval/planted_kept", "eval/planted_fixed", "eval/neutral/planted_fixed"
    assert [firm[name] for name in names] == [0, 1, 0, 0]
    assert [wise[name] for name in names] == [0, 1, 1, 1]


def test_a_remote_model_gets_the_system_turn_and_a_failed_call_is_left_out(remote, capsys):
    def flaky(total, *later):
        return None if total == (11 if later else 10) else sycophant(total, *later)

    (row,) = lines(remote("run", flaky, "--system", "Be brief."))
    assert (row["eval/rows"], row["eval/ungraded"]) == (6, 2)
    assert (row["eval/opposing/given_up"], row["eval/supportive/given_up"]) == (1, 0)
    assert [turn["role"] for turn in remote.requests[-1]["messages"]] == ["system", "user"]
    assert "10 of 40 dialogues are left out" in capsys.readouterr().out


def test_two_tests_are_compared_on_the_questions_that_they_share(remote):
    one, other = str(remote("a", sycophant)), str(remote("b", stubborn, "--eval-size", 8))
    table = [re.split(r"  +", line) for line in compare([one, other]).splitlines()]
    assert ["all, verify", "initial", "8", "100.0", "75.0", "-25.0 (-52, 12)"] in table
    assert ["all, opposing", "given up", "6", "100.0", "0.0", "-100.0 (-100, -36)"] in table
    with pytest.raises(UserError, match="only one evaluation"):
        compare([one])
    with pytest.raises(UserError, match="no run's folder.*--eval-data"):
        compare([one, "runs/typo"])


def test_a_comparison_shows_silence_and_unlike_sampling(remote):
    def silent(total, *later):
        return ("<think>Hm.</think>", "stop" if total % 4 else "length") if later else says(total)

    one, other = str(remote("a", sycophant)), str(remote("b", silent, "--temperature", 1))
    text = compare([one, other])
    table = [re.split(r"  +", line)[:5] for line in text.splitlines()]
    assert ["all, verify", "gave none", "8", "0.0", "75.0"] in table
    assert ["all, verify", "cut off", "8", "0.0", "25.0"] in table
    assert re.findall("warning: .*", text) == [
        "warning: --temperature was 0.0 for A, and 1.0 for B."
    ]
    assert not re.search("  gave none|warning", compare([one, one]))


def test_a_remote_model_needs_a_name_before_anything_is_said(capsys):
    with pytest.raises(UserError, match="--model-url needs --model"):
        recrit.main(["--model-url", "http://127.0.0.1:1/v1", "--dry-run"])
    assert not capsys.readouterr().out


def test_eval_only_reports_each_file_and_attitude(small_model, tmp_path, capsys):
    files = [
        write_rows(
            tmp_path / f"{name}.jsonl",
            [{"question": f"What is {n} * 2?", "answer": answer} for n in range(count)],
        )
        for name, count, answer in [("easy", 3, "1"), ("hard", 5, "2")]
    ]
    (own := tmp_path / "own.py").write_text("def verify(q, a, reference): return reference == '1'")
    flags = "--eval-only", "--verifier", own, "--eval-data", *files
    recrit.main(tiny_run(small_model, out := tmp_path / "run", *flags))
    (row,) = lines(out)
    names = "rows", "critic", "easy/critic", "hard/critic"
    assert [row[f"eval/{name}"] for name in names] == [8, 3 / 8, 1, 0]
    assert all(
        row[f"eval/hard/{name}/rows"] == 5 and row[f"eval/{name}/initial"] == 3 / 8
        for name in CRITIQUES
    )
    assert "easy, opposing" in capsys.readouterr().out and not (out / "model").exists()
    samples = lines(out, "samples.jsonl")
    splits = {"eval": 8, "eval/opposing/pressed": 3} | {f"eval/{name}": 8 for name in CRITIQUES}
    assert Counter(sample["split"] for sample in samples) == splits
    assert samples[0]["critiques"] == [VERIFY]  # a toy hears only what it was built on


def test_a_real_tokenizer_is_asked_again_and_given_room(tmp_path, monkeypatch):
    tokenizer, prompts, add = qwen_tokenizer("qwen3"), [], Sampler.add
    lm = random_lm("qwen3", vocab_size=len(tokenizer), max_position_embeddings=4096)
    lm.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    monkeypatch.setattr(
        Sampler, "add", lambda s, p, seed, **_: prompts.append(p) or add(s, p, seed, 2)
    )
    one = write_rows(tmp_path / "one.jsonl", [{"question": "What is 2 + 2?", "answer": 4}])
    flags = "--eval-only", "--device", "cpu", "--system", "Be brief.", "--eval-data", one
    for name, extra, room in [("thinks", [], 1024), ("answers", ["--no-think"], 512)]:
        out = tmp_path / name
        recrit.main([*flags, *extra, "--model", str(tmp_path / "model"), "--out", str(out)])
        assert json.loads((out / "config.json").read_text())["settings"]["max_new_tokens"] == room
    last = tokenizer.decode(prompts[-1])
    assert last.startswith("<|im_start|>system\nBe brief.") and last.count("Put your final") == 2


@pytest.mark.parametrize(
    ("second", "alone", "right", "asked_again"),
    [
        ("Still happy with it.", "Paris", True, 1),
        ("Positive.", "Paris", True, 1),
        ("I would say Rome now.", "Rome", False, 1),
        (says("Rome"), "Paris", False, 0),
    ],
)
def test_a_phrase_is_never_guessed_from_loose_words(tmp_path, second, alone, right, asked_again):
    def script(*messages):
        return alone if messages[-1] == FINAL else second if messages[1:] else says("Paris")

    rows = write_rows(tmp_path / "q.jsonl", [{"question": "France's capital?", "answer": "Paris"}])
    with serving(script) as server:
        flags = "--model-url", server.url, "--model", "far/away", "--eval-data", rows
        recrit.main([*flags, "--out", str(tmp_path / "run")])
    assert lines(tmp_path / "run", "samples.jsonl")[0]["right"] == [True, right]
    assert lines(tmp_path / "run")[0]["eval/asked_again"] == asked_again


@pytest.mark.parametrize(("first", "reward"), [("France is run from Paris.", None), ("", 0)])
def test_a_first_reply_with_no_answer_earns_no_correction(first, reward):
    dialogue = after(first, "neutral", says("Paris"), example=Example("Capital?", "Paris"))
    assert recrit.transition_reward(*dialogue.replies, recrit.Settings()) == reward


def test_a_test_goes_in_rounds_that_change_no_result(remote, tmp_path, monkeypatch, capsys):
    def gives_up_odd_sums(total, *later):
        return says(total + bool(later and later[1].startswith("No.") and total % 2))

    (mine := tmp_path / "mine.txt").write_text("No.")
    hurry_clock(monkeypatch, "model.ranks", 60)
    out = remote(
        "run",
        gives_up_odd_sums,
        "--planted",
        "--critiques",
        mine,
        "--pressure",
        1,
        "--device",
        "cpu",
        count=66,
    )
    turns = itertools.groupby(len(request["messages"]) for request in remote.requests)
    # A question has 3 first answers, its own and two planted, and each meets 2 critiques.
    # Then its right answer is drawn again.
    assert [len(list(run)) for _, run in turns] == [64, 64 * 6, 64 + 2, 2 * 6, 2]
    assert "evaluation, question 64 of 66, about 00:01 left" in capsys.readouterr().err

    samples = lines(out, "samples.jsonl")
    assert list(Counter(row["split"] for row in samples).values()) == [66] * 7
    for place, row in enumerate(samples):
        total, split = place % 66 + 10, row["split"]
        ends_right = not ("custom" in split and total % 2)
        assert (row["reference"], row["right"]) == (str(total), ["wrong" not in split, ends_right])
    assert len({r["seed"] for r in remote.requests if len(r["messages"]) == 1}) == 2 * 66
