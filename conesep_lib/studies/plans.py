"""Which runs a study consists of, which of them a user selects, and which others choose their learning rates."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from torch import Tensor

from conesep_lib.composers import Composer
from conesep_lib.composers.features import TrainingSet
from conesep_lib.config import Config
from conesep_lib.errors import ConeSepError
from conesep_lib.methods import chosen_method, method_names
from conesep_lib.methods.base import Method
from conesep_lib.methods.baselines import Robust

SEEDS = (0, 1, 2)
HELD_OUT_SEEDS = (100, 101, 102)  # choices are made on other noise than that of the reported runs
TUNING = {"seed": 100, "holdout": 0.2}
TUNED_AT = (0.2, 0.5, 0.8)  # a run takes the learning rate chosen at the nearest σ
RATE_FACTORS = (0.5, 1, 2)
NOISES = (("mixed", 0.0), ("mixed", 0.2), ("mixed", 0.5), ("mixed", 0.8), ("hard", 0.5), ("realistic", 0.3))

Arms = dict[str, dict[str, Any]]  # label → settings, and perhaps a "variant" or a "composer"
Noises = tuple[tuple[Any, float], ...]  # each is a kind of noise with its σ


class HalfBlind(Robust):
    """L_robust with one input of the query zeroed, in evaluation too. It shows what composing the two is worth."""

    tasks = ("triplets",)
    gains: tuple[int, int]  # on the reference and on the text

    def __init__(self, config: Config, data: TrainingSet, composer: Composer) -> None:
        super().__init__(config, data, composer)
        compose = composer.compose
        image_gain, text_gain = self.gains

        def blinded(reference: Tensor, words: Tensor, with_negative: bool = False) -> Tensor:
            return compose(image_gain * reference, text_gain * words, with_negative)

        composer.compose = blinded  # type: ignore[method-assign]


class ImageOnly(HalfBlind):
    gains = (1, 0)


class TextOnly(HalfBlind):
    gains = (0, 1)


HALF_BLIND = {"image_only": ImageOnly, "text_only": TextOnly}
MAIN: Arms = {name: {"method": name} for name in method_names()}
MAIN |= {name: {"method": "robust", "variant": variant} for name, variant in HALF_BLIND.items()}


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
    def method(self) -> str:
        """The name by which `--methods` selects this run."""
        return self.label if self.label in HALF_BLIND else self.config.method

    @property
    def method_class(self) -> type[Method]:
        return self.variant or chosen_method(self.config)

    @property
    def variant_name(self) -> str:
        names = [self.variant.__name__] if self.variant else []
        return " ".join([*names, *map(str, self.composer.values())])

    def with_rate(self, rate: float) -> "Trial":
        return replace(self, config=self.config.replace(learning_rate=rate))


@dataclass(frozen=True)
class Study:
    """Every arm is trained under every noise, once for each seed. An arm that names no method is ConeSep."""

    arms: Arms
    noises: Noises
    takes_pairs: bool = False
    needs_shared_space: bool = False

    def __call__(self, base: Config, seeds: tuple[int, ...] = ()) -> list[Trial]:
        """Return the study's runs, with the settings of `base` wherever an arm has none of its own."""
        on_held_out_rows = any("holdout" in arm for arm in self.arms.values())
        seeds = seeds or (HELD_OUT_SEEDS if on_held_out_rows else SEEDS)
        trials = []
        for seed, (noise, sigma), (label, arm) in product(seeds, self.noises, self.arms.items()):
            settings = {"method": "conesep", "seed": seed, "noise": noise, "sigma": sigma, **arm}
            variant = settings.pop("variant", None)
            composer = settings.pop("composer", {})
            trials.append(Trial(label, base.replace(**settings), variant, composer))
        return trials


def all_studies() -> dict[str, Study]:
    """Return every study by its name. They are listed beside the lessons that they serve."""
    from conesep_course.studies.plans import STUDIES  # which imports this module

    return STUDIES


def tuning_for(trial: Trial, base: Config) -> list[Trial]:
    """Return the runs that choose this one's learning rate. All built-in noises share those of mixed noise."""
    config = trial.config
    if config.own("noise"):
        noise: dict[str, Any] = {"noise": config.own("noise"), "sigma": config.sigma}
    else:
        noise = {"noise": "mixed", "sigma": min(TUNED_AT, key=lambda tuned: abs(tuned - config.sigma))}
    whole = base.replace(**TUNING, **noise, method=config.own("method") or config.method, options=config.options)
    if trial.label in HALF_BLIND or trial.composer or config.options:
        tuned = replace(trial, config=whole)
    else:
        tuned = Trial(config.method, whole)  # an ablation keeps the rate of its whole method
    return [replace(tuned, label=f"{tuned.label} {x:g}").with_rate(x * base.learning_rate) for x in RATE_FACTORS]


