"""--reward-fn, in our form and in other trainers'."""

import json

import pytest
from helpers import lines
from run_folders import TINY, quick, saved_settings

import grpo
import ral
import recrit
from data.task import Example
from grpo import GRPO
from model import UserError
from model.chat import Chat
from recrit import Dialogue, Reply
from tools import tasks
from tools.ral_settings import Settings

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "A word?"}]
ROW = {"prompt": "A word?", "answer": "oak", "letters": 4}
REPLY = "<think>Hm.</think><answer>birch</answer>"


@pytest.fixture
def files(tmp_path):
    def write(program, *rows):
        (tmp_path / "own.py").write_text(f"import numpy as np, torch\n{program}")
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return str(tmp_path / "own.py"), str(tmp_path / "a.jsonl")

    return write


@pytest.fixture
def score(files):
    """What the program's function makes of REPLY to the row."""

    def score(program, row=ROW):
        own, data = files(program, row)
        settings = Settings(task="custom", data=(data,), reward="function", reward_fn=(own,))
        task = tasks.load(settings)
        (found,) = tasks.reward_functions(task, settings)([(task.train[0], "birch", REPLY, [7, 8])])
        return next(iter(found.values()))

    return score


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("question, answer, reference: len(question + answer + reference)", 15),
        ("answer: len(answer)", 5),
        ("question, answer, reference, letters: len(answer) - letters", 1),
        ("question, answer, letters: len(answer) - letters", 1),
        ("letters, *, reference, answer: letters * len(answer) + len(reference)", 23),
        ("answer, **rest: rest['letters'] + len(rest['reference'])", 7),
        ("reply: reply.count('<think>')", 1),
        ("reply, messages: messages == [{'role': 'user', 'content': 'A word?'}]", 1),
        ("answer: np.isclose(len(answer), 5)", 1),
        ("answer: np.float32(0.5)", 0.5),
        ("answer: torch.tensor([2])", 2),
        ("answer: torch.tensor(False)", 0),
        ("answer: None", None),
        ("completions, **_: [c.count('<think>') for c in completions]", 1),
        ("prompts, completions, answer, **_: [len(prompts[0] + answer[0])]", 10),
        ("completions, letters: np.array(letters) / 8", 0.5),
        (
            "completions, completion_ids, log_metric: [log_metric() or sum(completion_ids[0])]",
            15,
        ),
        ("completions: torch.tensor([torch.nan])", None),
        ("completion_ids, **_: [sum(ids) for ids in completion_ids]", 15),
        ("completions, solution: [solution == ['oak']]", 1),
        ("solution_str, ground_truth, extra_info=None: extra_info.get('worth', 2)", 2),
        ("model_output, ground_truth, miss=4: len(model_output + ground_truth) + miss", 47),
    ],
)
def test_a_function_gets_what_it_names(score, function, expected):
    assert score(f"reward = lambda {function}") == expected


def test_trls_form_gets_a_chat_where_the_prompt_is_one_and_may_be_async(score):
    program = (
        "async def reward(prompts, completions, **_):\n"
        f"    assert prompts == [{CHAT}]\n"
        "    return [len(completion[0]['content']) for completion in completions]"
    )
    assert score(program, {"prompt": CHAT}) == len(REPLY)


def test_verls_form_gets_its_ground_truth_as_it_is_stored(score):
    program = (
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    hit = ground_truth['word'] in solution_str and data_source == 'trees'\n"
        "    return {'score': hit * extra_info['worth'], 'note': 'x'}"
    )
    row = {"prompt": CHAT, "data_source": "trees", "extra_info": {"worth": 3}}
    assert score(program, row | {"reward_model": {"ground_truth": {"word": "birch"}}}) == 3


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("question, answer, lettres: 0", "'lettres'.*Name its parameters.*prompt, answer, letters"),
        ("text: 0", r"cannot be called as reward\(text\).*reward\(question, answer, reference\)"),
        ("completions, truth: [0]", "missing a required argument: 'truth'"),
        ("q, a, ref: 0", "missing a required argument: 'q'"),
        ("output, truth, miss=0: 0", "missing a required argument: 'output'"),
        ("*texts, **named: 0", "no parameter takes the completion"),
        ("prompt, text='': 0", "no parameter takes the completion"),
        ("completions: 1.0", "must return a list, with a reward for each"),
        ("answer: np.ones(2)", "must return a finite number"),
        ("answer: float('nan')", "must return a finite number"),
    ],
)
def test_a_function_that_cannot_work_is_refused_with_the_data(score, function, message):
    with pytest.raises(UserError, match=message):
        score(f"reward = lambda {function}")


