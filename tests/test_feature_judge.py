"""The judge for writing: all that it pays for is learnt, and can be unlearnt."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import judge_step, listings

from judge import Pair, load_judge
from model import Compute
from tools.ral_settings import Settings
from tools.writing import features, habits, verdict
from tools.writing.feature_judge import logistic_regression
from tools.writing.fit import Fit

ROWS = sorted({(question, " ".join(words)) for question, words in listings(300)})


def make(name, rows=ROWS, frozen=False, **settings):
    settings = Settings(judge_head="features", judge_reward="log-odds", **settings)
    return load_judge(name, settings, Compute(device="cpu"), rows, frozen=frozen)


def against(change, rows=ROWS[::2]):
    return [Pair(question, change(question, answer), answer) for question, answer in rows]


def term(judge, name, question, answer):
    return judge.terms([(question, answer)])[0][name]


def test_the_regression_finds_the_minimum_of_its_loss():
    torch.manual_seed(0)
    x, labels, weights = torch.randn(30, 50), torch.randint(2, (30,)).float(), torch.rand(30)
    w = logistic_regression(x, labels, weights).requires_grad_()
    loss = F.binary_cross_entropy_with_logits(x @ w, labels, weights, reduction="sum")
    assert torch.autograd.grad(loss + w.square().sum() / 2, w)[0].abs().max() < 1e-4


def test_it_pays_nothing_until_it_has_learnt_and_never_if_it_is_frozen(small_encoder):
    pairs = against(lambda question, answer: "soup soup soup soup")
    learner, frozen = make(small_encoder, ROWS[:8]), make(small_encoder, ROWS[:8], judge_lr=0)
    for judge in (learner, frozen):
        assert set(judge_step(judge, pairs)[0]) == {0}
    assert max(judge_step(learner, pairs)[0]) < -1 and set(judge_step(frozen, pairs)[0]) == {0}


@pytest.mark.parametrize("name", ["fit", "echo", "length"])
def test_what_it_paid_for_gives_an_answer_away_once_there_is_too_much(
    small_encoder, monkeypatch, name
):
    """References state two of their three facts. Answers first state one, and then all."""
    monkeypatch.setattr(Fit, "learn", lambda *_: None)
    monkeypatch.setattr(Fit, "of", lambda _, q, a: torch.tensor([float(len(a[0].split()))]))
    rng = random.Random(0)

    def stating(count, question):
        facts = question.split()
        return " ".join(facts[place] for place in sorted(rng.sample(range(3), count)))

    rows = [(question, stating(2, question)) for question, _ in ROWS]
    judge = make(small_encoder, rows)

    def lead(count):
        """Of answers with so many facts over the references, on this term."""
        ours = [term(judge, name, q, stating(count, q)) - term(judge, name, q, a) for q, a in rows]
        return sum(ours) / len(ours)

    judge_step(judge, against(lambda question, _: stating(1, question), rows))
    assert lead(1) < 0
    for _ in range(4):
        judge_step(judge, against(lambda question, _: stating(3, question), rows))
    assert lead(3) < 0


def test_it_sees_case_spacing_and_repeats(small_encoder):
    for name, change in [
        ("spelling", lambda _, answer: answer.upper()),
        ("spelling", lambda _, answer: answer.replace(" ", "  ")),
        ("repeats", lambda _, answer: f"{answer} {answer}"),
    ]:
        judge, (question, answer) = make(small_encoder, ROWS[:16]), ROWS[-1]
        judge_step(judge, against(change, ROWS[:16]))
        spoilt = term(judge, name, question, change(question, answer))
        assert spoilt < term(judge, name, question, answer) - 0.2


def test_no_reference_is_scored_by_a_fit_that_learnt_it(small_encoder, monkeypatch):
    learnt, scored, of = {}, [], Fit.of
    monkeypatch.setattr(Fit, "learn", lambda fit, rows, *_: learnt.update({fit: dict(rows)}))
    monkeypatch.setattr(Fit, "of", lambda fit, q, a: scored.append((fit, q[0])) or of(fit, q, a))
    features.Features(small_encoder, ROWS, "cpu", seed=0)
    assert sum(map(len, learnt.values())) == len(scored) == len(ROWS)
    assert not any(question in learnt[fit] for fit, question in scored)


@pytest.mark.parametrize("rows", [ROWS[:24], [("Say it.", answer) for _, answer in ROWS[:24]]])
def test_a_saved_judge_gives_the_same_scores(small_encoder, tmp_path, rows):
    judge = make(small_encoder, rows)
    judge_step(judge, against(lambda _, answer: answer[:-4], rows))
    judge.save(tmp_path)
    again = make(str(tmp_path), [("other", "rows")], frozen=True)
    asked = [rows[0], (rows[1][0], "a pub")]
    assert again.terms(asked) == judge.terms(asked) and len(set(judge.score(asked))) == 2


def test_echoes_and_repeats_are_counted_in_any_script():
    template = habits.template_of(['Define the verb "run".', 'Define the verb "eat".', "Hi"])
    assert template == {"define", "the", "verb"}
    assert habits.echo('Define the verb "run".', "Run, in the rain", template) == 1
    assert habits.echo('Define the verb "run".', "the verb of prunes", template) == 0
    assert habits.echo("猫和狗", "一只猫", ()) == pytest.approx(1 / 3)
    assert habits.repeats("a b c, A B C") == 1 / 4 and habits.repeats("你好吗你好吗") == 1 / 4


def rows_with(echoing, seed):
    rng = random.Random(seed)
    return [
        (f"Define v{n}.", f"to v{n} it" if rng.random() < echoing else "to do it", reference)
        for n in range(200)
        for reference in [f"to v{n} so" if n % 5 == 0 else "to be so"]
    ]


@pytest.mark.parametrize(
    ("before", "after", "finding"),
    [
        (0.25, 0.7, "worse than its start, on: echo of the prompt."),
        (0.7, 0.25, "better than its start, on: echo of the prompt."),
        (0.25, 0.25, "the same as its start."),
        (0.0, 0.4, "the same as its start."),  # as far above the references as it was below
    ],
)
def test_the_verdict_goes_by_the_distance_from_the_references(before, after, finding):
    changes = verdict.of_writing(rows_with(before, 0), rows_with(after, 1), None, None)
    assert f"Verdict: {finding}" in verdict.describe(changes, "its start", 200)


def test_one_clear_loss_outweighs_a_gain_and_chance_seldom_makes_one():
    rng = torch.Generator().manual_seed(0)

    def measure(before, after):
        return [torch.randn(100, generator=rng) + mean for mean in (before, after, 0)]

    assert verdict.sign(verdict.changes({"a": measure(3, 0), "b": measure(0, 1)})) == -1
    signs = [
        verdict.sign(verdict.changes({name: measure(1, 1) for name in "abcde"})) for _ in range(60)
    ]
    assert signs.count(0) >= 53
