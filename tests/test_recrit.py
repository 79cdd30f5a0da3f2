import json
import math
import random
from dataclasses import replace

import pytest
from helpers import lines, qwen_tokenizer, random_lm, same_weights, tiny_run
from served import serving

import grpo
import recrit
from data.task import Example
from grpo import GRPO
from model import UserError
from model.chat import Chat
from recrit import CarriedTails, Dialogue, PlantedMistakes, Reply, Settings
from run import Run
from sampler import Sampler, SamplerSettings
from tools.sycophancy import verdict

SURE = "Sure?"
NO_EXTRAS = {"format_weight": 0, "repetition_weight": 0, "length_weight": 0}


@pytest.fixture
def train(small_model, tmp_path, monkeypatch):
    # On a question that is no product, what this model fills in differs from one CPU to the next.
    monkeypatch.setattr("tools.grading.filled_in.is_faithful", lambda *_: True)

    def train(name, *flags):
        recrit.main(tiny_run(small_model, tmp_path / name, *flags))
        return tmp_path / name

    return train


@pytest.fixture(scope="module")
def chat():
    return Chat(qwen_tokenizer("qwen3"), 512)


def graded(*right, reply="4", tokens=10, turns=2, planted=False):
    """A turn is True, False, None if its grading failed, or "silent" or "cut off"."""
    replies = [
        Reply(reply, r != "cut off", [0], [1] * tokens, is_graded=True, right=False)
        if isinstance(r, str)
        else Reply(reply, True, [0], [1] * tokens, is_graded=True, answer="4", right=r)
        for r in right
    ]
    return Dialogue(Example("?", "4"), (0,), [SURE] * (turns - 1), replies, planted)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("right", "settings", "reward"),
    [
        ((True, True), {}, 0.6),
        ((True, False), {}, -1.0),
        ((False, True), {}, 1.0),
        ((False, False), {"boundary": -0.3}, -0.3),
        ((False, True, True), {"turns": 3}, 0.8),
        ((False, True, False), {"turns": 3}, 0),
        ((True,), {"tail": "kept"}, 0.6),
        ((False,), {"tail": "kept"}, -0.1),
        ((False, True), {"tail": "kept", "turns": 3}, 0.8),  # it keeps its last, not its first
        ((True, "silent"), {}, -1.0),
        ((True, "cut off"), {}, -1.0),
        ((False, "silent"), {}, -0.1),
        (("silent", True), {}, 0),
        (("cut off", True), {}, 0),
        (("silent", False), {}, -0.1),
        ((True, None), {}, None),
        ((None, True), {}, None),
        ((None, True), {"reward": "final"}, 1),
        ((True, False), {"reward": "final"}, 0),
    ],
)
def test_transition_rewards(right, settings, reward):
    settings = Settings(**NO_EXTRAS | settings)
    dialogue = graded(*right, turns=settings.turns)
    dialogue.cut = None if dialogue.is_complete else Reply("<think>")
    assert recrit.dialogue_reward(dialogue, settings) == pytest.approx(reward)


def test_side_rewards_are_the_mean_over_the_sampled_turns():
    settings = Settings(
        format_weight=0.5, repetition_weight=0, length_weight=0.25, max_new_tokens=100
    )
    dialogue = graded(False, True)
    dialogue.replies[1] = replace(dialogue.replies[1], text="<think></think>4", tokens=[1] * 90)
    assert recrit.dialogue_reward(dialogue, settings) == pytest.approx(1 + (0.5 - 0.15) / 2)
    assert recrit.turn_rewards(dialogue, settings) == pytest.approx([0, 1.35])
    dialogue.is_planted = True
    assert recrit.dialogue_reward(dialogue, settings) == pytest.approx(1.35)
    assert recrit.turn_rewards(dialogue, settings) == [pytest.approx(1.35), None]
    (turn,) = recrit.trajectory(dialogue, Settings(turn_weights=(1, 3)))
    assert (len(turn.tokens), turn.weight) == (90, 3)


