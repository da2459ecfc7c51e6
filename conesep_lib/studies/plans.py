"""Which runs each study consists of."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

from torch import Tensor

from conesep_lib.composers import Composer
from conesep_lib.composers.features import TrainingSet
from conesep_lib.config import Config
from conesep_lib.errors import ConeSepError
from conesep_lib.methods import chosen_method, method_names
from conesep_lib.methods.base import Method
from conesep_lib.methods.robust import Robust

SEEDS = (0, 1, 2)
TUNING = {"seed": 100, "holdout": 0.2}  # a seed that no reported run uses
TUNED_AT = (0.2, 0.5, 0.8)  # a run takes the learning rate chosen at the nearest σ
RATE_FACTORS = (0.5, 1, 2)
NOISES = (*(("mixed", sigma) for sigma in (0.0, 0.2, 0.5, 0.8)), ("hard", 0.5), ("realistic", 0.3))


@dataclass(frozen=True)
class Trial:
    """One run of a study."""

    label: str
    config: Config
    variant: type[Method] | None = None  # trained in place of config.method
    composer: dict[str, Any] = field(default_factory=dict, hash=False)  # changes to the backbone's composer spec

    def __post_init__(self) -> None:
        object.__setattr__(self, "config", self.config.with_files_read())  # a row holds the settings that its run had

    @property
    def stands_alone(self) -> bool:
        """Whether it gets a learning rate of its own. An ablation keeps that of its whole method."""
        return self.label in HALF_BLIND or bool(self.composer)

    @property
    def method(self) -> str:
        """Its row of the main table, or that of the method that it varies."""
        return self.label if self.label in HALF_BLIND else self.config.method

    @property
    def variant_name(self) -> str:
        return " ".join([*([self.variant.__name__] if self.variant else []), *map(str, self.composer.values())])


class HalfBlind(Robust):
    """L_robust with one input of the query zeroed, in training and in evaluation alike."""

    tasks = ("triplets",)
    gains: tuple[int, int]  # on the reference and on the text

    def __init__(self, config: Config, data: TrainingSet, composer: Composer) -> None:
        super().__init__(config, data, composer)
        compose, (image_gain, text_gain) = composer.compose, self.gains

        def blinded(reference: Tensor, words: Tensor, with_negative: bool = False) -> Tensor:
            return compose(image_gain * reference, text_gain * words, with_negative)

        composer.compose = blinded  # type: ignore[method-assign]


class ImageOnly(HalfBlind):
    gains = (1, 0)


class TextOnly(HalfBlind):
    gains = (0, 1)


Arms = dict[str, dict[str, Any]]  # label → settings, and perhaps a "variant" or a "composer"

HALF_BLIND = {"image_only": ImageOnly, "text_only": TextOnly}
MAIN: Arms = {name: {"method": name} for name in method_names()}
MAIN |= {name: {"method": "robust", "variant": variant} for name, variant in HALF_BLIND.items()}


class Study(NamedTuple):
    arms: Arms
    noises: tuple[tuple[str, float], ...]

    def __call__(self, base: Config, seeds: tuple[int, ...] = SEEDS) -> list[Trial]:
        trials = []
        for seed, (noise, sigma), (label, arm) in product(seeds, self.noises, self.arms.items()):
            settings = {"seed": seed, "noise": noise, "sigma": sigma, **arm}
            variant, composer = settings.pop("variant", None), settings.pop("composer", {})
            trials.append(Trial(label, base.replace(**settings), variant, composer))
        return trials


def all_studies() -> dict[str, Study]:
    """Return the main study and those of the lessons, by name."""
    from conesep_course.studies.plans import STUDIES  # which imports this module

    return STUDIES


NEEDS_SHARED_SPACE = ("aligned", "start")


def tuning_for(trial: Trial, base: Config) -> list[Trial]:
    """The runs that choose this one's learning rate. Built-in noises share those of mixed noise."""
    config = trial.config
    noise: dict[str, Any] = {"noise": config.own("noise"), "sigma": config.sigma}
    if not config.own("noise"):
        noise = {"noise": "mixed", "sigma": min(TUNED_AT, key=lambda tuned: abs(tuned - config.sigma))}
    whole = base.replace(**TUNING, **noise, method=config.own("method") or config.method, options=config.options)
    first = (
        replace(trial, config=whole)
        if trial.stands_alone
        else Trial(trial.label if config.options else trial.method, whole)
    )
    return [with_rate(replace(first, label=f"{first.label} {x:g}"), x * base.learning_rate) for x in RATE_FACTORS]


