"""What is trained: composers, and the frozen features that they are given."""

from functools import partial
from pkgutil import resolve_name
from typing import Any

from conesep_lib.composers.base import Composer, Twins, embed_images, embed_queries, inferring
from conesep_lib.composers.features import Batch, TrainingSet

__all__ = ["Batch", "Composer", "TrainingSet", "Twins", "embed_images", "embed_queries", "inferring"]

COMPOSERS = {  # a spec's `kind` → FILE:CLASS. Each is imported when needed, since transformers takes seconds.
    "combiner": "combiner:Combiner",
    "aligned": "combiner:Aligned",
    "qformer": "qformer:QFormer",
    "own": "own:OwnComposer",
}


def composer_class(spec: dict[str, Any]) -> type[Composer]:
    return resolve_name(f"{__name__}.{COMPOSERS[spec['kind']]}")


def build_composer(spec: dict[str, Any], network: Any = None) -> Composer:
    """Build a composer with fresh weights, from the JSON that a backbone gives and a run folder keeps.

    The kind "own" also needs the user's class, as `network`.
    """
    kind: Any = composer_class(spec)
    build = kind.from_spec if network is None else partial(kind, build=network)
    return Twins(build(spec), build(spec)) if spec.get("twins") else build(spec)