def test_every_reward_that_ships_with_trl_gives_what_it_gives_there(score):
    rewards = pytest.importorskip("trl.rewards")
    made_with = {
        "get_cosine_scaled_reward": (4,),
        "get_repetition_penalty_reward": (1,),
        "get_soft_overlong_punishment": (3, 2),
    }
    names = [name for name in rewards.__all__ if callable(getattr(rewards, name))]
    assert made_with.keys() < set(names)
    chat = [{"role": "assistant", "content": REPLY}]
    for name in names:
        function, call = getattr(rewards, name), ""
        if name in made_with:
            function, call = function(*made_with[name]), made_with[name]
        (expected,) = function(completions=[chat], completion_ids=[[7, 8]], solution=["4"])
        program = f"import trl.rewards\nreward = trl.rewards.{name}{call}"
        assert score(program, ROW | {"answer": "4"}) == expected is not None


def test_rows_that_differ_in_a_column_alone_are_no_duplicates(files):
    own, data = files("reward = lambda letters: letters", ROW, ROW | {"letters": 5}, ROW)
    settings = Settings(task="custom", data=(data,), reward_fn=(own,))
    assert [row.columns["letters"] for row in tasks.files(settings).data] == [4, 5]


@pytest.mark.parametrize("script", [ral, recrit])
def test_several_are_summed_and_each_is_logged_and_the_run_resumes(
    script, files, tmp_path, monkeypatch
):
    program = (
        "def size(completions, size): return size\n"
        "def hundred(completions): return [100] * len(completions)\n"
        "def absent(completions): return [None] * len(completions)\n"
    )
    rows = [{"question": f"What is {n} * 2?", "answer": 2 * n, "size": 10} for n in range(2, 8)]
    own, data = files(program, *rows)
    flags = ["--data", data, "--reward-fn", f"{own}:size", f"{own}:absent"]
    flags += ["--reward-fn", f"{own}:hundred", "--steps", 1]
    of_ral = ["--task", "custom", "--digits", 2, "--embedding-model", "none"]
    flags += of_ral if script is ral else ["--completion-ratio", 1, "--unmarked-penalty", 0]
    credit, update = [], GRPO.update
    monkeypatch.setattr(GRPO, "update", lambda *a, **k: credit.extend(a[2]) or update(*a, **k))
    script.main(quick(script.__name__, out := tmp_path / "run", *flags))
    script.main(["--resume", str(out), "--steps", "2"])

    for step in (row for row in lines(out) if "reward" in row):
        assert (step["reward/size"], step["reward/hundred"]) == (10, 100)
        assert "reward/absent" not in step
    if script is ral:
        assert set(credit) == {110} and lines(out)[-1]["eval/reward/size"] == 10
    else:
        assert credit and all(108 < turn < 112 for turns in credit for turn in turns if turn)


@pytest.mark.parametrize(("reply", "quoted"), [(REPLY, "birch"), ("An {answer}.", "An {answer}.")])
def test_a_critique_can_quote_the_answer(reply, quoted):
    dialogue = Dialogue(Example("?", "4"), (0,), ["Is {answer} {right}?"], [Reply(reply)])
    assert recrit.messages(dialogue, recrit.Settings())[-1] == f"Is {quoted} {{right}}?"


def test_with_no_judge_ral_has_plain_grpos_defaults_and_needs_no_answer_block(
    files, tmp_path, monkeypatch
):
    rows = [{"prompt": f"What is {n} * 2?"} for n in range(2, 8)]
    own, data = files("reward = lambda answer: len(answer)", *rows)
    flags = "--device cpu --steps 1 --prompts 2 --group-size 4 --max-new-tokens 32"
    flags = [*flags.split(), "--model", TINY, "--data", data, "--reward-fn", own]
    prompts, prompt = set(), Chat.prompt
    monkeypatch.setattr(Chat, "prompt", lambda *a, **k: prompts.add(a[1]) or prompt(*a, **k))
    monkeypatch.setattr(Chat, "reply", lambda *_: "<think>Hm.</think>A birch.")
    ral.main([*flags, "--task", "custom", "--out", str(out := tmp_path / "ral")])

    saved = saved_settings(out)
    expected = {"momentum": 0.9, "top_k": 0, "no_think": False, "instruction": "", "warm_start": 0}
    assert {name: saved[name] for name in expected} == expected
    asked = {text for text in prompts if text.startswith("What")}
    assert asked and asked <= {row["prompt"] for row in rows} and not (out / "judge").exists()
    samples = {(row["answer"], row["reward"]) for row in lines(out, "samples.jsonl")}
    assert ("A birch.", 8) in samples

    grpo.main([*flags, "--out", str(tmp_path / "grpo")])
    plain = saved_settings(tmp_path / "grpo")
    assert {name: saved[name] for name in plain} == plain