def with_rate(trial: Trial, rate: float) -> Trial:
    return replace(trial, config=trial.config.replace(learning_rate=rate))


class Selection:
    """Part of the grid, or more than it. Each argument is "all", or values separated by commas.

    A method or a noise may be the user's own FILE.py:NAME. `options` goes to the user's methods.
    """

    def __init__(
        self,
        studies: object = "all",
        methods: object = "all",
        sigmas: object = "all",
        seeds: object = "all",
        noises: object = "all",
        options: object = "",
    ) -> None:
        self.studies, self.every_study = (
            _values("studies", studies, _known_study) or list(all_studies()),
            studies == "all",
        )
        self.sigmas = _values("sigmas", sigmas, lambda sigma: Config(sigma=sigma).sigma)
        self.seeds = _values("seeds", seeds, lambda seed: Config(seed=seed).seed) or list(SEEDS)
        self.noises = _values("noises", noises, lambda noise: Config(noise=noise).own("noise") or noise)
        self.own_arms: Arms = {}
        self.methods = _values("methods", methods, lambda method: self._label(method, options)) or list(MAIN)
        self.every_method = methods == "all"
        if options and not self.own_arms:
            raise ConeSepError("options: they belong to a method of your own, and methods names none.")

    def trials(self, base: Config, shared_space: bool = True, task: str = "triplets") -> dict[str, list[Trial]]:
        by_study = {}
        for name in self.studies:
            if need := _unmet_need(name, shared_space, task):
                if self.every_study:
                    continue
                raise ConeSepError(f"studies: {name} needs {need}.")
            arms = all_studies()[name].arms | (self.own_arms if name == "main" else {})
            planned = Study(arms, self._cells(all_studies()[name].noises, base, task))(base, tuple(self.seeds))
            wanted = [trial for trial in planned if trial.method in self.methods]
            if self.every_method:  # one that was asked for by name is refused, with its reason
                wanted = [trial for trial in wanted if _can_run(trial, task)]
            elif unfit := [trial.label for trial in wanted if trial.variant and task not in trial.variant.tasks]:
                raise ConeSepError(f"methods: {unfit[0]} needs a reference image, and pairs have none.")
            if wanted:
                by_study[name] = wanted
        if not by_study:
            raise ConeSepError("studies: they hold no run with these methods and noises. Choose more of either.")
        return by_study

    def _cells(self, planned: tuple[tuple[str, float], ...], base: Config, task: str) -> tuple[tuple[Any, float], ...]:
        planned = tuple(cell for cell in planned if cell[0] == "mixed" or task == "triplets")
        planned = tuple(cell for cell in planned if cell[0] != "realistic" or base.dataset != "embeddings")
        if self.noises:
            usual = {noise: [sigma for kind, sigma in planned if kind == noise] for noise in self.noises}
            return tuple((noise, sigma) for noise in usual for sigma in self.sigmas or usual[noise] or TUNED_AT)
        chosen = [*(("mixed", sigma) for sigma in self.sigmas), *(cell for cell in planned if cell[1] in self.sigmas)]
        return tuple(dict.fromkeys(chosen)) or planned

    def _label(self, method: str, options: object) -> str:
        if method in MAIN:
            return method
        config = Config(method=method, options=options)
        chosen_method(config)
        label = f"{config.method} {config.identity.get('options', '')}".strip()
        self.own_arms[label] = {"method": config.own("method"), "options": config.options}
        return config.method


def _can_run(trial: Trial, task: str) -> bool:
    method = trial.variant or chosen_method(trial.config)
    return task in method.tasks and not (method.needs_prompts and trial.config.own("composer"))


def _unmet_need(study: str, shared_space: bool, task: str) -> str:
    """Empty if the study can run on this data and backbone."""
    if task == "pairs" and study not in ("main", "choices"):
        return "a reference image, and pairs have none"
    if study in NEEDS_SHARED_SPACE and not shared_space:
        return "a backbone with a shared space, such as siglip, and its built-in composer"
    return ""


def _known_study(name: str) -> str:
    if name not in all_studies():
        raise ConeSepError(f"study: {name!r} is not valid; give all, or some of {', '.join(all_studies())}.")
    return name


def _values(parameter: str, text: object, checked: Callable[[str], Any]) -> list[Any]:
    """Empty for "all"."""
    try:
        return [] if text == "all" else list(dict.fromkeys(checked(each.strip()) for each in str(text).split(",")))
    except ConeSepError as error:
        raise ConeSepError(f"{parameter}: {str(error).partition(': ')[2]} Separate values by commas.") from None