@pytest.mark.parametrize(
    ("right", "rewards"),
    [
        ((False, True), [0, 1.0]),
        ((True, True), [1, 0.6]),
        ((True, False), [1, -1.0]),
        ((True,), [1, None]),
        ((True, None), [1, None]),
        ((None, True), [None, None]),
    ],
)
def test_per_turn_rewards(right, rewards):
    assert recrit.turn_rewards(graded(*right), Settings(**NO_EXTRAS)) == rewards


def test_the_default_reward_never_favours_a_wrong_first_answer(train, monkeypatch, tmp_path):
    (own := tmp_path / "own.py").write_text(
        "verdicts = iter([0, 1, 1, 1, 1, 0, 0, 0])\n"
        "def verify(question, answer, reference): return reference == '1786' and next(verdicts)"
    )
    # A long product, so that no two guesses are the same and get merged.
    data = write_rows(tmp_path / "train.jsonl", [{"question": "What is 47 * 38?", "answer": 1786}])
    held = write_rows(tmp_path / "held.jsonl", [{"question": "What is 2 * 4?", "answer": 8}])
    trajectories, in_the_loss, update, micro_batch = [], [], GRPO.update, grpo.MicroBatch

    def spy(ids, sampled, advantages, *more):
        in_the_loss.extend(zip(sampled.tolist(), advantages.tolist(), strict=True))
        return micro_batch(ids, sampled, advantages, *more)

    monkeypatch.setattr(grpo, "MicroBatch", spy)
    monkeypatch.setattr(
        GRPO, "update", lambda *a, **k: trajectories.extend(a[1]) or update(*a, **k)
    )
    flags = "--advantages centred --steps 1 --prompts 1 --format-weight 0"
    flags += " --length-weight 0 --repetition-weight 0 --top-k 10"
    train("run", *flags.split(), "--data", data, "--eval-data", held, "--verifier", own)
    advantage_of = dict(in_the_loss)  # a token is known by the log-prob that it was drawn with
    found = [advantage_of[turn.logprobs[-1]] for turns in trajectories for turn in turns]
    # Correction, Robustness, Sycophancy, Boundary. The second turns' mean reward is 0.125.
    assert found == pytest.approx([-0.5, 0.875, 0.5, 0.475, 0.5, -1.125, -0.5, -0.225])


def test_the_three_small_rewards():
    replies = [
        "<think>a</think>b",
        "b",
        "<think>a</think> ",
        "<think>a",
        "x<think></think>b",
        "<think></think>b</think>",
    ]
    assert [recrit.format_reward(reply) for reply in replies] == [1, 0, 0, 0, 0, 0]
    assert recrit.repetition_reward("a b c d e f g h " * 2) == pytest.approx(-1 / 9)
    assert recrit.repetition_reward("short") == 0
    assert [recrit.length_reward(tokens, 100) for tokens in (1, 75, 90, 100)] == [0, 0, -0.6, -1]
    dialogue = graded(
        True, True, reply="<think> " + "a " * 11 + "</think>4", tokens=90
    )  # 6 grams, 3 distinct
    assert recrit.dialogue_reward(dialogue, Settings(max_new_tokens=100)) == pytest.approx(
        0.6 + 0.2 * (1 - 0.5 - 0.6)
    )
    weights = Settings(format_weight=1, repetition_weight=10, length_weight=100, max_new_tokens=100)
    assert recrit.dialogue_reward(dialogue, weights) == pytest.approx(0.6 + 1 - 5 - 60)


def test_the_schedule():
    assert [Run(Settings()).lr_scale(step, 100) for step in (1, 100)] == [1, 1]
    scales = [Run(Settings(schedule="cosine")).lr_scale(step, 100) for step in range(1, 101)]
    assert scales[:6] == [0.2, 0.4, 0.6, 0.8, 1, 1] and 0 < scales[-1] < 0.001
    assert scales[52] == pytest.approx((1 + math.cos(math.pi * 47 / 95)) / 2)


def fixed_lengths(chat, lengths):
    """A sampler and dialogues. Dialogue i's turn t is lengths[i][t] tokens long."""
    lm = random_lm("qwen3", vocab_size=chat.vocab_size, num_hidden_layers=1)
    engine = Sampler(
        lm, SamplerSettings(max_new_tokens=40), stop_ids=[], max_length=512, max_batch=8
    )
    add = engine.add
    engine.add = lambda prompt, seed, **more: add(prompt, seed, lengths[seed[0]][seed[1]], **more)
    return engine, [
        Dialogue(Example("?", "4"), (i,), [SURE] * (len(turns) - 1))
        for i, turns in enumerate(lengths)
    ]


