"""Send metrics to TensorBoard or Weights & Biases: only numbers, never questions or passages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sarl.config.settings import TrainingSettings
from sarl.evaluation.records import Record
from sarl.runs.directory import Run
from sarl.utils.imports import import_extra

# Takes the name of a log and one of its rows.
Tracker = Callable[[str, Record], None]
# Takes a step and its scalars by name.
_ScalarWriter = Callable[[int, dict[str, float]], None]


def require_tracker(settings: TrainingSettings) -> None:
    if settings.track != "none":
        import_extra(settings.track, settings.track)


@contextmanager
def open_tracker(run: Run, enabled: bool) -> Iterator[Tracker]:
    """Yield the run's tracker, after sending it the rows that were logged before a resume."""
    if not enabled or run.settings.track == "none":
        yield lambda log, row: None
        return
    open_writer = _open_wandb if run.settings.track == "wandb" else _open_tensorboard
    with open_writer(run) as write_scalars:

        def track_row(log: str, row: Record) -> None:
            scalars = {
                f"{log}/{name}": value
                for name, value in row.items()
                if isinstance(value, int | float) and name != "step"
            }
            write_scalars(row["step"], scalars)

        for log in ("teacher", "metrics", "validation"):
            for row in run.read(log):
                track_row(log, row)
        yield track_row


@contextmanager
def _open_tensorboard(run: Run) -> Iterator[_ScalarWriter]:
    from torch.utils.tensorboard import SummaryWriter

    # Steps after the last checkpoint are repeated, and must not appear twice.
    for event_file in (directory := run.path / "tensorboard").glob("events.out.tfevents.*"):
        event_file.unlink()
    with SummaryWriter(directory) as writer:

        def write_scalars(step: int, scalars: dict[str, float]) -> None:
            for name, value in scalars.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield write_scalars


@contextmanager
def _open_wandb(run: Run) -> Iterator[_ScalarWriter]:
    wandb, name = import_extra("wandb", "wandb"), run.path.resolve().name
    # By default it would also send the console, the command line and the git state.
    privacy = wandb.Settings(
        console="off", disable_git=True, disable_code=True, x_disable_meta=True
    )
    values = run.settings.model_dump().items()
    config = {key: value for key, value in values if isinstance(value, int | float | None)}
    with wandb.init(
        name=name,
        group=name,
        dir=run.path,
        config=config | {"method": run.settings.method},
        settings=privacy,
    ) as wandb_run:
        wandb_run.define_metric("*", step_metric="step")
        yield lambda step, scalars: wandb_run.log({"step": step, **scalars})
