"""A learnable problem made of random features, for tests that need no backbone, no cache and no network."""

import torch

from conesep_lib import Config
from conesep_lib.backbones.feature_table import FeatureTable
from conesep_lib.composers import Composer
from conesep_lib.composers.combiner import Combiner
from conesep_lib.composers.features import Features, TrainingSet
from conesep_lib.datasets.base import RECALL_PROTOCOL, Dataset, Queries
from conesep_lib.evaluation import evaluate
from conesep_lib.methods import method_class
from conesep_lib.training import Trainer

COUNT, WIDTH = 512, 16
LEARNED = 65  # a score that no model reaches without the text
TRIPLETS = torch.stack([torch.arange(COUNT), torch.arange(COUNT), COUNT + torch.arange(COUNT)], dim=1)
TRAIN, HELD_OUT = TRIPLETS[:384], TRIPLETS[384:]


def features(device="cpu", stream=False, of_pairs=False):
    """Each target is its reference plus three times its text, so the images alone say little."""
    generator = torch.Generator().manual_seed(0)
    references, texts, noise = torch.randn(3, COUNT, WIDTH, generator=generator)

    def table(rows):
        return FeatureTable.of(rows, torch.device(device), stream)

    images = torch.cat([references, references + 3 * texts])
    return Features(table(images), table(texts), table(noise[:32]), of_pairs)


def trainer(device="cpu", stream=False, dropout=True, **settings):
    config = Config(**{"epochs": 4, "warmup_epochs": 1, "batch_size": 32, **settings})
    data = TrainingSet(features(device, stream), TRAIN)
    torch.manual_seed(config.seed)
    composer = Combiner(WIDTH, WIDTH, shared_space=False).to(device)
    composer.calibrate(data)
    composer.bf16 = config.precision == "bf16"
    if not dropout:
        composer.dropout.p = 0.0
    return Trainer(composer, method_class(config.method)(config, data, composer))


def on_embeddings(path, **settings):
    usual = {"epochs": 4, "warmup_epochs": 1, "batch_size": 32, "learning_rate": 2e-3, "device": "cpu"}
    return Config(dataset="embeddings", data_root=path, **usual | settings)


def score(trained):
    """On held-out triplets; chance is 16."""
    dataset = Dataset("synthetic", None, [], TRAIN, [Queries(HELD_OUT, HELD_OUT[:, 2])], RECALL_PROTOCOL)
    return evaluate(trained.composer, trained.data.features, dataset).score


def terms_and_gradients(trainer, epoch, rows=32):
    """Of one batch, on the CPU, with the method's random numbers fixed."""
    trainer.method.epoch = trainer.method.progress = epoch
    trainer.method.generator.manual_seed(0)
    trainer.model.train().zero_grad()
    terms = trainer.loss_terms(trainer.data.batch(torch.arange(rows)))
    sum(terms.values()).backward()
    gradients = {name: p.grad.cpu() for name, p in trainer.model.named_parameters() if p.grad is not None}
    return {name: term.detach().cpu() for name, term in terms.items()} | gradients


class Tiny(Composer):
    """A query is about reference + text, and a target about its image. It has few enough weights for plain loops."""

    inference_batch = 7  # so that a few rows already make several chunks

    def __init__(self, width=4, tokens=None):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.prompt, self.negative_prompt, self.offsets, self.gain = (
            torch.nn.Parameter(mean + spread * torch.randn(*shape, width, generator=generator))
            for mean, spread, shape in [(0, 0.2, []), (0, 3, []), (0, 0.5, [tokens] if tokens else []), (1, 0.1, [])]
        )
        self.dropout = torch.nn.Dropout(0.0)

    @classmethod
    def from_spec(cls, spec):
        return cls(spec["image_width"])

    def pooled(self, batch):
        return [batch.reference, batch.text, batch.target]

    def embed_text(self, text):
        return self.dropout(text)[:, None]

    def _fuse(self, reference, words, prompts):
        return self.gain * reference[:, None] + words + prompts

    def _project(self, image):
        return (image if self.offsets.ndim == 1 else image[:, None]) + self.offsets


def tiny_set(count, width=4, device="cpu"):
    """For `Tiny`. Each target is its reference plus its text, with more noise from row to row."""
    references, texts, noise, pool = torch.randn(4, count, width, generator=torch.Generator().manual_seed(1))
    targets = references + texts + torch.linspace(0.5, 3, count)[:, None] * noise
    images, texts, pool = (
        FeatureTable.of(rows, torch.device(device)) for rows in (torch.cat([references, targets]), texts, pool)
    )
    rows = torch.arange(count)
    return TrainingSet(Features(images, texts, pool), torch.stack([rows, rows, count + rows], dim=1))