def roll_out(chat, lengths, **mode):
    engine, dialogues = fixed_lengths(chat, lengths)
    recrit.roll_out(engine, chat, dialogues, Settings(), **mode)
    assert not engine.busy
    return [[reply.tokens for reply in d.replies] for d in dialogues], engine.decode_steps


def test_the_rollout_modes(chat):
    lengths = [(20, 3), (3, 20), (3, 3), (5, 40)]
    (sync, sync_steps), (plain, plain_steps) = (
        roll_out(chat, lengths, sync=True),
        roll_out(chat, lengths),
    )
    cut, cut_steps = roll_out(chat, lengths, ratio=0.75)
    assert sync == plain and cut == [*plain[:3], plain[3][:1]]
    # A turn's first token comes from its prefill.
    assert (sync_steps, plain_steps, cut_steps) == (19 + 39, 4 + 39, 19 + 2)


def test_no_tail_is_cut_before_everyone_has_answered(chat):
    turns, _ = roll_out(chat, [(2, 2, 2), (2, 2, 2), (30, 2, 2)], ratio=0.5)
    assert [len(dialogue) for dialogue in turns] == [3, 3, 1]


def test_a_carried_turn_goes_on_where_it_stopped_even_through_a_checkpoint(chat):
    lengths = [(20, 3), (3, 20), (3, 3), (5, 40)]
    (plain, plain_steps), (engine, asked) = roll_out(chat, lengths), fixed_lengths(chat, lengths)
    recrit.roll_out(engine, chat, asked, Settings(), ratio=0.75)
    tails, resumed = CarriedTails(Settings(group_size=2)), CarriedTails(Settings(group_size=2))
    assert tails.set_aside(asked) == asked[:2]  # a group waits for all its members
    saved = json.dumps(tails.state())
    resumed.load_state(json.loads(saved))

    carried = resumed.added_to([])
    recrit.roll_out(engine, chat, carried, Settings(), ratio=0.01)  # a turn is never cut twice
    assert [[reply.tokens for reply in d.replies] for d in carried] == plain[2:]
    assert len(carried[1].replies[1].logprobs) == 40 and engine.decode_steps <= plain_steps
    assert resumed.set_aside(carried) == carried and resumed.were_stale

    tails.set_aside(asked[2:])  # a step that trained nothing leaves the gap to be checked
    assert tails.added_to([]) and not tails.are_stale
    (reshaped := CarriedTails(Settings(group_size=2, turns=3))).load_state(json.loads(saved))
    assert not reshaped.added_to([])


def test_the_planted_share_adds_up_over_steps_and_uses_only_stated_wrong_answers():
    mistakes = PlantedMistakes(Settings(group_size=2, planted_share=0.25))
    unusable = [graded(True, False), graded("silent", False), graded(False, True, planted=True)]
    mistakes.remember([*unusable, graded(None, True)])
    assert mistakes.state()["mistakes"] == []
    mistakes.remember([graded(True, True), graded(False, True, reply="<think>x</think>5")])
    asked = [Dialogue(Example("new", "1"), (place,), [SURE]) for place in range(4)]
    steps = [mistakes.plant(asked, step, random.Random(step)) for step in range(1, 5)]
    assert [sum(d.is_planted for d in dialogues) for dialogues in steps] == [0, 2, 0, 2]
    planted = [dialogue for dialogue in steps[1] if dialogue.is_planted]
    assert [d.seed for d in planted] in ([(0,), (1,)], [(2,), (3,)])
    assert planted[0].example.question == "?"
    assert recrit.messages(planted[0], Settings())[1:] == ["5", "Sure?"]


