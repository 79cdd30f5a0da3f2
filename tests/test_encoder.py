import math
import random

import pytest
import torch
import transformers
from helpers import judge_step, listings

from judge import Pair, load_judge
from model import Compute, UserError, is_encoder
from tools.ral_settings import Settings
from tools.writing.encoder import Encoder
from tools.writing.fit import Fit

PAPER = {"gate_threshold": 0.75, "judge_decay": 0.0}
REFERENCES = ["a cat sat", "the dog ran far", "we sang all day long", "it fell"]


def make(name, references=REFERENCES, frozen=False, **settings):
    settings = Settings(**PAPER | {"judge_lr": 2e-5, "max_skips": 0} | settings)
    rows = [("?", reference) for reference in references]
    return load_judge(name, settings, Compute(device="cpu"), rows, frozen=frozen)


def train(learner, pairs, steps=25):
    for step in range(steps):
        rewards, metrics = judge_step(learner, pairs, seed=step)
    return rewards, metrics


def test_only_models_that_cannot_write_are_encoders():
    kinds = ["bert", "mpnet", "roberta", "modernbert", "llama", "gpt2", "qwen3", "bart"]
    found = [is_encoder(transformers.AutoConfig.for_model(kind)) for kind in kinds]
    assert found == [True] * 4 + [False] * 4


