"""What a step costs, in counts that are the same on any machine. Nothing here is timed."""

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.counts import BATCH, NO_VALUES, Counts, counts
from benchmarks.random_models import combiner_trainer, qformer_trainer
from conesep_lib.composers import qformer


def test_the_counter_agrees_with_torchs_and_leaves_out_views():
    left, right = torch.ones(3, 4), torch.ones(5, 4)
    with Counts() as ours, FlopCounterMode(display=False) as torchs:
        (left @ right.T).view(-1).relu()
    assert (ours.operations, ours.flops) == (2, torchs.get_total_flops()) and ours.flops == 2 * 3 * 4 * 5


def test_the_combiners_step_does_not_grow():
    assert counts(combiner_trainer(NO_VALUES, BATCH))[1] <= 302
    assert counts(combiner_trainer(torch.device("cpu"), BATCH))[1] <= 340


@pytest.mark.slow
def test_the_qformers_step_is_lean_and_fits_24_gb_in_float32(monkeypatch):
    trainer, kept = qformer_trainer(NO_VALUES, BATCH), {}
    monkeypatch.setattr(qformer, "free_memory", lambda device: 80e9)
    gigaflops, operations = counts(trainer)
    assert gigaflops <= 120 and operations <= 4000

    def keep(tensor):
        if not isinstance(tensor._base if tensor._is_view() else tensor, torch.nn.Parameter):
            kept[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    def peak(memory):
        """Weights, gradients, Adam's two moments and what the forward pass keeps."""
        kept.clear()
        fixed = 16 * sum(weights.numel() for weights in trainer.model.parameters())
        monkeypatch.setattr(qformer, "free_memory", lambda device: memory - fixed - sum(kept.values()))
        with saved_tensors_hooks(keep, lambda tensor: tensor):
            trainer.model(trainer.data.batch(torch.arange(BATCH)))
        return fixed + sum(kept.values())

    assert peak(80e9) > 24e9 > 1.5 * peak(24e9)
