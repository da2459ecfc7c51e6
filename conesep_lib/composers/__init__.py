"""What is trained: composers, and the frozen features that they are given."""

from pkgutil import resolve_name
from typing import Any

from conesep_lib.composers.base import Composer
from conesep_lib.composers.twins import Twins

__all__ = ["Composer"]

# By a spec's `kind`. Each is imported when needed, since transformers takes seconds.
COMPOSERS = {"combiner": "combiner:Combiner", "aligned": "aligned:Aligned", "qformer": "qformer:QFormer"}


def composer_class(spec: dict[str, Any]) -> type[Composer]:
    return resolve_name(f"{__name__}.{COMPOSERS[spec['kind']]}")


def build_composer(spec: dict[str, Any]) -> Composer:
    """From the JSON that a backbone gives and a run folder keeps. The weights are still to be loaded."""
    build = composer_class(spec).from_spec
    return Twins(build(spec), build(spec)) if spec.get("twins") else build(spec)
