"""The installed commands. Our folder stays off the path, where a user's `run.py` may be."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent
_IS_A_WHEEL = (_ROOT / "__init__.py").exists()  # else a checkout, whose imports are flat
_TOOLS = {
    "compare": ("tools.compare", "set runs or models side by side on held-out data"),
    "benchmarks": ("tools.benchmarks", "test a model on the ReCrit paper's three benchmarks"),
    "generate": ("tools.generate", "answer prompts with a run's model"),
    "groups": ("tools.groups", "show a RAL step's answers, best first, with their reward terms"),
    "score": ("tools.score", "score any text with a RAL run's judge"),
    "export": ("tools.export", "make a model that transformers loads from a checkpoint"),
    "plot": ("tools.runs.plot", "plot one run, or several over each other"),
    "fooling": ("tools.fooling", "how often other judges take a RAL run's answers for real"),
    "sheet": ("tools.sheet", "export a blind A/B sheet for people to rate, and score it"),
    "download-nih": ("tools.download_nih", "download NIH grants' titles and abstracts"),
}


def _run(module: str, argv: Sequence[str] | None = None) -> None:
    package = "ral_recrit." if _IS_A_WHEEL else ""
    if not _IS_A_WHEEL:
        sys.path.insert(0, str(_ROOT))
    import_module(f"{package}run").explain_errors()
    import_module(package + module).main(argv)


grpo, ral, recrit = (partial(_run, script) for script in ("grpo", "ral", "recrit"))


def tools() -> None:
    name = sys.argv[1] if sys.argv[1:] else ""
    if name not in _TOOLS:
        listed = "".join(f"\n  {tool:14}{summary}" for tool, (_, summary) in _TOOLS.items())
        usage = f"usage: ral-recrit TOOL [--help]\n{listed}\n\nTo train, run grpo, ral or recrit."
        if name not in ("-h", "--help"):
            sys.exit(usage)
        print(usage)
        return
    sys.argv[:2] = [f"ral-recrit {name}"]  # the name in its --help
    _run(_TOOLS[name][0])
