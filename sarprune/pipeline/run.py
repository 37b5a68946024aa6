"""The run folder: what each stage was asked, what it made, and the refusal to lose either."""

import json
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sarprune.files import atomic, write_json
from sarprune.runtime.errors import SarpruneError

if TYPE_CHECKING:
    from sarprune.data.samples import Dataset

FORMAT = 1
DEFAULT_RUN = Path("runs/default")
SIMULATED = "simulated"
STEERED = "steered.safetensors"
WRITERS = {"train": " to `train` or `compress`"}
"""Which commands may replace a stage, where not every command that needs it may."""
ADDED_SETTINGS = {"search.steering_steps", "augment.mosaics_until"}
"""A stage from a release without these settings stands, whatever their values."""
OWNED = (
    "run.json",
    "stages",
    "deploy",
    "detector.safetensors",
    "pruningnet.safetensors",
    "pruned*.safetensors",
    "report.html",
    "pareto.png",
)


def read_json(path: Path) -> dict[str, Any]:
    """An empty dict if there is no such file."""
    try:
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    except ValueError as error:
        raise SarpruneError(f"{path} is damaged: {error}. Restore it, or use another --run folder.") from None


def differences(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key in dict.fromkeys([*old, *new]):
        if key not in old and prefix + key in ADDED_SETTINGS:
            continue
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from differences(before, after, f"{prefix}{key}.")
        elif before != after:
            yield f"{prefix}{key} was {before}, and is now {after}"


class Run:
    def __init__(self, path: Path | str = DEFAULT_RUN) -> None:
        self.path = Path(path)
        self.detector = self.path / "detector.safetensors"
        self.pruningnet = self.path / "pruningnet.safetensors"

    @property
    def state(self) -> dict[str, Any]:
        state = read_json(self.path / "run.json")
        if state.get("format", FORMAT) > FORMAT:
            raise SarpruneError(f"{self.path} has run format {state['format']}. Upgrade sarprune to open it.")
        return state

    def update(self, **entries: Any) -> None:
        write_json(self.path / "run.json", self.state | {"format": FORMAT} | entries)

    def stage(self, name: str) -> Path:
        return self.path / "stages" / name

    def result(self, name: str) -> dict[str, Any]:
        """What a stage found, or an empty dict if it has not finished."""
        return read_json(self.stage(name) / "result.json")

    def results(self) -> dict[str, dict[str, Any]]:
        return {file.parent.name: read_json(file) for file in sorted(self.path.glob("stages/*/result.json"))}

    def finish(self, name: str, result: dict[str, Any]) -> None:
        write_json(self.stage(name) / "result.json", result)
        for scaffold in ("checkpoint.pt", STEERED):
            (self.stage(name) / scaffold).unlink(missing_ok=True)

    def claim(
        self, name: str, settings: dict[str, Any], overwrite: bool, outputs: tuple[str, ...] = ()
    ) -> None:
        """Start or resume a stage. Work done under other settings is refused, or with `overwrite` set aside.

        `outputs` are patterns for what else in the run came from that work.
        """
        folder, settings = self.stage(name), json.loads(json.dumps(settings, default=str))
        recorded = read_json(folder / "settings.json")
        changes = list(differences(recorded or settings, settings))
        if changes and any(file.name != "settings.json" for file in folder.iterdir()):
            if not overwrite:
                raise SarpruneError(
                    f"{folder} holds work done with other settings: {'; '.join(changes)}. Use another --run "
                    f"folder, or pass --overwrite{WRITERS.get(name, '')}."
                )
            self.set_aside([folder, *(path for pattern in outputs for path in self.path.glob(pattern))])
        if changes or not recorded:
            write_json(folder / "settings.json", settings)

    def set_aside(self, paths: list[Path]) -> None:
        (self.path / "replaced").mkdir(exist_ok=True)
        attic = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=self.path / "replaced"))
        for path in paths:
            if not any(parent in paths for parent in path.parents):
                target = attic / path.relative_to(self.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                path.rename(target)

    def publish(self, name: str, filename: str) -> None:
        """Copy a stage's model to the top of the run. The stage keeps its own."""
        with atomic(self.path / filename) as partial:
            shutil.copyfile(self.stage(name) / "model.safetensors", partial)

    def winner(self) -> Path:
        """The model of the latest search."""
        if not (path := self.path / "pruned.safetensors").exists():
            raise SarpruneError(
                f"{self.path} has no pruned model. Run `sarprune search` first, or name a model file."
            )
        return path

    def dataset(self) -> "Dataset | None":
        """The run's data with its validation split, or None if this folder is not a run."""
        from sarprune.data.formats import load_dataset
        from sarprune.data.splits import with_validation

        data = self.state.get("data")
        return with_validation(load_dataset(self.path / data)) if data else None
