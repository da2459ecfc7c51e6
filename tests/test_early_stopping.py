"""InfoNCE with early stopping: what chooses its epoch, and what it then trains on."""

import pytest
import synthetic
from tiny_datasets import write_embeddings
from torch.testing import assert_close

from conesep_lib import prepare
from conesep_lib.evaluation import Scores
from conesep_lib.runs import train_baselines


@pytest.fixture
def experiment(tmp_path):
    vectors = write_embeddings(tmp_path / "own.npz")
    return prepare(synthetic.on_embeddings(vectors, method="infonce_early", sigma=0.8, epochs=4))


def test_noisy_rows_that_are_not_trained_on_choose_the_epoch_and_then_all_rows_train(experiment, monkeypatch):
    scored, scores = [], iter([10, 30, 30, 20])

    def evaluate(composer, features, dataset):
        scored.append(dataset.evaluation[0].triplets.tolist())
        return Scores(next(scores), {}, {})

    trained_on = []
    batches = type(experiment.data).batches
    monkeypatch.setattr("conesep_lib.experiment.evaluate", evaluate)
    monkeypatch.setattr(
        type(experiment.data), "batches", lambda data, *rest: trained_on.append(data.triplets) or batches(data, *rest)
    )
    stopped = experiment.trainer().fit()
    assert stopped.epoch == 3, "the later of two equal epochs"
    assert scored == 4 * scored[:1] and len(scored[0]) == round(0.2 * len(experiment.data))
    assert sorted(scored[0] + trained_on[0].tolist()) == sorted(experiment.data.triplets.tolist())
    plain = experiment.replace(method="infonce", epochs=3).trainer().fit()
    assert_close(stopped.composer.state_dict(), plain.composer.state_dict())


def test_it_is_trained_beside_infonce_and_beside_no_other_baseline(experiment):
    def baselines(compare_with):
        compared = experiment.replace(method="robust", compare_with=compare_with, epochs=1)
        return {run.path.name: run.config.method for run in train_baselines(compared)}

    assert baselines("infonce") == {"infonce": "infonce", "infonce_early": "infonce_early"}
    assert baselines("small_loss") == {"small_loss": "small_loss"}
    assert baselines("none") == {}
