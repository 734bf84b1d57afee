"""What every SCL model stores about its objective, and how its config is saved."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from scl_hf.core import Objective, denoising_times
from scl_hf.core.noise import SCHEDULES
from scl_hf.errors import InputError

FORMAT_VERSION = 1
STUB = "modeling_scl"

# The settings that training arguments hand on to the model, each with its test and what the test asks for.
SETTINGS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "objective": (lambda value: value in ("scl", "supervised"), "scl or supervised"),
    "label_weight": (lambda value: value >= 0, "0 or more"),
    "consistency_weight": (lambda value: value >= 0, "0 or more"),
    "hint_dropout": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "label_passes": (lambda value: value in (1, 2), "1 or 2"),
    "noise_schedule": (lambda value: value in SCHEDULES, " or ".join(SCHEDULES)),
    "denoising_steps": (lambda value: bool(denoising_times(value)), "a number of steps"),
    "start_from_noise": (lambda value: isinstance(value, bool), "true or false"),
}


def settings_of(source: object) -> dict[str, Any]:
    """The settings that `source` gives a value to, checked."""
    settings = {name: value for name in SETTINGS if (value := getattr(source, name)) is not None}
    for name, value in settings.items():
        valid, expected = SETTINGS[name]
        if not valid(value):
            raise InputError(f"{name} must be {expected}, not {value!r}.")
    return settings


class StoredConfig(PreTrainedConfig):
    """The base of the package's configs: a format version, and a stub for the Auto classes."""

    # Auto class -> the name in `scl_hf` that it loads. The package's own models fill this in.
    remote_classes: ClassVar[dict[str, str]] = {}

    newest_format: ClassVar[int] = FORMAT_VERSION

    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        self.check_format(self.format_version)
        super().__post_init__(**kwargs)

    @classmethod
    def check_format(cls, version: int) -> None:
        if version > cls.newest_format:
            raise InputError(
                f"This model is stored in format {version}, and this scl-hf reads formats up to "
                f"{cls.newest_format}. Upgrade scl-hf."
            )

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        """Save the config beside a stub through which `trust_remote_code=True` finds the installed package."""
        if self.remote_classes:
            folder = Path(save_directory)
            folder.mkdir(parents=True, exist_ok=True)
            names = ", ".join(dict.fromkeys(self.remote_classes.values()))
            (folder / f"{STUB}.py").write_text(f"# This model needs the scl-hf package.\nfrom scl_hf import {names}\n")
            self.auto_map = {auto: f"{STUB}.{name}" for auto, name in self.remote_classes.items()}
        super().save_pretrained(save_directory, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing: once registered, transformers would save a copy of this source over the stub."""


class SCLModelConfig(StoredConfig):
    """The base of every SCL model's config. `SCLTrainingArguments` explains the settings."""

    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache", "totals"]

    objective: str = "scl"
    label_weight: float = Objective.label_weight
    consistency_weight: float = Objective.consistency_weight
    hint_dropout: float = Objective.hint_dropout
    label_passes: int = Objective.label_passes
    noise_schedule: str = "linear"
    denoising_steps: int = 1
    start_from_noise: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        settings_of(self)

    def scl_objective(self) -> Objective:
        return Objective(
            label_weight=self.label_weight,
            consistency_weight=self.consistency_weight,
            hint_dropout=self.hint_dropout,
            label_passes=self.label_passes,
        )
