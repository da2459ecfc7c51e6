"""How well a model retrieves, and how well it found the noise."""

from conesep_lib.evaluation.ranking import target_ranks
from conesep_lib.evaluation.scores import Retrieval, Scores, auroc, detection, evaluate, pair_recalls

__all__ = ["Retrieval", "Scores", "auroc", "detection", "evaluate", "pair_recalls", "target_ranks"]
