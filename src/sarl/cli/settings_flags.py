"""Generate a command's flags from the settings classes.

A flag's value reaches the command as the string that the user typed (or a bool), and only if the
user gave it. `sarl.methods.configure` converts and validates it, as it does for TOML and Python.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, TypedDict, Unpack, get_args

from cyclopts import App, CycloptsError, Group, Parameter
from pydantic.fields import FieldInfo

from sarl.cli.settings_groups import (
    SettingsGroup,
    format_setting_value,
    list_choices,
    list_settings_groups,
)
from sarl.config.defaults import CPU_LORA_PRESET
from sarl.config.resolution import PRESETS
from sarl.config.settings import Examples, Settings
from sarl.methods import METHODS, configure
from sarl.utils.toml import read_toml

_METAVARS = {int: "INT", float: "FLOAT"}


def resolve_overrides(overrides: Mapping[str, Any], preset: str = CPU_LORA_PRESET) -> Settings:
    """Return the settings for `overrides`, which may include `preset` and `config`."""
    values = dict(overrides)
    return configure(values.pop("preset", preset), values.pop("config", None), values)


@dataclass(frozen=True)
class SettingsFlags:
    """Describes which settings a command takes as flags, and what its help says about them."""

    kinds: tuple[str, ...] = ("training", "method", "episode", "engine")
    """The values of `SettingsGroup.kind` whose settings are accepted."""
    hidden: frozenset[str] = frozenset()
    """Settings that are accepted but omitted from help."""
    shown: frozenset[str] | None = None
    """If set, help omits all other settings."""
    has_preset: bool = True
    """Whether the command takes `--preset` and `--config`."""
    default_preset_text: str = "selected by the model's size and the device"
    resolve: Callable[[Mapping[str, Any]], Settings] = resolve_overrides
    """Computes the settings that the command would use. Help shows them as the defaults."""
    help_preset: str = CPU_LORA_PRESET
    """The preset that `resolve` applies by default."""
    note: str = ""
    """Tells in help when the defaults do not apply."""

    def add_to_command(
        self, command: Callable[..., None], tokens: Sequence[str]
    ) -> Callable[..., None]:
        """Return `command` with the settings as the keys of its `**overrides` parameter.

        `tokens` are its arguments. Their `--method`, `--preset` and `--config` select
        the flags of a custom method and the defaults that help shows.
        """
        signature = inspect.signature(command)
        *own_parameters, overrides_parameter = signature.parameters.values()
        selectors = _parse_selectors(tokens) if self.has_preset else {}
        is_help = not {"--help", "-h"}.isdisjoint(takewhile(lambda token: token != "--", tokens))
        annotations = {
            name: annotation
            for name, annotation in self._build_annotations(selectors, is_help)
            if name not in signature.parameters
        }
        overrides_type = TypedDict("Overrides", annotations, total=False)  # type: ignore[misc]
        parameters = [
            *own_parameters,
            overrides_parameter.replace(annotation=Unpack[overrides_type]),
        ]

        def run_command(*arguments: Any, **options: Any) -> None:
            command(*arguments, **options)

        run_command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return run_command

    def _build_annotations(
        self, selectors: dict[str, str], is_help: bool
    ) -> Iterator[tuple[str, Any]]:
        resolve = cache(lambda **changes: self.resolve(selectors | changes))

        def format_default(group: SettingsGroup, name: str) -> str:
            settings = resolve()
            if group.methods and settings.method not in group.methods:
                settings = resolve(method=group.methods[0])
            return format_setting_value(getattr(settings, name))

        if self.has_preset:
            yield from self._build_preset_annotations()
        groups = list_settings_groups(_get_method_name(selectors))
        for position, group in enumerate(groups, start=1):
            if group.kind not in self.kinds:
                continue
            help_group = Group(group.title, sort_key=position)
            for name, field in group.fields.items():
                if field.annotation == Examples:  # too long for a flag; set in TOML or Python
                    continue
                is_shown = name not in self.hidden and (self.shown is None or name in self.shown)
                default = format_default(group, name) if is_help and is_shown else None
                parameter = Parameter(group=help_group, show=is_shown, show_default=default)
                yield name, _build_annotation(name, field, parameter)

    def _build_preset_annotations(self) -> Iterator[tuple[str, Any]]:
        note = (
            f"The defaults below are those of the {self.help_preset} preset, or of the --preset, "
            "--config and --method given with --help."
        )
        group = Group("Settings", help=f"{note} {self.note}".strip(), sort_key=0)
        preset = Parameter(
            group=group,
            metavar="NAME",
            help=f"a set of defaults: {', '.join(sorted(PRESETS))}",
            show_default=self.default_preset_text,
        )
        config = Parameter(group=group, metavar="FILE.toml", help="settings; flags override them")
        yield "preset", Annotated[str, preset]
        yield "config", Annotated[str, config]


def _build_annotation(name: str, field: FieldInfo, parameter: Parameter) -> Any:
    help_text = field.description or ""
    value_types = get_args(field.annotation) or (field.annotation,)
    if bool in value_types:
        return Annotated[bool, parameter, Parameter(help=help_text, negative=None)]
    choices = (*METHODS, "module:Class") if name == "method" else list_choices(field)
    if choices:
        help_text += f" [choices: {', '.join(choices)}]"
    metavar = "CHOICE" if choices else _METAVARS.get(value_types[0], "STR")
    return Annotated[str, parameter, Parameter(help=help_text, metavar=metavar)]


def _parse_selectors(tokens: Sequence[str]) -> dict[str, str]:
    """Return those of `--method`, `--preset` and `--config` that are in `tokens`."""

    def select(*, method: str = "", preset: str = "", config: str = "") -> None:
        pass

    parser = App(
        default_command=select,
        default_parameter=Parameter(allow_repeating=True),
        help_flags=(),
        version_flags=(),
    )
    try:
        return dict(parser.parse_known_args(tokens)[1].arguments)
    except CycloptsError:  # the command's own parser reports it
        return {}


def _get_method_name(selectors: Mapping[str, str]) -> str:
    """Return the method that `--method` or else the `--config` file names, or ""."""
    if "method" in selectors or not selectors.get("config"):
        return selectors.get("method", "")
    return str(read_toml(Path(selectors["config"])).get("method", ""))


INFERENCE_FLAGS = SettingsFlags(
    kinds=("method", "episode", "engine"),
    # These set rewards, supervised targets and the training temperature.
    hidden=frozenset(
        {
            *("outcome", "repeat_cost", "threshold", "alpha", "transition_weight", "penalty"),
            *("credit", "train_assessments", "teach_verdicts", "teach_stopping", "teach_answers"),
            "teacher_labels",
            *("teach_searching", "query_heat", "choice_heat", "analysis_heat", "verdict_heat"),
        }
    ),
    note="A run, an export or a warm-up output brings its own settings instead.",
)
