"""The trials' inputs: questions, indexes and warm-up checkpoints. Each is created once."""

from dataclasses import dataclass
from pathlib import Path

from chains import write_chains
from filelock import FileLock
from multi_hop_data import write_splits
from plan import MULTI_HOP, PRESET, Plan

import sarl

WARM_UP, REAL_WARM_UP = "warm-up", "real-warm-up"
CORPUS = "corpus.jsonl.gz"
TRAINING_DATASETS = ("nq", "hotpotqa", "2wiki")


@dataclass(frozen=True)
class TrialData:
    train: list[Path]
    dev: list[Path]
    index: Path
    validation: list[Path] | None = None


class Inputs:
    def __init__(self, plan: Plan, work_directory: Path, data_directory: Path) -> None:
        self.plan, self.work_directory = plan, work_directory
        self.data_directory = data_directory

    def get_data(self, name: str) -> TrialData:
        if name in self.plan.worlds:
            world = self._get_world(name)
            train, dev = [world / "train.jsonl"], [world / "dev.jsonl"]
            corpus = world / "corpus.jsonl"
        else:
            train = [self.data_directory / f"{source}-train.jsonl" for source in TRAINING_DATASETS]
            dev = [
                self.data_directory / f"{source}-dev.jsonl"
                for source in (*TRAINING_DATASETS, "musique")
            ]
            corpus = self.data_directory / CORPUS
        index = self._get_or_create(f"{name}-index", sarl.build_index, corpus)
        if name != MULTI_HOP:
            return TrialData(train, dev, index)
        splits = self._get_or_create(f"{name}-splits", write_splits, self.data_directory)
        return TrialData([splits / "train.jsonl"], dev, index, [splits / "validation.jsonl"])

    def get_model(self, name: str) -> str:
        """Return the weights that `name` denotes: a trial's key, a warm-up, or a model."""
        if trial := self.plan.find_trial(name):
            return str(trial.get_directory(self.work_directory) / "run" / "model")
        if name == REAL_WARM_UP:
            return str(self._get_real_warm_up())
        if name != WARM_UP:
            return name
        options = self.plan.warm_up | {"preset": PRESET}
        return str(self._get_or_create(WARM_UP, sarl.warm_up, self._get_world(WARM_UP), **options))

    def _get_real_warm_up(self) -> Path:
        data, settings = self.get_data("wiki"), self.plan.warm_up | self.plan.real_warm_up
        sources = data.train, self.data_directory / CORPUS, data.index
        chains = self._get_or_create(
            "chains.jsonl", write_chains, *sources, **settings.pop("chains")
        )
        return self._get_or_create(REAL_WARM_UP, sarl.warm_up, chains, preset=PRESET, **settings)

    def _get_world(self, name: str) -> Path:
        return self._get_or_create(f"{name}-world", sarl.write_world, seed=self.plan.worlds[name])

    def _get_or_create(self, name, create, *sources, **options) -> Path:
        """Return the path of `name`, after calling `create` if no process has yet."""
        with FileLock(self.work_directory / f"{name}.lock"):
            if not (path := self.work_directory / name).exists():
                create(*sources, path, **options)
        return path
