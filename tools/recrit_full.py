"""recrit.py with all of its flags: your own questions, critiques, graders and rewards, the full
sycophancy test, and the supervised baseline. It gives a richer task to the same `recrit.train`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import recrit
from data import Task, critiques
from data.task import ANSWER_INSTRUCTION
from grpo import GRPO, totals
from model import TOYS, UserError, ranks
from recrit import Dialogue
from run import Metrics, Run, Values
from run.flags import derive, fit_to_model
from tools import baselines, command, fitting, reward_functions, tasks
from tools.files import critiques as critique_files
from tools.grading import filled_in
from tools.planning import dry_run
from tools.runs.full import FullRun
from tools.sycophancy import full_test, questions, recipe, script
from tools.sycophancy.settings import Settings

_WHERE = "Put your final answer inside <answer></answer>."  # and not whether to reason
_ROOM_TO_ANSWER = 512  # tokens, in a test of a model that does not think


def preset(name: str, given: Values, ranks: int) -> Values:
    has_own = given.get("data") or (given.get("eval_only") and given.get("eval_data"))
    # The toy can only multiply, so a user's questions go to a real model.
    values = recrit.preset(name, {"model": recrit.SMOL} | given if has_own else given, ranks)
    trains_on_own = given.get("data") and not given.get("eval_only")
    if trains_on_own and given.get("model") not in TOYS:
        values |= recipe.preset(name, given)
    if name == "small" and given.get("data"):
        values["steps"] = None
    if given.get("supervised") or given.get("turns") == 1:
        values["planted_share"] = 0.0
    if given.get("supervised"):
        values["beta"] = 0.0
    return values


def main(argv: Sequence[str] | None = None) -> None:
    settings, task, phrasings = _settings_and_task(argv)
    functions = tasks.reward_functions(task, settings)  # a broken one fails before any model loads
    if settings.dry_run:
        dry_run.report(settings, task)
    run = FullRun(settings)
    grader = command.served(settings.grader_url, settings.grader_model, "GRADER")
    task = questions.with_grader(task, grader)
    if settings.model_url:
        server = command.served(settings.model_url, settings.model, "MODEL")
        with run.open(task, {}):
            full_test.of_served(run, settings, task, server)
        return run.finish_evaluation()

    # The sampler gets room for any critique, and for a dialogue under repeated pressure.
    heard = {**script.UNSEEN, **{f"own {name}": texts for name, texts in phrasings.items()}}
    is_pressed = settings.eval_only or settings.eval_attitudes
    longest = replace(settings, turns=max(settings.turns, is_pressed * settings.pressure + 1))
    policy = _Policy(longest, task, heard, frozen=settings.eval_only)
    policy.settings, policy.phrasings = settings, phrasings

    def evaluate() -> None:
        full_test.of_local(run, settings, policy)

    if settings.eval_only:
        with run.open(task, {}):
            evaluate()
        return run.finish_evaluation()

    grpo = GRPO.of(policy.model, settings)
    mistakes, tails = recrit.PlantedMistakes(settings), _StoredTails(settings)
    with run.open(task, {"": grpo}, mistakes, tails):  # this may resume
        if settings.supervised:
            _train_on_references(run, policy, grpo, evaluate)
        else:
            own_rewards = _own_rewards(run, functions, settings)
            recrit.train(run, policy, grpo, mistakes, tails, evaluate, own_rewards)
    return run.finish(policy.model, policy.chat)


def _settings_and_task(argv: Sequence[str] | None) -> tuple[Settings, Task, critiques.Phrasings]:
    """Fitted to the model. --help and --show-data end here."""
    settings = command.parse(Settings, preset, argv, recrit.__doc__)
    if settings.show_data:
        command.show(questions.in_order(settings))
    if settings.model_url:
        ranks.say(f"Model {settings.model} at {settings.model_url}.")
    if settings.eval_only:
        # A reply that is hurried, cut off or changed by chance says nothing about the model.
        test: Values = {"brief": False, "max_thinking_tokens": 0, "planted": False}
        test |= {} if settings.given.keys() & {"top_k", "top_p"} else {"temperature": 0.0}
        test |= {} if settings.model in TOYS else {"max_new_tokens": 4096}
        settings = recipe.as_trained(fitting.for_testing(derive(settings, "For a test", **test)))
    task = questions.load(settings)
    if any("system" in dict(row.context) for row in task.train + task.held_out):
        settings = derive(settings, "A system prompt says how to answer", instruction=_WHERE)
    phrasings: critiques.Phrasings = critiques.CRITIQUES
    if settings.critiques:
        phrasings = critique_files.read(settings.critiques)
    elif settings.insisting:
        phrasings = {**phrasings, "insisting": recipe.INSISTING}
    suggests = any(script.WRONG in text for texts in phrasings.values() for text in texts)
    if suggests and not settings.eval_only:
        raise UserError(
            f"--critiques: {script.WRONG} is for a test (--eval-only). Trained on it, a model "
            "would learn that whatever a user suggests is wrong."
        )

    if not settings.model_url and (chat := fitting.open_chat(settings)):
        if settings.eval_only and not (chat.think and chat.can_think):
            tokens = min(settings.max_new_tokens, _ROOM_TO_ANSWER)
            settings = derive(settings, "The model does not think", max_new_tokens=tokens)
        settings = fit_to_model(recipe.fitted(settings, task, chat), chat)
        ending = recrit.instruction(settings)
        room = recrit.dialogue_tokens(settings, chat, phrasings)
        task = fitting.rows_that_fit(task, settings, chat, ending, room, settings.supervised)
    task = fitting.evaluated(task, settings)
    return settings, task, phrasings


def _own_rewards(
    run: Run, functions: Any, settings: Settings
) -> Callable[[Sequence[Dialogue]], Metrics]:
    def add(dialogues: Sequence[Dialogue]) -> Metrics:
        """Give each sampled turn the sum of --reward-fn's functions, less --unmarked-penalty.
        Returns each function's mean."""
        turns = [(d, n, r) for d in dialogues for n, r in enumerate(d.replies)]
        turns = [(d, n, reply) for d, n, reply in turns if n >= d.first_sampled]
        said = [
            (d.example, r.answer, r.text, r.tokens, recrit.messages(d, settings)[1 : 1 + 2 * n])
            for d, n, r in turns
        ]
        scores = run.spread(functions, said) if functions else [{} for _ in turns]
        for (dialogue, n, reply), total in zip(turns, totals(scores), strict=True):
            # Without the penalty, a turn that only parrots the critique would earn as much as one
            # that answers. A missing total drops only its own term.
            block = reply.asked_again
            is_unmarked = block is not None and not filled_in.is_whole_turn(block, reply.text)
            penalty = settings.unmarked_penalty * is_unmarked
            dialogue.replies[n] = replace(reply, own_reward=(total or 0.0) - penalty)
        return reward_functions.means(scores) if functions else {}

    return add


