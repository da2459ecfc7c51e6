"""Rewrite tests/stored_numbers.json from brief runs on random features, and say which numbers have changed.

    python -m benchmarks.stored_numbers

The numbers prove nothing right: the independent tests of the maths do that. They say only that a result is what it
was. When one changes, the published tables that depend on it must be made again.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from conesep_course.studies.plans import STUDIES
from conesep_lib import Config, Method, prepare, train
from conesep_lib._support import devices
from conesep_lib.backbones.feature_table import FeatureTable
from conesep_lib.composers import build_composer, composer_class
from conesep_lib.composers.features import Features, TrainingSet
from conesep_lib.datasets import corruption, load_dataset
from conesep_lib.methods import method_class, method_names
from conesep_lib.runs import train_baselines
from conesep_lib.studies.grid import Bench
from conesep_lib.studies.plans import Trial
from conesep_lib.training import Trainer

Numbers = dict[str, float]

FILE = Path(__file__).parents[1] / "tests" / "stored_numbers.json"
TOLERANCE = 1e-3  # processors round differently, and a few steps of training enlarge that
COUNT, WIDTH = 64, 8  # triplets, and features of each part
BRIEF = {"epochs": 3, "warmup_epochs": 1, "batch_size": 32, "learning_rate": 5e-3, "device": "cpu"}
# With one layer, the query would never see its reference.
TINY_QFORMER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
TINY_QFORMER |= {"encoder_hidden_size": WIDTH, "vocab_size": 20, "use_qformer_text_input": True}
TINY_QFORMER |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}  # so that passes may be merged
SPECS: dict[str, dict[str, Any]] = {  # one for each built-in composer
    "Combiner": {"kind": "combiner", "image_groups": [2, WIDTH - 2]},
    "Aligned": {"kind": "aligned"},
    "OwnComposer": {"kind": "own"},
    "QFormer": {
        "kind": "qformer",
        "config": {"qformer": TINY_QFORMER, "query_tokens": 2, "width": 8, "padding_id": 0, "trains_norm": True},
    },
}


class PlainNetwork(nn.Module):
    """In the place of a user's own composer."""

    def __init__(self, image_width: int, text_width: int) -> None:
        super().__init__()
        self.image, self.text = nn.Linear(image_width, WIDTH), nn.Linear(text_width, WIDTH)

    def query(self, reference: Tensor | None, text: Tensor) -> Tensor:
        return self.text(text) + (0 if reference is None else self.image(reference))

    def target(self, image: Tensor) -> Tensor:
        return self.image(image)


def built_in_methods() -> list[type[Method]]:
    """Those that users can name, and the variants of the studies."""
    variants = [arm["variant"] for study in STUDIES.values() for arm in study.arms.values() if "variant" in arm]
    named = [method_class(name) for name in method_names()]
    return list(dict.fromkeys([*named, *(method.on_pairs for method in named if method.on_pairs), *variants]))


def combinations() -> dict[str, tuple[type[Method], str]]:
    """Each built-in method with each composer that it can train, by their names."""
    every = {f"{method.__name__} {name}": (method, name) for method in built_in_methods() for name in SPECS}
    return {name: pair for name, pair in every.items() if _tasks(*pair)}


def _tasks(method: type[Method], composer: str) -> list[str]:
    if method.needs_prompts and not composer_class(SPECS[composer]).has_prompts:
        return []
    on_pairs = composer_class(SPECS[composer]).takes_pairs and not method.on_pairs
    on_pairs = on_pairs and method.__module__.startswith("conesep_lib.methods")  # no study's variant runs on pairs
    return [task for task in method.tasks if task == "triplets" or on_pairs]


def differences(stored: Numbers, found: Numbers) -> list[str]:
    """A number that is new has nothing to differ from."""
    return [
        f"{name}: {found.get(name)}, was {stored[name]}"
        for name in stored
        if not math.isclose(stored[name], found.get(name, math.nan), rel_tol=TOLERANCE, abs_tol=1e-4)
    ]


def losses_and_gradients(method: type[Method], composer: str) -> Numbers:
    """After an epoch of warm-up and two more: each loss term, the last step's gradient, and the final trust."""
    by_task = {task: _trained(method, composer, task) for task in _tasks(method, composer)}
    return by_task.pop("triplets", {}) | dict(_flat(by_task))


