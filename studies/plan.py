"""The study's trials, read from plan.toml, and the file in which each one's result is kept."""

import json
import tomllib
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sarl.utils.atomic_io import write_file_atomically

STUDY_DIRECTORY = Path(__file__).parent
PRESET = "cpu"
# The name of the multi-hop study's data, and of its directory.
MULTI_HOP = "multi_hop"


@dataclass(frozen=True)
class Trial:
    part: str
    name: str
    seed: int
    data: str
    settings: dict[str, Any]
    dev_questions: int
    """0 in tuning, which sees validation questions only."""
    time_reference: "Trial | None"
    """The trial whose training time is this one's budget in the equal-time comparison."""
    results_directory: Path

    @property
    def key(self) -> str:
        return f"{self.part}/{self.name}-{self.seed}"

    @property
    def recipe(self) -> dict[str, Any]:
        """Everything that determines the result."""
        return {"data": self.data, "dev_questions": self.dev_questions, **self.settings}

    def get_directory(self, work_directory: Path) -> Path:
        """Return the working directory. Its name has a hash, so a changed recipe starts again."""
        digest = zlib.crc32(json.dumps(self.recipe, sort_keys=True).encode())
        return work_directory / f"{self.key}-{digest:08x}"

    def read_result(self) -> dict[str, Any] | None:
        """Return the stored result, or None if there is none for the current recipe."""
        path = self.results_directory / f"{self.key}.json"
        result = json.loads(path.read_text()) if path.exists() else None
        return result if result and result["recipe"] == self.recipe else None

    def save_result(self, result: dict[str, Any]) -> None:
        write_result(self.results_directory / f"{self.key}.json", {"recipe": self.recipe, **result})


def write_result(path: Path, result: dict[str, Any]) -> None:
    """Write `result` atomically as JSON, with one line for each top-level key."""
    lines = (f'"{k}": {json.dumps(v, separators=(",", ":"))}' for k, v in result.items())
    with write_file_atomically(path) as staging_path:
        staging_path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


class Plan:
    def __init__(self, directory: Path = STUDY_DIRECTORY) -> None:
        tables = tomllib.loads((directory / "plan.toml").read_text())
        self.results_directory = directory / "results"
        self.warm_up, self.worlds = tables.get("warm_up", {}), tables.get("worlds", {})
        self.real_warm_up = tables.get("real_warm_up", {})
        self.common, self.recipes = tables["common"], tables["recipes"]
        self.trials = [t for part in tables["parts"].items() for t in self._expand_part(*part)]

    def find_trial(self, key: str) -> Trial | None:
        return next((trial for trial in self.trials if trial.key == key), None)

    def is_ready(self, trial: Trial) -> bool:
        """Return whether `trial` has no result, and all its dependencies have one."""
        dependencies = filter(
            None, (trial.time_reference, self.find_trial(trial.settings["model"]))
        )
        return not trial.read_result() and all(
            dependency.read_result() for dependency in dependencies
        )

    def get_trials(self, part: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.part == part]

    def _expand_part(self, part: str, table: dict[str, Any]) -> list[Trial]:
        trials = []
        for seed in table.get("seeds", [0]):
            by_name: dict[str, Trial] = {}
            for name, overrides in table["trials"].items():
                if seed not in overrides.get("seeds", [seed]):
                    continue
                recipe = self.recipes[overrides["recipe"]]
                settings = self.common | recipe | table["settings"] | overrides | {"seed": seed}
                del settings["recipe"]
                settings.pop("seeds", None)
                time_reference = by_name.get(table.get("same_time_as", ""))
                count = settings.pop("dev_questions", table.get("dev_questions", 0))
                fields = table["data"], settings, count, time_reference, self.results_directory
                by_name[name] = Trial(part, name, seed, *fields)
            trials += by_name.values()
        return trials
