"""Settings: a preset, then what the run recorded, then a --config file, then options."""

import tomllib
import types
from dataclasses import asdict, dataclass, field, is_dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from sarprune.runtime.errors import SarpruneError
from sarprune.search.evolution import SearchSettings
from sarprune.training.augment import Augmentation
from sarprune.training.recipe import Recipe

Config = TypeVar("Config")

MAX_IMGSZ = 2048
POSITIVE = {
    "steps",
    "lr",
    "batch",
    "channels",
    "width",
    "candidates",
    "population",
    "parents",
    "finalists",
    "race_steps",
    "zoom",
    "gain",
    "max_width",
}


@dataclass(frozen=True, kw_only=True)
class PruningNetSettings(Recipe):
    hidden: int = 4
    """Hidden units of each generator. 0 is plain weight sharing."""
    max_width: float | None = None
    """Widest share of the base that it covers: by default 0.75, or twice what a known budget needs."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    preset: str = "quick"
    model: str = "improved-yolov3"
    """A detector family, or a trained model's file."""
    detector: dict[str, Any] = field(default_factory=dict)
    """The family's own settings."""
    imgsz: int | None = None
    """None keeps a trained model's own."""
    channels: int = 1
    batch: int = 16
    seed: int = 0
    augment: Augmentation = field(default_factory=Augmentation)
    train: Recipe
    pruningnet: PruningNetSettings
    search: SearchSettings
    finetune: Recipe

    def __post_init__(self) -> None:
        if self.imgsz is not None and (self.imgsz % 32 or not 64 <= self.imgsz <= MAX_IMGSZ):
            raise SarpruneError(f"imgsz must be a multiple of 32 from 64 to {MAX_IMGSZ}, not {self.imgsz}.")
        if self.batch < 2:
            raise SarpruneError("batch must be 2 or more, since BatchNorm needs a batch.")
        if (self.pruningnet.max_width or 1) > 1:
            raise SarpruneError(
                f"max_width is a share of the base, up to 1, not {self.pruningnet.max_width}."
            )

    @classmethod
    def of(cls, preset: str = "quick", **changes: Any) -> "Settings":
        """A preset with changes, such as `Settings.of("quick", finetune={"steps": 500})`."""
        return build(cls, merge(preset_values(preset, changes.get("model", cls.model)), changes))


def merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it, table by table. None changes nothing."""
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key, {}), dict):
            merged[key] = merge(base.get(key, {}), value)
        elif value is not None:
            merged[key] = value
    return merged


def preset_values(preset: str, model: str) -> dict[str, Any]:
    presets = tomllib.loads((files("sarprune.pipeline") / "presets.toml").read_text(encoding="utf-8"))
    if preset not in presets:
        raise SarpruneError(f"There is no preset {preset!r}. Choose from: {', '.join(presets)}.")
    models = presets[preset].pop("models")
    return merge(presets[preset], models.get(model, models["trained"])) | {"preset": preset, "model": model}


def read_config(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise SarpruneError(f"{path} is not UTF-8 TOML: {error}. Correct it, or save it as UTF-8.") from None


def checked(kind: Any, value: Any, name: str) -> Any:
    origin, options = get_origin(kind), get_args(kind)
    if origin is types.UnionType:
        return None if value is None else checked(options[0], value, name)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        return build(kind, value, f"{name}.")
    if origin is tuple and isinstance(value, list | tuple) and (... in options or len(value) == len(options)):
        return tuple(checked(options[0], item, name) for item in value)
    if origin is Literal and value in options:
        return value
    if type(value) is (origin or kind) or (kind is float and type(value) is int):
        positive = name.rpartition(".")[2] in POSITIVE
        if kind in (int, float) and not (value > 0 if positive else value >= 0):
            raise SarpruneError(
                f"The setting {name} must be {'above' if positive else 'at least'} 0, not {value}."
            )
        return value
    wanted = {Literal: f"one of {list(options)}", tuple: f"a list like {list(map(str, options))}"}.get(origin)
    raise SarpruneError(f"The setting {name} must be {wanted or 'of type ' + kind.__name__}, not {value!r}.")


def build(kind: type[Config], values: dict[str, Any], prefix: str = "") -> Config:
    """Fill a dataclass, refusing unknown keys and values of the wrong type."""
    hints = get_type_hints(kind)
    for key in values.keys() - hints.keys():
        raise SarpruneError(f"There is no setting {prefix}{key}. Choose from: {', '.join(hints)}.")
    return kind(**{key: checked(hints[key], value, prefix + key) for key, value in values.items()})


def resolve(recorded: dict[str, Any], changes: dict[str, Any], default_preset: str) -> Settings:
    """Another preset or model starts afresh. Otherwise the recorded settings stand, but for `changes`."""
    preset = changes.get("preset") or recorded.get("preset", default_preset)
    model = changes.get("model") or recorded.get("model", Settings.model)
    same = (preset, model) == (recorded.get("preset"), recorded.get("model"))
    return build(Settings, merge(recorded if same else preset_values(preset, model), changes))


def as_dict(settings: Settings, *names: str) -> dict[str, Any]:
    return {name: value for name, value in asdict(settings).items() if name in names}