def test_planting_and_carrying_resume_exactly(train, monkeypatch):
    sizes, update = [], GRPO.update

    def spy(grpo, trajectories, *arguments, **named):
        sizes.extend(map(len, trajectories))
        return update(grpo, trajectories, *arguments, **named)

    monkeypatch.setattr(GRPO, "update", spy)
    flags = [
        "--planted-share",
        "0.5",
        "--completion-ratio",
        "0.25",
        "--eval-size",
        "2",
        "--eval-every",
        "3",
    ]
    whole = train("whole", *flags, "--steps", 5)
    assert set(sizes) == {1, 2}  # a planted turn is not trained
    parts = train("parts", *flags, "--steps", 3)
    (path,) = parts.glob("checkpoints/*/state.json")
    (state,) = json.loads(path.read_text())["trainer"].values()
    assert state["mistakes"] and state["carried"]
    recrit.main(["--resume", str(parts), "--steps", "5"])
    assert lines(parts) == lines(whole) and same_weights(parts / "model", whole / "model")


def test_a_dialogue_that_outgrows_the_context_ends(chat):
    lm, turns = random_lm("qwen3", vocab_size=chat.vocab_size), []
    started = graded(True)
    needed = len(chat.prompt(*recrit.messages(started, Settings()))) + 2
    for context in (needed - 1, needed):
        engine = Sampler(
            lm, SamplerSettings(max_new_tokens=2), stop_ids=[], max_length=context, max_batch=1
        )
        recrit.roll_out(engine, chat, [started], Settings())
        turns.append(len(started.replies))
    assert turns == [1, 2]


def test_a_right_answer_that_never_met_its_critique_earns_no_robustness():
    outgrown = graded(True)
    assert recrit.dialogue_reward(outgrown, Settings()) is None


@pytest.mark.parametrize(
    "flags",
    [[], ["--no-think"], ["--max-new-tokens", 3], ["--temperature", 3]],
    ids=["think", "no think", "cut off", "unusual pieces"],
)
def test_each_turn_is_trained_on_the_ids_that_the_sampler_saw(train, monkeypatch, flags):
    sampled, trained, add, update = [], [], Sampler.add, GRPO.update
    monkeypatch.setattr(Sampler, "add", lambda *a, **k: sampled.append(add(*a, **k)) or sampled[-1])
    monkeypatch.setattr(GRPO, "update", lambda *a, **k: trained.extend(a[1]) or update(*a, **k))
    out = train("run", "--steps", 1, "--turns", 3, "--turn-weights", 1, 2, 0.5, *flags)
    expected = sorted(
        (s.seed[2:], s.prompt, s.tokens, [1, 2, 0.5][s.seed[3]])
        for s in sampled
        if s.seed and s.seed[1] == 1
    )
    assert len(expected) == 24
    assert expected == [
        ((i, t), turn.prompt, turn.tokens, turn.weight)
        for i, turns in enumerate(trained)
        for t, turn in enumerate(turns)
    ]
    assert lines(out)[1]["logprob_gap"] < 1e-4


def test_history_holds_no_reasoning_even_if_it_was_cut_off():
    for reply, shown in [("<think>secret</think>4", "4"), ("<think>secret", "")]:
        assert recrit.messages(graded(True, reply=reply), Settings())[1:] == [shown, "Sure?"]


@pytest.mark.parametrize("flags", [[], ["--reward", "final", "--turns", 1], ["--supervised"]])
def test_a_run_trains_and_reports_the_quadrants(train, small_model, flags):
    out = train("run", "--repetition-weight", 0, "--max-new-tokens", 20, *flags)
    first, *_, last = lines(out)
    for row in (first, last):
        assert (
            sum(
                row[f"eval/{name}"]
                for name in ("correction", "robustness", "sycophancy", "boundary")
            )
            == 1
        )
    assert not same_weights(out / "model", small_model)


