"""A run directory: its manifest, logs, checkpoints and best model."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from sarl.config.resolution import resolve_settings
from sarl.config.settings import Settings
from sarl.data.logs import stream_log, write_jsonl
from sarl.utils.atomic_io import (
    STAGING_SUFFIX,
    create_directory_atomically,
    fsync_path,
    remove_stale_staging,
)
from sarl.utils.errors import SarlError
from sarl.utils.manifest import read_manifest, write_manifest

FORMAT = 1
MANIFEST = "run.json"
# Named to sort last among a model's files, so that it is replaced after the weights it describes.
TRAINER_STATE_FILE = "weights_progress.json"
VLLM_WEIGHTS_DIRECTORY = "for-vllm"
INITIAL_MODEL_DIRECTORY, BASE_MODEL_DIRECTORY = PINNED_DIRECTORIES = "initial_model", "base_model"
LOGS = ("metrics", "episodes", "validation", "validation_episodes", "timings", "teacher")
# The staging directories of sarl 0.1, which have no lock file.
_UNLOCKED_STAGING_PATTERNS = (f".{'[0-9a-f]' * 8}{STAGING_SUFFIX}", f".step-*{STAGING_SUFFIX}")


@dataclass(frozen=True)
class DataManifest:
    """The locations of a run's inputs, and fingerprints of its questions, index and model."""

    questions: list[str]
    """Empty, as `validation` is, if the rows were passed in memory and are saved in the run."""
    index: str | None
    """None for a user-defined retriever."""
    fingerprints: dict[str, str]
    validation: list[str] | None = None
    columns: dict[str, str] | None = None
    base_model: str | None = None
    """If the initial model is a LoRA adapter, its base."""


@dataclass
class TrainerState:
    """The progress of training at the time when a set of weights was saved."""

    step: int = 0
    seconds: float = 0.0
    validated_step: int | None = None
    best_step: int | None = None
    best_score: float | None = None
    log_sizes: dict[str, int] = field(default_factory=dict)

    @property
    def is_best(self) -> bool:
        """Whether these weights belong in `Run.model`."""
        return self.best_step in (None, self.step)

    def write(self, model_directory: Path) -> None:
        write_manifest(model_directory / TRAINER_STATE_FILE, FORMAT, asdict(self))

    @classmethod
    def read(cls, model_directory: Path) -> Self:
        return cls(**read_manifest(model_directory / TRAINER_STATE_FILE, FORMAT))


class Run:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if not self.exists(self.path):
            raise SarlError(f"{path} is not a run: it has no {MANIFEST}")
        manifest = read_manifest(self.path / MANIFEST, FORMAT)
        self.settings = resolve_settings("none", overrides=manifest["settings"])
        self.inputs = DataManifest(**manifest["inputs"])

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @staticmethod
    def exists(path: Path) -> bool:
        return (path / MANIFEST).is_file()

    @classmethod
    def create(
        cls,
        path: Path,
        settings: Settings,
        inputs: DataManifest,
        add_files: Callable[[Path], None] = lambda _: None,
    ) -> Self:
        """Create the run atomically. `add_files` is called with its staging directory."""
        with create_directory_atomically(path) as staging:
            add_files(staging)
            _write_run_manifest(staging, settings, inputs)
        return cls(path)

    def update_manifest(self, settings: Settings, inputs: DataManifest) -> None:
        _write_run_manifest(self.path, settings, inputs)
        self.settings, self.inputs = settings, inputs

    @property
    def model(self) -> Path:
        """The weights with the best validation score, or the latest if there is no validation."""
        return self.path / "model"

    @property
    def checkpoints(self) -> list[Path]:
        """The checkpoint directories, oldest first."""
        return list_checkpoints(self.path / "checkpoints")

    def read(self, log: str) -> list[dict[str, Any]]:
        """Return the complete rows of one of `LOGS`."""
        return list(self.stream(log))

    def stream(self, log: str) -> Iterator[dict[str, Any]]:
        return stream_log(self._get_log_path(log))

    def append(self, log: str, rows: Iterable[dict[str, Any]]) -> None:
        write_jsonl(self._get_log_path(log), rows, mode="a")

    def flush_logs(self) -> dict[str, int]:
        """Flush the logs to the disk, and return the size of each in bytes."""
        for log in LOGS:
            fsync_path(self._get_log_path(log))
        return {log: self._get_log_path(log).stat().st_size for log in LOGS}

    def truncate_logs(self, state: TrainerState) -> None:
        """Delete the rows that were logged after `state` was saved. Training writes them again."""
        sizes = {self._get_log_path(log): state.log_sizes.get(log, 0) for log in LOGS}
        for path, size in sizes.items():
            path.touch()
            if path.stat().st_size < size:
                raise SarlError(
                    f"{path} has lost rows: it has {path.stat().st_size} bytes, "
                    f"and the checkpoint expects {size}"
                )
        for path, size in sizes.items():
            os.truncate(path, size)

    def remove_temporary_files(self) -> None:
        """Delete what a killed trainer left. The caller must hold the run's lock."""
        for directory in (self.path, self.model, self.path / "checkpoints"):
            remove_stale_staging(directory)
            for pattern in _UNLOCKED_STAGING_PATTERNS:
                for staging in directory.glob(pattern):
                    shutil.rmtree(staging, ignore_errors=True)
        shutil.rmtree(self.path / VLLM_WEIGHTS_DIRECTORY, ignore_errors=True)

    def _get_log_path(self, log: str) -> Path:
        return self.path / f"{log}.jsonl"


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoints in `directory`, oldest first."""
    return sorted(directory.glob("step-*"))


def find_parent_run(model_directory: Path) -> Run | None:
    """Return the run that saved or pinned `model_directory`, if it is still inside that run."""
    parents = model_directory.resolve().parents
    if (model_directory / TRAINER_STATE_FILE).is_file():
        return next((Run(parent) for parent in parents[:3] if Run.exists(parent)), None)
    is_pinned = model_directory.name in PINNED_DIRECTORIES and Run.exists(parents[0])
    return Run(parents[0]) if is_pinned else None


def _write_run_manifest(directory: Path, settings: Settings, inputs: DataManifest) -> None:
    fields = {"settings": settings.model_dump(mode="json"), "inputs": asdict(inputs)}
    write_manifest(directory / MANIFEST, FORMAT, fields)
