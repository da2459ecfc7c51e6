"""Run by torchrun in test_distributed.py: compares a joint step with one process's, for every method."""

import sys
from copy import deepcopy
from pathlib import Path

import synthetic
import torch
import torch.distributed as dist
from torch.testing import assert_close

from benchmarks.stored_numbers import PlainNetwork
from conesep_lib import Config
from conesep_lib.composers import build_composer
from conesep_lib.composers.features import TrainingSet
from conesep_lib.distributed import _share_state, distribute, train_together
from conesep_lib.methods import method_class, method_names
from conesep_lib.training import Trainer

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for method in method_names():
        for epoch, rows in ((0, 32), (1, 32), (1, 31)):
            alone, joint = (synthetic.trainer(method=method, dropout=False, boundary_samples=1) for _ in range(2))
            distribute(joint)
            heights = set()
            joint.composer.image_hidden.register_forward_hook(lambda _, __, out, seen=heights: seen.add(len(out)))
            expected = synthetic.terms_and_gradients(alone, epoch, rows)
            found = synthetic.terms_and_gradients(joint, epoch, rows)
            assert_close({name: found[name] for name in expected}, expected, rtol=1e-4, atol=1e-5)
            assert max(heights) == 16, "each process should compose half of the batch"

    # Pairs have no reference to share out, and a user's network goes through the same calls.
    data = TrainingSet(synthetic.features(of_pairs=True), synthetic.TRAIN)
    for method in map(method_class, ("conesep", "ncr")):
        spec = {"kind": "own", "image_width": 16, "text_width": 16, "of_pairs": True} | method.composer_settings
        torch.manual_seed(0)
        composer = build_composer(spec, PlainNetwork)
        alone, joint = (Trainer(each, method(Config(), data, each)) for each in (deepcopy(composer), composer))
        distribute(joint)
        expected, found = (synthetic.terms_and_gradients(each, 5, 31) for each in (alone, joint))
        assert_close({name: found[name] for name in expected}, expected, rtol=1e-4, atol=1e-5)

    # Only the first process reads a checkpoint; the other must end up with the same weights and moments.
    resumed, trainer = synthetic.trainer(epochs=1).fit(), synthetic.trainer(epochs=1)
    if dist.get_rank() == 0:
        trainer.restore(resumed.state())
    _share_state(trainer)
    assert_close(trainer.state(), resumed.state(), rtol=0, atol=0)
    print(f"process {dist.get_rank()} agrees")

    folder = Path(sys.argv[1])
    for _ in range(2):  # the second time, the run is already finished
        train_together(synthetic.on_embeddings(folder / "own.npz", method="conesep", run_dir=folder / "run"))
    dist.barrier()
    dist.destroy_process_group()