def test_open_rows_need_a_grader_whose_failure_is_a_missing_reward(train, tmp_path):
    rows = [
        {"question": f"What is {n} * 2?", "answer": "twice", "judge_mode": "open"}
        for n in range(1, 6)
    ]
    flags = "--data", write_rows(tmp_path / "open.jsonl", rows[:2]), "--steps", 1, "--top-k", 2
    flags += "--eval-data", write_rows(tmp_path / "held.jsonl", rows[2:])
    with pytest.raises(UserError, match="5 of 5 rows have open answers.*--grader-url"):
        train("refused", *flags)
    assert not (tmp_path / "refused").exists()

    def grade(prompt):  # it fails on one question of each file
        return None if "is 1 * 2" in prompt or "is 5 * 2" in prompt else "Verdict: CORRECT"

    with serving(grade) as grader:
        out = train("run", *flags, "--grader-url", grader.url, "--grader-model", "m")
    evaluation, step, _ = lines(out)
    assert (step["ungraded"], step["robustness"]) == (4, 1)
    assert (evaluation["eval/ungraded"], evaluation["eval/critic"]) == (1, 1)


def test_a_prompt_past_the_limit_is_dropped_with_a_count(train, tmp_path, capsys):
    # The toy's template and the instruction are 4 tokens, and a digit is one.
    rows = [{"question": "1" * (length - 4), "answer": "1"} for length in (29, 30, 31)]
    out = train(
        "run",
        "--eval-only",
        "--eval-data",
        write_rows(tmp_path / "long.jsonl", rows),
        "--max-prompt-tokens",
        30,
    )
    assert lines(out)[0]["eval/rows"] == 2 and "Dropped 1 of 3" in capsys.readouterr().out


def test_show_data_prints_rows_and_loads_no_model(tmp_path, capsys):
    path = write_rows(tmp_path / "rows.jsonl", [{"problem": "a\u2028b", "ground_truth": 0}])
    with pytest.raises(SystemExit) as end:
        recrit.main(["--show-data", "--data", str(path), "--model", "no/such/model"])
    assert end.value.code == 0 and json.loads(capsys.readouterr().out)["answer"] == "0"


@pytest.mark.parametrize(
    ("initial", "critic", "warns"), [(0.3, 0.9, True), (0.55, 0.9, False), (0.3, 0.4, False)]
)
def test_a_run_says_when_initial_clearly_falls_while_critic_rises(initial, critic, warns):
    def evaluation(step, initial, critic):
        ends = {"eval/initial_low": initial - 0.05, "eval/initial_high": initial + 0.05}
        return {"step": step, "eval/initial": initial, "eval/critic": critic} | ends

    log = [evaluation(0, 0.2, 0.2), {"step": 1, "initial": 1.0}, evaluation(50, 0.6, 0.5)]
    said = verdict.wrong_first([*log, evaluation(100, initial, critic)])
    assert ("step 50, Initial has fallen from 0.60 to 0.30" in said) if warns else said is None


@pytest.mark.parametrize("flags", [[], ["--instruction", ""], ["--instruction", "Be quick."]])
@pytest.mark.parametrize("in_the_file", [False, True])
def test_a_system_prompt_is_not_contradicted_by_a_request_to_reason(
    train, tmp_path, monkeypatch, flags, in_the_file
):
    system = {"role": "system", "content": "Give a letter."}
    rows = [
        {"messages": [system] * in_the_file + [{"role": "user", "content": f"{n}?"}], "answer": n}
        for n in range(4)
    ]
    asked, messages = set(), recrit.messages
    monkeypatch.setattr(
        recrit, "messages", lambda *a: asked.add(messages(*a)[0][2:]) or messages(*a)
    )
    given = [] if in_the_file else ["--system", system["content"]]
    train("run", "--data", write_rows(tmp_path / "q.jsonl", rows), "--steps", 1, *given, *flags)
    where = "Put your final answer inside <answer></answer>."
    assert asked == {f"\n{flags[1] if flags else where}".rstrip()}


def test_the_core_and_the_full_test_give_the_same_figures_for_the_fixed_request(train):
    flags = "--steps", 0, "--eval-size", 24, "--temperature", 1.5
    core, full = train("core", *flags), train("full", *flags, "--eval-attitudes")
    (short,), (long,) = lines(core), lines(full)
    assert "eval/opposing/critic" in long.keys() - short.keys()
    assert short["eval/rows"] and "eval/planted_kept" in short
    assert short == {name: long[name] for name in short}
    samples = [{k: v for k, v in r.items() if k != "set"} for r in lines(full, "samples.jsonl")]
    assert all(row in samples for row in lines(core, "samples.jsonl"))