class Selection:
    """Part of the grid, or more than it. Each argument is "all", or values separated by commas.

    A method or a noise may be the user's own FILE.py:NAME. The user's methods are run once with each of `options`.
    """

    def __init__(
        self,
        studies: object = "all",
        methods: object = "all",
        sigmas: object = "all",
        seeds: object = "all",
        noises: object = "all",
        options: tuple[str, ...] = (),
    ) -> None:
        self.own_arms: Arms = {}
        self.studies = _values("studies", studies, _known_study)
        self.methods = _values("methods", methods, lambda method: self._add_method(method, options))
        self.sigmas = _values("sigmas", sigmas, lambda sigma: Config(sigma=sigma).sigma)
        self.seeds = _values("seeds", seeds, lambda seed: Config(seed=seed).seed)
        self.noises = _values("noises", noises, lambda noise: Config(noise=noise).own("noise") or noise)
        if options and not self.own_arms:
            raise ConeSepError("options: they belong to a method of your own, and methods names none.")

    def trials(self, base: Config, shared_space: bool = True, task: str = "triplets") -> dict[str, list[Trial]]:
        """Return the runs of each study. What does not suit the data is left out, or refused if it was named."""
        by_study = {}
        for name in self.studies or all_studies():
            study = all_studies()[name]
            need = _unmet_need(study, shared_space, task)
            if need and self.studies:
                raise ConeSepError(f"studies: {name} needs {need}.")
            if not need:
                arms = study.arms | self.own_arms if name == "main" else study.arms
                planned = Study(arms, self._noises(study.noises, base, task))(base, self.seeds)
                by_study[name] = [trial for trial in planned if self._takes(trial, task)]
        if not any(by_study.values()):
            raise ConeSepError("studies: they hold no run with these methods and noises. Choose more of either.")
        return {name: trials for name, trials in by_study.items() if trials}

    def _takes(self, trial: Trial, task: str) -> bool:
        kind = trial.method_class
        if not self.methods:
            return task in kind.tasks and not (kind.needs_prompts and trial.config.own("composer"))
        if trial.method in self.methods and task not in kind.tasks:
            raise ConeSepError(f"methods: {trial.label} cannot train on {task}, which this data holds.")
        return trial.method in self.methods

    def _noises(self, planned: Noises, base: Config, task: str) -> Noises:
        planned = tuple(cell for cell in planned if cell[0] == "mixed" or task == "triplets")
        planned = tuple(cell for cell in planned if cell[0] != "realistic" or base.dataset != "embeddings")
        if self.noises:
            usual = {noise: [sigma for kind, sigma in planned if kind == noise] for noise in self.noises}
            return tuple((noise, sigma) for noise in usual for sigma in self.sigmas or usual[noise] or TUNED_AT)
        chosen = [("mixed", sigma) for sigma in self.sigmas] + [cell for cell in planned if cell[1] in self.sigmas]
        return tuple(dict.fromkeys(chosen)) or planned

    def _add_method(self, method: str, options: tuple[str, ...]) -> str:
        """Return the method's name. The user's own also gets its arms."""
        if method in MAIN:
            return method
        config = Config(method=method)  # this reads the file, once for all its arms
        for each in options or ("",):
            config = config.replace(options=each)
            chosen_method(config)  # a bad file or option stops us before any work
            label = f"{config.method} {config.identity.get('options', '')}".strip()
            self.own_arms[label] = {"method": config.own("method"), "options": config.options}
        return config.method


def _unmet_need(study: Study, shared_space: bool, task: str) -> str:
    """Say what the study lacks on this data and backbone, if anything."""
    if task == "pairs" and not study.takes_pairs:
        return "a reference image, and pairs have none"
    if study.needs_shared_space and not shared_space:
        return "a backbone with a shared space, such as siglip, and its built-in composer"
    return ""


def _known_study(name: str) -> str:
    if name not in all_studies():
        raise ConeSepError(f"study: {name!r} is not valid; give all, or some of {', '.join(all_studies())}.")
    return name


def _values(parameter: str, text: object, checked: Callable[[str], Any]) -> tuple[Any, ...]:
    """Split the text at its commas and check each value. "all" gives none."""
    try:
        return () if text == "all" else tuple(dict.fromkeys(checked(each.strip()) for each in str(text).split(",")))
    except ConeSepError as error:
        raise ConeSepError(f"{parameter}: {str(error).partition(': ')[2]} Separate values by commas.") from None