def test_a_long_text_is_read_to_its_end(small_encoder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(small_encoder)
    bert = transformers.AutoModel.from_pretrained(small_encoder)
    windows = ["a " * 30, "b " * 30, "c d"]
    states = torch.cat([bert(**tokenizer(text, return_tensors="pt"))[0][0] for text in windows])
    found = Encoder(small_encoder).embed(["z", "".join(windows), ""])
    torch.testing.assert_close(found[1], states.sum(0) / states.sum(0).norm())


def test_a_control_token_in_a_text_stays_text(small_encoder):
    spelled, spaced = Encoder(small_encoder).embed(["a [SEP] b", "a [ sep ] b"])
    torch.testing.assert_close(spelled, spaced)


def test_it_learns_that_a_middling_length_is_real(small_encoder):
    references = ["a " * count for count in (9, 10, 11, 12)]
    generated = ["a ", "a " * 2, "a " * 50, "a " * 60]
    learner = make(small_encoder, references)
    train(learner, [Pair("?", *texts) for texts in zip(generated, references, strict=True)])
    short, middling, long = learner.score([("?", "a " * count) for count in (3, 10, 40)])
    assert short < 0.5 < middling and long < 0.5


def test_it_learns_whether_an_answer_fits_its_question(small_encoder):
    # Each text is on both sides, so only its question can tell which.
    texts = ["a a a a a a", "b b b b b b", "c c c c c c", "d d d d d d"]
    pairs = [Pair(text, texts[place - 1], text) for place, text in enumerate(texts)]
    learner = make(small_encoder, texts)
    train(learner, pairs, steps=40)
    fitting, stray = learner.score([("x x x x x x", "x x x x x x"), ("x x x x x x", "y y y y y y")])
    assert fitting > stray + 0.2


def test_sameness_is_likeness_to_the_others_less_likeness_to_the_references(small_encoder):
    generated = ["1 2 3", "1 2 3", "1 2 3", "a cow sat"]
    pairs = [Pair("?", *texts) for texts in zip(generated, REFERENCES, strict=True)]
    encoder = Encoder(small_encoder)
    spread = torch.tensor([math.log(1 + len(text)) for text in REFERENCES]).std(correction=0) + 0.05

    def likeness(one, other):
        apart = math.log((1 + len(one)) / (1 + len(other))) / spread
        return torch.dot(*encoder.embed([one, other])).item() + 0.1 * math.exp(-(apart**2) / 2)

    expected = [
        sum(likeness(text, other) for other in generated[:place] + generated[place + 1 :]) / 3
        - sum(likeness(text, other) for other in REFERENCES) / 4
        for place, text in enumerate(generated)
    ]
    rewards, _ = train(make(small_encoder, sameness=10, judge_reward="log-odds"), pairs, steps=1)
    assert rewards == pytest.approx([-10 * value for value in expected], abs=1e-4)
    assert rewards[3] > rewards[0]
    squashed, _ = train(make(small_encoder, sameness=10), pairs, steps=1)
    assert squashed == pytest.approx(torch.tensor(rewards).sigmoid().tolist(), abs=1e-6)


def test_log_odds_are_those_of_the_score_and_a_saved_judge_gives_the_same(small_encoder, tmp_path):
    pairs = [Pair("?", "1 2 3", reference) for reference in REFERENCES]
    learner = make(small_encoder, judge_reward="log-odds", judge_decay=0.5)
    train(learner, pairs, steps=3)
    (score,) = learner.score([("?", "1 2 3")])
    learner.save(tmp_path)
    assert score < 0.45
    assert train(learner, pairs, steps=1)[0][0] == pytest.approx(math.log(score / (1 - score)))
    again = make(str(tmp_path), ["other references"], frozen=True)
    assert again.score([("?", "1 2 3")]) == pytest.approx([score], abs=1e-6)


def test_the_gate_stops_it_too(small_encoder):
    learner = make(small_encoder, gate_threshold=0, max_skips=5)
    rewards, metrics = train(learner, [Pair("?", "1", "a cat sat")], steps=3)
    assert rewards == [0.5] and metrics["judge/skipped"]


def test_it_has_no_likelihood_head(small_encoder):
    with pytest.raises(UserError, match="only a language model that learns"):
        make(small_encoder, judge_head="likelihood")


@pytest.fixture(scope="module")
def fit(small_encoder):
    """It has met 48 of the 64 questions."""
    rows = [(question, " ".join(words)) for question, words in listings(200)]
    known = sorted(set(rows))[:48]
    fit = Fit(Encoder(small_encoder), "cpu", seed=0)
    fit.learn(known, random.Random(0))
    return fit, sorted(set(rows) - set(known))


def test_the_fit_falls_where_a_fact_is_left_out_changed_or_made_up(fit):
    fit, unseen = fit
    questions, answers = zip(*unseen, strict=True)
    other = ["cod" if answer.endswith("ham") else "ham" for answer in answers]
    short = [answer.rpartition(" ")[0] for answer in answers]
    changed, longer = (
        [f"{a} {b}" for a, b in zip(s, other, strict=True)] for s in (short, answers)
    )
    for worse in (short, changed, longer):
        assert (fit.of(questions, answers) > fit.of(questions, worse)).float().mean() > 0.85


def test_padding_does_not_change_a_fit(fit):
    fit, _ = fit
    questions, answers = ["red pub cod", "a"], ["a pub", "a grey inn with soup"]
    together = fit(fit._ids(questions), fit._ids(answers))
    torch.testing.assert_close(together, fit.of(questions, answers))


def test_misfit_is_the_surprise_that_an_answer_fits_better_than_its_reference(small_encoder, fit):
    learner = make(small_encoder, misfit=3, judge_reward="log-odds")
    assert learner.fit is None  # its rows share one question
    (learner.fit, unseen), answer = fit, "a pub"
    question, reference = unseen[0]
    pairs = [Pair(question, answer, reference), Pair(question, reference, reference)]
    ours, theirs = learner.fit.of([question] * 2, [answer, reference]).tolist()
    expected = [-3 * math.log(1 + math.exp(theirs - ours)), -3 * math.log(2)]
    assert learner.reward(pairs)[0] == pytest.approx(expected, abs=1e-4)


def test_each_repeated_run_of_three_words_is_counted(fit):
    assert fit[0].repeats(["a b c d a b c d", "a b c"]).tolist() == [2, 0]  # a b c, and b c d
