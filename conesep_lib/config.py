"""A run's settings, checked before any work starts."""

import difflib
import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, PrivateAttr, ValidationError, field_validator

from conesep_lib import backbones
from conesep_lib._support.digests import file_digest
from conesep_lib._support.own_code import Own
from conesep_lib._support.progress import notice
from conesep_lib.datasets import noise_file
from conesep_lib.datasets.settings import NOISES, DataSettings, Share
from conesep_lib.errors import ConeSepError

METHODS = {  # the name that users give → FILE:CLASS in methods/
    "conesep": "conesep:ConeSep",
    "conesep_one_column": "conesep_variants:ConeSepOneColumn",
    "conesep_one_column_random": "conesep_variants:ConeSepOneColumnRandom",
    "conesep_plus": "conesep_plus:ConeSepPlus",
    "conesep_random": "conesep_variants:ConeSepRandom",
    "conesep_release": "conesep_variants:ConeSepRelease",
    "habit": "rivals:Habit",
    "infonce": "baselines:InfoNCE",
    "infonce_early": "baselines:EarlyStoppedInfoNCE",
    "intent": "rivals:Intent",
    "ncr": "ncr:NCR",
    "oracle": "baselines:Oracle",
    "robust": "baselines:Robust",
    "small_loss": "baselines:SmallLoss",
    "sprc": "rivals:SPRC",
    "tme": "rivals:TME",
}
NOT_IDENTITY = {"device", "run_dir", "compare_with", "retrain"}  # these cannot change what a run is
ADDED_LATER = {"options", "encoding", "columns", "image_folder", "composer", "dropout", "weight_decay"}
WHEN_NOT_STORED = {"balance": False}  # what a run folder that lacks the setting was trained with
AUTOMATIC = ("sigma", "backbone", "method", "epochs", "batch_size", "learning_rate", "warmup_epochs")  # take "auto"
OWN_DATA = ("table", "embeddings")
OF_CONESEP = ("omega", "kappa", "zeta", "nu", "gamma", "epsilon", "boundary_samples", "partition", "balance")
USUAL_STEPS = 32  # in an epoch; a table that gives fewer makes up for them with more epochs
LEAST_STEPS = 4  # are assumed, so there are at most eight times as many
SMALL_TABLE = USUAL_STEPS * 128  # training rows

Weight = Annotated[float, Field(ge=0, description="a number of 0 or more, such as 0.5")]
Positive = Annotated[float, Field(gt=0, description="a number above 0, such as 0.05")]
Count = Annotated[int, Field(ge=1, description="a whole number of 1 or more")]


def method_names() -> list[str]:
    return list(METHODS)


