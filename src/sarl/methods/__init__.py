"""The methods, one to a file, and the resolution of settings for the selected one."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sarl.config.resolution import Config, resolve_settings
from sarl.config.settings import Settings
from sarl.data.scoring import SCORES
from sarl.methods.asearcher import ASearcher
from sarl.methods.autorefine import AutoRefine
from sarl.methods.base import Method
from sarl.methods.closed_book import ClosedBook
from sarl.methods.grpo import Grpo
from sarl.methods.ma_rag import MaRag
from sarl.methods.rag import Rag
from sarl.methods.rag_r1 import RagR1
from sarl.methods.reseek import ReSeek
from sarl.methods.sarl import Sarl
from sarl.methods.sarl_plus import SarlPlus
from sarl.methods.search_r1 import SearchR1
from sarl.methods.support import Support
from sarl.utils.code_identity import get_object_name
from sarl.utils.errors import SarlError
from sarl.utils.imports import import_named

METHODS: dict[str, type[Method]] = {
    "sarl": Sarl,
    "sarl-plus": SarlPlus,
    "grpo": Grpo,
    "search-r1": SearchR1,
    "autorefine": AutoRefine,
    "reseek": ReSeek,
    "asearcher": ASearcher,
    "rag-r1": RagR1,
    "ma-rag": MaRag,
    "support": Support,
    "rag": Rag,
    "closed-book": ClosedBook,
}
_BUILTIN_GROUPS = tuple(dict.fromkeys(method.settings_class for method in METHODS.values()))


def find_method(name: str) -> type[Method]:
    """Return a built-in method by name, or import a user's `module:Class`."""
    if name in METHODS:
        return METHODS[name]
    if ":" not in name:
        raise SarlError(
            f"unknown method {name!r}; choose from {', '.join(METHODS)}, or give module:Class"
        )
    return _require_method_class(import_named("method", name), name)


def get_method_class(settings: Settings) -> type[Method]:
    """Return the class that was passed as `method`, or else the one that the setting names."""
    return settings.objects.get("method") or find_method(settings.method)


def get_method_name(method_class: type) -> str:
    """Return the value of the setting `method` that stands for `method_class`."""
    _require_method_class(method_class, method_class)
    names = (name for name, built_in in METHODS.items() if built_in is method_class)
    return next(names, None) or get_object_name(method_class)


def _require_method_class(value: object, name: object) -> type[Method]:
    if not (isinstance(value, type) and issubclass(value, Method)):
        raise SarlError(f"method {name!r} is not a subclass of sarl.Method")
    return value


def find_stored_method(name: str) -> type[Method]:
    """Return the method that a stored run names. A user's is not imported: it reads as `Method`."""
    return METHODS.get(name, Method)


def load_method(settings: Settings) -> Method:
    return get_method_class(settings)(settings)


def can_abstain(settings: Settings) -> bool:
    """Return whether the method is trained and evaluated on unanswerable questions too."""
    return get_method_class(settings).can_abstain


def require_explorable(settings: Settings) -> None:
    """Raise `SarlError` if the method's `explore` cannot run in `settings.mode`."""
    if settings.mode == "free" and not get_method_class(settings).supports_free_mode:
        raise SarlError(
            f"{settings.method} trains and assesses in guided mode only; "
            "for free mode, add --method sarl"
        )


def require_inferable(settings: Settings) -> None:
    """Raise `SarlError` if the method's `infer` cannot run in `settings.mode`."""
    if dict(settings).get("assess_at_inference"):
        require_explorable(settings)


def configure(
    preset: str | None, config: Config, overrides: Mapping[str, Any], stored: Settings | None = None
) -> Settings:
    """Resolve and validate the settings, including the selected method's defaults and fields.

    `overrides` may give `method`, `outcome` and `tools` as objects. A user's code or a judge's
    endpoint that only `stored` names is never used.
    """
    overrides, objects = _name_objects(overrides)
    trusted = stored
    if stored:
        outcome = stored.outcome if stored.outcome in SCORES else "em"
        stored = stored.model_copy(update={"outcome": outcome, "judge_endpoint": ""})
        method = stored.method if stored.method in METHODS else ""
        trusted = stored.model_copy(update={"method": method, "tools": ""})
    named = resolve_settings(preset, config, overrides, trusted)
    name = named.method
    if stored and not name:
        raise SarlError(
            f"this run uses the method {stored.method!r}, which is not built in; "
            "to import and run that code, name it with --method, or pass the class as method="
        )
    if stored and stored.tools and not named.tools and "tools" not in overrides:
        raise SarlError(
            f"this run uses the tools {stored.tools!r}; to import and run that code, "
            "name them with --tools, or pass the functions as tools="
        )
    if named.judge and not named.judge_endpoint and Path(named.judge).is_dir():
        overrides["judge"] = str(Path(named.judge).resolve())
    method_class = objects.get("method") or find_method(name)
    has_stored_defaults = stored is not None and stored.method == name and preset is None
    defaults = {} if has_stored_defaults else method_class.defaults
    groups = method_class.settings_class, *_BUILTIN_GROUPS
    settings = resolve_settings(preset, config, overrides, stored, name, defaults, groups)
    return settings.attach_objects(**objects)


def _name_objects(overrides: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return `overrides` with a name for each Python object, and those objects by key."""
    values, objects = dict(overrides), dict[str, Any]()
    if not isinstance(method := values.get("method", ""), str):
        values["method"], objects["method"] = get_method_name(method), method
    if callable(outcome := values.get("outcome")):
        names = (name for name, score in SCORES.items() if score is outcome)
        values["outcome"], objects["outcome"] = next(names, "") or get_object_name(outcome), outcome
    tools = values.get("tools")
    if callable(tools) or isinstance(tools, list | tuple):
        items = [tools] if callable(tools) else tools
        functions = [import_named("tool", i) if isinstance(i, str) else i for i in items]
        if not all(map(callable, functions)):
            raise SarlError(f"tools must be a list of functions, not {tools!r}")
        values["tools"], objects["tools"] = ",".join(map(get_object_name, functions)), functions
    if isinstance(values.get("judge"), os.PathLike):
        values["judge"] = os.fspath(values["judge"])
    return values, objects
