"""The methods in the loop, on synthetic features. test_training_loop.py tests the loop itself."""

import queue

import pytest
import synthetic
import torch
from second_device import tensors_in
from tiny_datasets import write_embeddings
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from benchmarks.random_models import qformer_trainer
from conesep_lib import ConeSepError, Method, btu, nbl, prepare, train
from conesep_lib.composers.base import _unit
from conesep_lib.composers.combiner import ByteDropout
from conesep_lib.methods import method_names
from conesep_lib.methods.baselines import low_loss_probability


@pytest.mark.parametrize("method", method_names())
def test_each_method_learns_and_resumes_exactly(method):
    unbroken, resumed = (synthetic.trainer(method=method) for _ in range(2))
    untrained = synthetic.score(unbroken)
    unbroken.train_epoch(), unbroken.train_epoch()
    resumed.restore({name: value.clone() for name, value in unbroken.state().items()})
    assert synthetic.score(unbroken.fit()) > max(synthetic.LEARNED, untrained + 10)
    assert_close(resumed.fit().state(), unbroken.state(), rtol=0, atol=0)
    assert resumed.judge().trust.equal(unbroken.judge().trust)


@pytest.mark.parametrize(
    ("sampler", "partition"),
    [("uniform", "share"), ("laplace", "threshold"), ("empirical", "mean")],
)
def test_every_sampler_and_rule_trains(sampler, partition):
    assert (
        synthetic.score(synthetic.trainer(sampler=sampler, partition=partition, epsilon=0.001).fit())
        > synthetic.LEARNED
    )


def test_gfq_keeps_the_best_matches_and_the_control_does_not():
    matching = torch.linspace(0.2, 0.6, 32)
    kept = {}
    for method in ("conesep", "conesep_random"):
        trainer = synthetic.trainer(method=method, partition="share")
        trainer.method.generator.manual_seed(0)
        kept[method] = trainer.method.select(trainer.composer, trainer.data.batch(torch.arange(32)), matching)
    assert kept["conesep"].tolist() == [False] * 16 + [True] * 16
    assert kept["conesep_random"].sum() == 16 and 3 < kept["conesep_random"][:16].sum() < 13


def test_the_mixture_keeps_the_low_losses():
    losses = torch.cat([torch.linspace(0, 1, 30), torch.linspace(4, 6, 70)])
    assert (low_loss_probability(losses) > 0.5).equal(losses < 2)
    assert low_loss_probability(torch.ones(9)).eq(1).all()


def test_dropout_drops_a_quarter_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = ByteDropout(0.25)(torch.ones(301, 333))
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.005)


def test_streaming_changes_no_number():
    assert_close(synthetic.trainer(stream=True).fit().state(), synthetic.trainer().fit().state(), rtol=0, atol=0)


def test_the_next_streamed_batch_is_read_while_this_one_is_in_use(monkeypatch):
    data, order = synthetic.trainer(stream=True).data, torch.arange(12).view(3, 4)
    read, asked = data.features.texts.read, queue.Queue()
    monkeypatch.setattr(data.features.texts, "read", lambda rows: asked.put(rows.tolist()) or read(rows))
    batches = data.batches(order)
    assert next(batches).ids.equal(order[0])
    assert [asked.get(timeout=60) for _ in range(2)] == order[:2].tolist()
    assert [batch.ids.tolist() for batch in batches] == order[1:].tolist() and asked.qsize() == 1


def test_a_composers_vectors_and_gradients_are_those_of_normalize():
    vectors, pull = torch.randn(2, 5, 3, 4, generator=torch.Generator().manual_seed(0))
    ours, expected = _unit(vectors.requires_grad_()), torch.nn.functional.normalize(vectors, dim=-1)
    assert_close(ours, expected)
    assert_close(*(torch.autograd.grad(each, vectors, pull) for each in (ours, expected)))
    assert _unit(torch.zeros(2, 4, requires_grad=True)).isfinite().all()


def test_under_bf16_the_layers_are_half_and_the_maths_is_not(monkeypatch):
    trainer, layers, maths = synthetic.trainer(precision="bf16"), set(), set()
    trainer.composer.hidden.register_forward_hook(lambda _, __, output: layers.add(output.dtype))
    for module, name in ((nbl, "robust_loss"), (btu, "sinkhorn"), (btu, "unlearning_loss")):

        def spy(first, *rest, original=getattr(module, name), **options):  # noqa: B008
            maths.add((first.dtype, torch.is_autocast_enabled("cpu")))
            return original(first, *rest, **options)

        monkeypatch.setattr(module, name, spy)
    assert synthetic.score(trainer.fit()) > synthetic.LEARNED
    assert (layers, maths) == ({torch.bfloat16}, {(torch.float32, False)})


class OnOneDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        devices = {tensor.device for tensor in tensors_in(args) if tensor.ndim}
        assert len(devices) <= 1, f"{function} mixes devices"
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "settings",
    [{"method": name} for name in method_names()]
    + [{"sampler": "empirical", "partition": "threshold", "epsilon": 0.001}],
)
def test_a_step_reads_no_value_and_makes_no_tensor_on_another_device(settings):
    """A tensor on the meta device has no values, so any wait for the host raises."""
    trainer = synthetic.trainer(device="meta", **settings)
    trainer.model.train()
    for trainer.method.epoch in (0, 1):
        trainer.method.progress = trainer.method.epoch
        with OnOneDevice():
            loss = sum(trainer.model(trainer.data.batch(torch.arange(32))).values())
            loss.backward()
        assert loss.is_meta


@pytest.mark.slow
def test_the_full_size_qformer_reads_no_value_either():
    trainer = qformer_trainer(torch.device("meta"), batch_size=2)
    assert sum(weights.numel() for weights in trainer.composer.parameters()) == pytest.approx(186e6, rel=0.01)
    with OnOneDevice():
        sum(trainer.model.train()(trainer.data.batch(torch.arange(2))).values()).backward()
    assert [name for name, weights in trainer.composer.named_parameters() if weights.grad is None] == []


def test_running_out_of_memory_says_what_to_lower_and_other_errors_pass(tmp_path):
    class Greedy(Method):
        def forward(self, composer, batch):
            raise torch.OutOfMemoryError if self.options["greedy"] else RuntimeError("another error")

    Greedy.options = {"greedy": True}
    experiment = prepare(synthetic.on_embeddings(write_embeddings(tmp_path / "own.npz"), method=Greedy))
    with pytest.raises(ConeSepError, match="ran out of memory.*-p batch_size 16"):
        train(experiment)
    with pytest.raises(RuntimeError, match="another error"):
        train(experiment.replace(options={"greedy": False}))