class Config(DataSettings):
    """The parameters of 04_train; docs/parameters.md explains each.

    "auto" is resolved on creation, and no file is read. What depends on the size of a table waits for `for_rows`.
    A setting added later must default to what older run folders implied, or be listed in WHEN_NOT_STORED.
    """

    backbone: str = "auto"
    composer: str = "auto"
    method: str = "conesep"
    options: Annotated[
        dict[str, JsonValue], Field(description='names with plain values, as in {"smoothing": 0.1}')
    ] = {}
    compare_with: str = "infonce"
    seed: Annotated[int, Field(ge=0, lt=2**32, description="a whole number from 0 to 4294967295")] = 0
    epochs: Count = 20
    batch_size: Annotated[int, Field(ge=2, description="a whole number of 2 or more, such as 128")] = 128
    learning_rate: Positive = 2e-3
    weight_decay: Weight = 0.05
    dropout: Annotated[
        Literal["auto"] | Annotated[float, Field(ge=0, lt=1)], Field(description="auto, or a number from 0 to below 1")
    ] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"

    omega: Share = 0.5
    kappa: Weight = 0.5
    zeta: Weight = 0.5
    nu: Weight = 0.5
    gamma: Share = 0.7
    tau: Positive = 0.07
    epsilon: Positive = 0.05
    sampler: Literal["gaussian", "uniform", "laplace", "empirical"] = "gaussian"
    boundary_samples: Annotated[int, Field(ge=1, le=4096, description="a whole number from 1 to 4096")] = 4
    partition: Literal["mean", "share", "threshold"] = "mean"
    balance: bool = True
    warmup_epochs: Annotated[int, Field(ge=0, description="a whole number of 0 or more")] = 3

    device: Annotated[
        str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$", description="auto, cpu, mps, cuda or cuda:N")
    ] = "auto"
    retrain: bool = False
    run_dir: str = ""

    _own: dict[str, Own] = PrivateAttr(default_factory=dict)  # the user's code or file, by the setting that names it

    def __init__(self, **settings: Any) -> None:
        given = {name: value for name, value in settings.items() if not (name in AUTOMATIC and value == "auto")}
        if given.get("compare_with", "") is None:  # as papermill sends None
            given["compare_with"] = "none"
        for name in ("run_dir", "data_root"):
            if type(given.get(name)) in (int, float):  # papermill reads 2024_10 or 1.50 as a number
                notice(
                    f"{name} came as the number {given[name]}. If you typed it otherwise, use -r {name} in place of -p."
                )
        own = {
            name: Own.of(name, given[name], known) for name, known in _built_in().items() if _is_own(given, name, known)
        }
        given |= {name: each.label for name, each in own.items()}
        try:
            super().__init__(**given)
            super().__init__(**{**self._suited_defaults(), **given})
        except ValidationError as error:
            raise ConeSepError("\n".join(dict.fromkeys(map(_explain, error.errors())))) from None
        self._own = own
        self.model_fields_set.intersection_update(given)  # so that `replace` resolves the others afresh
        self.check_combination()
        if (self.dataset == "embeddings") != (self.backbone == backbones.NO_BACKBONE):
            raise ConeSepError(
                "backbone: the dataset embeddings takes none, and all others need one. Leave it at auto."
            )

    @classmethod
    def stored(cls, settings: dict[str, Any]) -> "Config":
        """Read a run folder's settings. Code that they name is remembered by name, and can never be run."""
        named = [name for name, known in _built_in().items() if _is_own(settings, name, known)]
        return cls(**WHEN_NOT_STORED | settings | {name: Own(name, str(settings[name]), None) for name in named})

    def replace(self, **changes: Any) -> "Config":
        """Make a Config from the settings that made this one, with some changed. A new method drops `options`."""
        kept = self.model_dump(include=self.model_fields_set) | self._own
        method = Config(method=changes["method"]).method if "method" in changes and self.options else self.method
        return Config(**kept | ({} if method == self.method else {"options": {}}) | changes)

    def with_files_read(self) -> "Config":
        """Fill in the settings that a noise file decides, as `prepare` applies them and a run folder records them."""
        decided: dict[str, Any] = {}
        noise = self.own("noise")
        if noise and noise.table:
            decided["sigma"] = round(noise_file.wrong_share(noise.table), 4)
            decided["noise"] = f"{noise.label}-{file_digest(noise.table)[:8]}"
        return self._with_decided(decided)

    def for_rows(self, rows: int) -> "Config":
        """Return the settings for this many training rows, so that a user's small table gets enough steps.

        It gets them from more epochs, since small batches train worse. benchmarks/own_defaults.py has the trials.
        """
        if self.dataset not in OWN_DATA or rows >= SMALL_TABLE:
            return self
        batch_size = self.batch_size
        if "batch_size" in self.automatic:
            batch_size = min(max(rows // 16, 32), 128)
            batch_size = max(2, min(batch_size, rows // 4))  # part of a tiny table may yet be held out
        decided = {"batch_size": batch_size}
        if "epochs" in self.automatic:
            steps = max(rows // batch_size, LEAST_STEPS)
            stretch = max(1, USUAL_STEPS / steps)
            usual = self._suited_defaults()
            decided |= {name: round(stretch * usual[name]) for name in {"epochs", "warmup_epochs"} & self.automatic}
        return self._with_decided(decided)

    @property
    def automatic(self) -> set[str]:
        """The names of the settings that were left at "auto", and so were chosen to suit the data."""
        return set(AUTOMATIC) - self.model_fields_set

    def _with_decided(self, decided: dict[str, Any]) -> "Config":
        config = self.model_copy(update=decided)
        config.model_fields_set.intersection_update(self.model_fields_set)  # so that `replace` decides them afresh
        return config

    def own(self, setting: str) -> Own | None:
        """Return the user's code or file behind `method`, `compare_with`, `composer` or `noise`, if there is one."""
        return self._own.get(setting)

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that decide a run's result. One of ADDED_LATER is listed only away from its default."""
        later = self.model_dump(include=ADDED_LATER, exclude_defaults=True)
        spelt = {name: json.dumps(value, sort_keys=True) for name, value in later.items()}
        return self.model_dump(exclude=NOT_IDENTITY | ADDED_LATER) | spelt

    def __hash__(self) -> int:
        return hash(repr(self.identity))

    def _suited_defaults(self) -> dict[str, Any]:
        backbone = backbones.SUITED.get(self.dataset, "siglip") if "backbone" in self.automatic else self.backbone
        family = backbones.family_of(backbone)
        epochs = 20 if self.dataset == "wardrobe" else family.epochs
        planned = epochs if "epochs" in self.automatic else self.epochs
        suited = {
            "backbone": backbone,
            "epochs": epochs,
            "learning_rate": family.rate_by_dataset.get(self.dataset, family.learning_rate),
            "warmup_epochs": min(family.warmup_epochs, planned // 2),
        }
        if self.dataset in OWN_DATA:
            suited |= {"sigma": 0.0, "method": "conesep" if self._is_about_conesep() else "conesep_plus"}
        return suited

    def _is_about_conesep(self) -> bool:
        """Say whether a setting would be pointless under conesep_plus: one of ConeSep's own, or that baseline."""
        changed = any(getattr(self, name) != Config.model_fields[name].default for name in OF_CONESEP)
        return changed or self.compare_with == "conesep_plus"

    @field_validator("options", mode="before")
    @classmethod
    def _from_json(cls, options: Any) -> Any:
        return json.loads(options or "{}") if isinstance(options, str) else options

    @field_validator("backbone")
    @classmethod
    def _known_backbone(cls, name: str) -> str:
        backbones.family_of(name)
        scheme, _, source = name.partition(":")
        if scheme == "local-dir" or (source and Path(source).expanduser().exists()):
            return f"{scheme}:{Path(source).expanduser().resolve()}"
        return name


def unknown_parameter(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    remedy = f"Did you mean {close[0]}?" if close else "papermill --help-notebook lists those that exist."
    return f"{name}: there is no such parameter. {remedy}"


def _built_in() -> dict[str, list[str]]:
    methods = method_names()
    return {"method": methods, "compare_with": [*methods, "none"], "noise": list(NOISES), "composer": ["auto"]}


def _is_own(settings: dict[str, Any], name: str, built_in: list[str]) -> bool:
    return name in settings and settings[name] not in built_in


def _explain(problem: Any) -> str:
    name = str(problem["loc"][0])
    if name not in Config.model_fields:
        return unknown_parameter(name, list(Config.model_fields))
    wanted = Config.model_fields[name].description
    remedy = f"give {wanted}" if wanted else problem["msg"].removeprefix("Value error, ")
    return f"{name}: {problem['input']!r} is not valid; {remedy[0].lower()}{remedy[1:]}."
