"""Frozen encoders and the feature cache. Here is the table of their families: names, loaders and defaults."""

from dataclasses import dataclass, field, replace

NO_BACKBONE = "none"
SUITED = {"wardrobe": "small", "wardrobe_pairs": "small", "embeddings": NO_BACKBONE}  # else "auto" is siglip


@dataclass(frozen=True)
class Family:
    loader: str  # FILE:FUNCTION in this folder, which turns a Backbone into an Encoder
    # Raise it whenever an image or a text would get other features, and keep the old way for older run folders.
    version: int = 1
    learning_rate: float = 1e-3
    rate_by_dataset: dict[str, float] = field(default_factory=dict)
    epochs: int = 12
    warmup_epochs: int = 3
    any_image_size: bool = False
    one_cache: bool = False  # for all its versions, which differ only in the texts that they look up


_BLIP2 = Family(
    "huggingface:load_blip2", version=2, learning_rate=2e-5, rate_by_dataset={"cirr": 1e-5}, epochs=20, warmup_epochs=2
)
_TRANSFORMERS = Family("huggingface:load_clip", learning_rate=2e-3, epochs=8, warmup_epochs=2)
FAMILIES = {  # a name that ends in a colon is followed by a repository, a folder or a tag
    "small": Family("openclip:load_small", learning_rate=2e-3, any_image_size=True),
    "siglip": _TRANSFORMERS,
    "hf:": replace(_TRANSFORMERS, version=2, one_cache=True),  # version 2 gives SigLIP 2 its texts in lower case
    "blip2": _BLIP2,
    "blip2:": _BLIP2,
    "*:": Family("openclip:load_clip", version=2),  # MODEL:WEIGHTS, hf-hub:… and local-dir:…
    NO_BACKBONE: Family(""),
}


def family_of(name: str) -> Family:
    scheme, colon, source = name.partition(":")
    if scheme and source:
        return FAMILIES.get(f"{scheme}:", FAMILIES["*:"])
    if colon or name not in FAMILIES:
        names = [key.replace(":", ":REPO_OR_FOLDER") for key in FAMILIES if key not in ("*:", NO_BACKBONE)]
        raise ValueError(
            f"choose {', '.join(names)}, MODEL:WEIGHTS such as ViT-B-32:laion2b_s34b_b79k, hf-hub:… or local-dir:…"
        )
    return FAMILIES[name]