def _trained(method: type[Method], composer: str, task: str) -> Numbers:
    spec = SPECS[composer] | {"image_width": WIDTH, "text_width": WIDTH, "of_pairs": task == "pairs"}
    data = _training_set(as_tokens=spec["kind"] == "qformer", of_pairs=task == "pairs")
    torch.manual_seed(0)
    model = build_composer(spec | method.composer_settings, PlainNetwork if spec["kind"] == "own" else None)
    with torch.no_grad():
        for weights in model.parameters():  # a layer that starts at zero would hide the layers before it
            weights.add_(0.1 * torch.randn_like(weights))
    model.calibrate(data)
    trainer = Trainer(model, method(Config(**BRIEF), data, model))
    if method.is_told_the_truth:
        trainer.method.get_buffer("clean").copy_(torch.arange(COUNT) % 3 > 0)
    first, _, last = (trainer.train_epoch() for _ in range(trainer.config.epochs))
    gradient = torch.cat([each.grad.flatten() for each in trainer.model.parameters() if each.grad is not None])
    summaries = _summary("gradient", gradient) | _summary("trust", trainer.judge().trust)
    return {"warm-up": sum(first.values())} | last | summaries


def results() -> Numbers:
    """What the rest of the library makes of those: the noise, a run folder, a row of the grid, and the precision."""
    with TemporaryDirectory() as folder:
        images, texts, triplets = _problem(2 * COUNT)
        trained, scored = triplets.split(COUNT)
        file = Path(folder, "own.npz")
        np.savez(file, images=images, texts=texts, noise=images[:8].flip(1), train=trained, evaluation=scored)
        config = Config(dataset="embeddings", data_root=file, method="conesep", sigma=0.5, **BRIEF)
        experiment = prepare(config.replace(run_dir=Path(folder, "run")))
        run = train(experiment)
        baseline = train_baselines(experiment)[0]
        found = {name: run.metrics[name] for name in ("score", "untrained_score", "recall", "detection")}
        found |= {"history": {str(each["epoch"]): each["losses"] for each in run.history}}
        found |= _summary("fidelity", run.verdict.fidelity) | {"baseline": baseline.history[-1]["losses"]}
        row = Bench(experiment).measure(Trial("", config.replace(noise="hard", holdout=0.25)))
        found["row"] = row | {"seconds": None}

    wardrobe = load_dataset(Config())
    few = replace(wardrobe, train=wardrobe.train[:COUNT], train_groups=None)
    for name in ("mixed", "hard", "realistic"):
        found |= _summary(f"{name} noise", corruption.corrupt(few, corruption.BUILT_IN[name], 0.5, 0)[1].flatten())
    with patch.object(devices, "has_fast_bf16", lambda device: True):
        for device in ("cpu", "cuda", "mps"):
            found[f"bf16 on {device}"] = {
                precision: devices.uses_bf16(precision, torch.device(device)) for precision in ("auto", "fp32", "bf16")
            }
    return dict(_flat(found))


def _problem(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Images [2N, WIDTH], texts [N, WIDTH] and triplets [N, 3]. A target is its reference plus its text."""
    references, texts = torch.randn(2, count, WIDTH, generator=torch.Generator().manual_seed(0))
    rows = torch.arange(count)
    return torch.cat([references, references + texts]), texts, torch.stack([rows, rows, count + rows], dim=1)


def _training_set(as_tokens: bool, of_pairs: bool) -> TrainingSet:
    images, texts, triplets = _problem(COUNT)
    triplets[::3, 2] = triplets[::3, 2].roll(1)  # every third triplet is noisy
    if as_tokens:
        images, texts = torch.stack([images, images.roll(1, 1)], dim=1), (5 * texts[:, :3].abs()).long().clamp_max(19)
    cpu = torch.device("cpu")
    image_table, text_table, noise = (FeatureTable.of(rows, cpu) for rows in (images, texts, images[:8].flip(-1)))
    return TrainingSet(Features(image_table, text_table, noise, of_pairs), triplets)


def _summary(name: str, values: Tensor) -> Numbers:
    """Many values [N] as two: their length, and their part along a random direction, which any change moves."""
    direction = torch.randn(len(values), generator=torch.Generator().manual_seed(0))
    length = float(values.float().norm())
    # The second is about 1 in size, and is moved away from 0 so that a relative tolerance suits it.
    return {name: length, f"{name} direction": 4 + float(values.float() @ direction) / (length or 1)}


def _flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name} ")
        elif value is not None:
            yield prefix + name, float(value)


def main() -> None:
    torch.set_num_threads(1)
    stored = json.loads(FILE.read_bytes())
    found = {"results": results()} | {name: losses_and_gradients(*pair) for name, pair in combinations().items()}
    lines = []
    for name, numbers in found.items():
        earlier = stored.get(name, {})
        changes = differences(earlier, numbers)
        if changes or not earlier:
            print(f"{name}: {changes[0] if changes else 'new'}")
        rounded = {key: float(f"{value:.6g}") for key, value in numbers.items()}
        # Numbers that still hold are kept as they were stored, so that small changes cannot add up unnoticed.
        lines.append(f" {json.dumps(name)}: {json.dumps(rounded if changes else rounded | earlier)}")
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")  # a line each, for a readable diff


if __name__ == "__main__":
    main()
