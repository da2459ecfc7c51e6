"""Which runs each of the lessons' studies consists of. `python -m conesep_lib.studies STUDY` runs one."""

from typing import Any

from conesep_course.studies import ablations
from conesep_lib.methods.conesep_variants import PixelNoiseBoundary
from conesep_lib.studies.plans import MAIN, NOISES, TUNING, Arms, Study

ABLATIONS: Arms = {
    "conesep": {},
    "Gaussian sampling": {"sampler": "empirical"},
    "the boundary": {"variant": ablations.NoBoundary},
    "the fidelity": {"variant": ablations.NoFidelity},
    "the negative prompt": {"variant": ablations.NoNegativePrompt},
    "L_inter": {"nu": 0},
    "L_intra": {"zeta": 0},
    "the transport plan": {"gamma": 0},
    "the mask": {"variant": ablations.NoMask},
    "L_ul": {"kappa": 0},
    "L_robust": {"variant": ablations.NoRobust},
}
CHOICES: Arms = {
    "conesep": {},
    "half of each batch is noisy": {"partition": "share"},
    "L_robust on all rows": {"variant": ablations.RobustOnAllRows},
    "a boundary from pixel noise": {"variant": PixelNoiseBoundary},
    "no factor w": {"balance": False},
}
SWEPT: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("omega", "kappa", "zeta", "nu"), (0, 0.5, 1)),
    "gamma": (0, 0.7, 1),
    "boundary_samples": (1, 4, 16),
    "sampler": ("gaussian", "uniform", "laplace", "empirical"),
}
SWEEPS: Arms = {f"{name} {value}": {name: value} for name, values in SWEPT.items() for value in values}
HELD_OUT: dict[str, Any] = {"holdout": TUNING["holdout"]}  # these arms are designs, so they never see evaluation data
PARTITIONS: Arms = {
    "conesep": HELD_OUT,
    "without dropout": HELD_OUT | {"variant": ablations.JudgedWithoutDropout},
    "over all epochs so far": HELD_OUT | {"variant": ablations.JudgedOverEpochs},
    "at random": HELD_OUT | {"method": "conesep_random"},
}
DROPOUT: Arms = {
    "infonce, no dropout": {"method": "infonce", "variant": ablations.InfoNCENoDropout},
    "infonce": {"method": "infonce"},
    "conesep, no dropout": {"variant": ablations.ConeSepNoDropout},
    "conesep": {},
}
PLUS: dict[str, Any] = {"method": "conesep_plus"}
PLUS_ABLATIONS: Arms = {
    "conesep_plus": PLUS,
    "the links": {"method": "small_loss"},
    "the text alone": PLUS | {"variant": ablations.NoTextAlone},
    "the borrowed text": PLUS | {"variant": ablations.NoBorrowing},
    "the pardon": PLUS | {"variant": ablations.NoPardon},
}
PLUS_ALIGNED: Arms = {
    "conesep_plus": PLUS,
    "the move to InfoNCE": PLUS | {"variant": ablations.NoInfoNCE},
    "the untrained model's vote": PLUS | {"variant": ablations.NoUntrainedVote},
}

STARTS: Arms = {
    "": {},
    ", from the plain sum": {"kind": "combiner", "shared_space": True},
    ", from scratch": {"kind": "combiner"},
}
WHY_BACKBONE: Arms = {
    name + start: {"method": name, "composer": composer}
    for start, composer in STARTS.items()
    for name in ("infonce", "robust", "tme", "conesep")
}


STUDIES = {
    "main": Study(MAIN, NOISES, takes_pairs=True),
    "choices": Study(CHOICES, (("mixed", 0.0), ("mixed", 0.8)), takes_pairs=True),
    "ablations": Study(ABLATIONS, (("mixed", 0.8),)),
    "sweeps": Study(SWEEPS, (("mixed", 0.2),)),  # as in the paper; we publish no rows of it
    "partitions": Study(PARTITIONS, (("mixed", 0.8),)),
    "dropout": Study(DROPOUT, (("mixed", 0.5),)),
    "plus": Study(PLUS_ABLATIONS, (("mixed", 0.0), ("mixed", 0.8))),
    "aligned": Study(PLUS_ALIGNED, (("mixed", 0.0), ("mixed", 0.5), ("realistic", 0.3)), needs_shared_space=True),
    "start": Study(WHY_BACKBONE, (("mixed", 0.8),), needs_shared_space=True),
}
