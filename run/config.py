"""A run's config.json: the settings that it had, and what a resumed run may change of them."""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cli import UserError, spell
from model import TOYS, ranks
from run import disk, logs

_Values = dict[str, Any]  # by the name of a flag
_NOT_SAVED = ("out", "resume", "show_data", "dry_run", "gpu_memory", "gpus")
# A checkpoint makes no sense under other values of these.
_FIXED = ("task", "preset", "model", "judge_model", "judge_head", "lora_rank", "eval_only")
# These name a file or folder, or else a hub id, `toy` or the like. A program is FILE.py[:name].
_PROGRAMS = ("verifier", "reward_fn")
_MODELS = ("model", "judge_model", "embedding_model")
_PATHS = (*_PROGRAMS, *_MODELS, "data", "eval_data", "judge_prompt", "critiques")


def given(script: str, typed: _Values, defaults: _Values) -> _Values:
    """What no preset may change: the typed flags and, under them, all that a resumed run had.

    A flag that is newer than the run takes the value under which things are as they were.
    """
    if "resume" not in typed:
        if script == "recrit" and typed.get("eval_only") and not {"top_k", "top_p"} & typed.keys():
            typed = {"temperature": 0.0} | typed  # or chance would change answers too
        if typed.get("eval_only") and (typed.get("data") or typed.get("eval_data")):
            return {"eval_size": None} | typed  # whoever gives rows to test expects all tested
        return typed
    named = [Path(name).expanduser() for name in (typed["resume"], typed.get("out")) if name]
    if len({path.resolve() for path in named}) > 1:
        raise UserError("--resume and --out name different folders. A run resumes in its own.")
    folder = named[0] if named else _latest_run(script)
    if (its_script := logs.config(folder)["script"]) != script:
        raise UserError(f"{folder} is a run of {its_script}.py. Resume it with that script.")
    saved, wanted = defaults | {"min_std": 0.0} | settings(folder), _with_paths(typed, _absolute)
    for name in _FIXED:
        if name in wanted and not _is_same(saved.get(name), wanted[name]):
            raise UserError(
                f"{folder} ran with {_as_flag(name, saved.get(name))}, which cannot change. Leave "
                f"{spell(name)} out, or start a new run."
            )
    return saved | typed | {"out": str(folder)}


def settings(folder: Path) -> _Values:
    """The saved settings, with paths that hold in any directory."""
    config, here = logs.config(folder), folder.resolve()

    def locate(path: str) -> str:
        if "folder" not in config:  # the first release saved paths as they were typed
            found = _absolute(path, Path(), *here.parents)
            return path if Path(found, logs.METRICS).exists() else found  # a run named as its model
        if os.path.isabs(path) and not os.path.exists(path):  # it may have moved with the run
            with contextlib.suppress(ValueError):  # on Windows, from another drive
                moved = os.path.normpath(here / os.path.relpath(path, config["folder"]))
                return moved if os.path.exists(moved) else path
        return path

    return _with_paths(config.get("settings", {}), locate)


def changes(folder: Path, values: _Values) -> dict[str, tuple[Any, Any]]:
    """By flag: what it was, and what it is."""
    before, now = settings(folder), _to_save(values)
    return {
        spell(name): (before[name], value)
        for name, value in now.items()
        if before.get(name, value) != value
    }


def write(
    folder: Path, script: str, values: _Values, data_hash: str, weights: dict[str, str]
) -> None:
    """Save the settings, and say how they and the data differ from those saved before."""
    if (folder / "config.json").exists():
        for name, (before, now) in changes(folder, values).items():
            ranks.say(f"Changed: {name} was {before}, and is {now}.")
        if logs.config(folder)["data"] != data_hash:
            ranks.say("Changed: the data. Its order and the evaluations will differ from before.")
        weights = weights | logs.config(folder).get("weights", {})  # those that it began with
    config = {
        "format_version": logs.FORMAT_VERSION,
        "script": script,
        "data": data_hash,
        "weights": weights,
        "folder": str(folder.resolve()),
        "settings": _to_save(values),
    }
    disk.write_whole(folder / "config.json", json.dumps(config, indent=2) + "\n")


def _to_save(values: _Values) -> _Values:
    kept = {name: value for name, value in values.items() if name not in _NOT_SAVED}
    return _with_paths(json.loads(json.dumps(kept)), _absolute)


def _with_paths(values: _Values, change: Callable[[str], str]) -> _Values:
    def changed(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [change(item) for item in value]
        if not value or (name in _MODELS and value in (*TOYS, "none")):
            return value
        file, colon, function = value.rpartition(":")
        if name in _PROGRAMS and colon and function.isidentifier():
            return f"{change(file)}:{function}"
        return change(value)

    servers = {"judge_model": "judge_url", "model": "model_url"}  # there, it is only a name
    local = [name for name in _PATHS if name in values and not values.get(servers.get(name, ""))]
    return values | {name: changed(name, values[name]) for name in local}


def _absolute(path: str, *places: Path) -> str:
    """As found in the first of the places, or here. What is not found, such as a hub id, stays."""
    tried = (os.path.abspath(place / os.path.expanduser(path)) for place in places or [Path()])
    return next(filter(os.path.exists, tried), path)


def _is_same(saved: Any, wanted: Any) -> bool:
    if not (isinstance(saved, str) and isinstance(wanted, str) and os.path.isdir(wanted)):
        return (saved or None) == (wanted or None)
    if os.path.exists(saved):
        return os.path.samefile(saved, wanted)
    return os.path.isabs(saved) or Path(saved).name == Path(wanted).name  # the model has moved


def _as_flag(name: str, value: Any) -> str:
    return f"{spell(name)} {value}".removesuffix(" True") if value else f"no {spell(name)}"


def _latest_run(script: str) -> Path:
    for config in sorted(Path("runs").glob("*/config.json"), key=os.path.getmtime, reverse=True):
        with contextlib.suppress(UserError):  # some other program's folder
            saved = logs.config(config.parent)
            if saved["script"] == script and not saved["settings"]["eval_only"]:
                return config.parent
    raise UserError(f"runs/ holds no run of {script}.py to resume. Name one: --resume FOLDER.")