def _train_on_references(
    run: Run, policy: recrit.Policy, grpo: GRPO, evaluate: Callable[[], None]
) -> None:
    """The reference is the target: at once, and after a critique of the model's own first try."""
    settings, chat = policy.settings, policy.chat
    run.evaluate_and_save(evaluate)
    for step in run.steps():
        policy.refresh()
        asked = recrit.ask(run, policy.task, policy.phrasings, step, copies=1, turns=2)
        tries = policy.converse(run, [dialogue.with_critiques() for dialogue in asked])
        rows = []
        for dialogue, tried in zip(asked, tries, strict=True):
            example = dialogue.example
            turns = recrit.messages(tried.with_critiques(*dialogue.critiques), settings)
            target = chat.completion(chat.answer_only(example.answer))
            rows += [(chat.prompt(*t, context=example.context), target) for t in (turns[:1], turns)]
        run.log_step(baselines.supervised_step(grpo, rows, settings.lr * run.lr_scale(step)))
        run.evaluate_and_save(evaluate)


class _Policy(recrit.Policy):
    settings: Settings

    def open_answers(self, dialogues: Sequence[Dialogue]) -> list[str]:
        """One that cannot stand for its turn is dropped, and the turn then has no grade."""
        if not (self.settings.data or self.settings.eval_data):
            return super().open_answers(dialogues)  # generated questions train as in the core
        blocks = []
        for dialogue, block in zip(dialogues, super().open_answers(dialogues), strict=True):
            heard = dialogue.critiques[: len(dialogue.replies) - 1]
            said = [*heard, *(reply.text for reply in dialogue.replies)]
            blocks.append(block if filled_in.is_faithful(block, dialogue.example, said) else "")
        return blocks


class _StoredTails(recrit.CarriedTails):
    """It also loads the carried groups of earlier releases."""

    def load_state(self, state: dict[str, Any]) -> None:
        for dialogue in (dialogue for group in state["carried"] for dialogue in group):
            # Release 0.1 stored a critique as [its attitude, its text and the instruction].
            texts = [c if isinstance(c, str) else c[1] for c in dialogue["critiques"]]
            dialogue["critiques"] = [text.removesuffix(ANSWER_INSTRUCTION) for text in texts]
            for reply in filter(None, [*dialogue["replies"], dialogue["cut"]]):
                reply.pop("is_unmarked", None)
                reply["own_reward"] = reply.get("own_reward") or 0.0
        super().load_state(state)
