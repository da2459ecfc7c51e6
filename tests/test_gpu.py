"""On the machine's GPU, or else on the simulated one. These need no network."""

import pytest
import synthetic
import torch
from colour_table import SIDE, chain, prepared  # noqa: F401
from devices_of_tests import REAL
from second_device import second_device
from tiny_datasets import own_cache, write_shoes  # noqa: F401
from tiny_models import write_tiny_blip2
from torch.testing import assert_close

from benchmarks.random_models import qformer_trainer
from conesep_course.plots.review_widgets import ReviewWidget
from conesep_course.table_counts import describe_table
from conesep_lib import ConeSepLoss, Config, load_run, prepare, train
from conesep_lib.audit import Review, audit, compare, find_wrong, write_audit, write_cleaned
from conesep_lib.composers import qformer
from conesep_lib.methods import method_class, method_names
from conesep_lib.studies.grid import Bench
from conesep_lib.studies.plans import Trial

needs_cuda = pytest.mark.skipif(REAL.type != "cuda", reason="no CUDA card")
TRIPLETS = chain(60), ("reference", "text", "target")
PAIRS = [(f"{number}.png", f"red {number // SIDE}") for number in range(SIDE**2)], ("image", "text")


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there, here: there + here,
        lambda there, here: there.sum() * here,
        lambda there, here: torch.cat([there[1:], here]),
        lambda there, here: here[there.long()],
        lambda there, here: here.__setitem__(here.long(), there),
        lambda there, here: torch.nn.Linear(2, 2)(there),
        lambda there, here: torch.nn.Linear(2, 2).to(there.device)(here),
        lambda there, here: (2 * there).detach().numpy(),
        lambda there, here: there.double(),
        lambda there, here: torch.randn(2, device=there.device, generator=torch.Generator()),
    ],
)
def test_the_simulated_gpu_refuses_what_a_real_one_would(mistake):
    mistake(torch.zeros(2), torch.zeros(2))
    with second_device() as device:
        there, here = torch.zeros(2, device=device), torch.zeros(2)
        assert (there[here.long()] + here.sum() + here.to(device)).cpu().numpy().tolist() == here.tolist()
        with pytest.raises((RuntimeError, TypeError), match="simulated GPU"):
            mistake(there, here)


@pytest.mark.parametrize("epoch", [0, 1])
@pytest.mark.parametrize("method", method_names())
def test_losses_and_gradients_equal_the_cpus(card, method, epoch):
    on_card, on_cpu = (synthetic.trainer(device, dropout=False, method=method) for device in (card, "cpu"))
    assert_close(
        synthetic.terms_and_gradients(on_card, epoch),
        synthetic.terms_and_gradients(on_cpu, epoch),
        rtol=1e-3,
        atol=1e-4,
    )


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=needs_cuda)])
@pytest.mark.parametrize(("method", "stream"), [("conesep", True), ("small_loss", False)])
def test_a_short_run_learns(card, method, precision, stream):
    trainer = synthetic.trainer(card, stream, method=method, precision=precision).fit()
    assert synthetic.score(trainer) > synthetic.LEARNED
    assert trainer.judge().fidelity.isfinite().all()


@pytest.mark.parametrize("table", [TRIPLETS, PAIRS], ids=["triplets", "pairs"])
def test_every_method_gives_a_row_of_the_grid(card, prepared, table):
    experiment = prepared(*table, device="auto", epochs=3, warmup_epochs=1).replace(sigma=0.5, holdout=0.25)
    for method in (name for name in method_names() if experiment.dataset.task in method_class(name).tasks):
        assert Bench(experiment).measure(Trial("", experiment.config.replace(method=method)))["score"] > 0


@pytest.mark.parametrize("table", [TRIPLETS, PAIRS], ids=["triplets", "pairs"])
def test_a_table_is_audited_reviewed_cleaned_and_compared(card, prepared, table, tmp_path):
    experiment = prepared(*table, device="auto", epochs=2, warmup_epochs=1)
    assert experiment.features.device.type == card.type and len(describe_table(experiment))
    result = audit(experiment, folds=2)
    assert result.doubt.device.type == "cpu" and result.doubt.isfinite().all()
    review = Review(experiment)
    assert len(write_audit(experiment, result, review)) == len(table[0]) and ReviewWidget(result, review).cards
    review.decide({2: "drop"})
    assert "infonce" in compare(experiment, write_cleaned(review, tmp_path / "cleaned.csv"), 2).table.index


def test_vectors_on_the_gpu_are_audited_and_give_the_cpus_loss(card):
    vectors = torch.randn(3, 200, 8, generator=torch.Generator().manual_seed(0))
    assert len(find_wrong(*vectors[:2].to(card))) == 200
    loss = ConeSepLoss(omega=0.0)
    assert_close(loss(*vectors.to(card)).cpu(), loss(*vectors), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("table", [TRIPLETS, PAIRS], ids=["triplets", "pairs"])
def test_search_finds_what_it_finds_on_the_cpu(card, prepared, table, tmp_path):
    trained = train(prepared(*table, device="auto", precision="fp32"))
    assert trained.metrics["device"] != "the CPU"
    gallery = [tmp_path / f"{number}.png" for number in range(1, 20)]
    reference = tmp_path / "0.png" if table is TRIPLETS else None
    on_card, on_cpu = (
        load_run(trained.path, device).index(gallery).search(reference, "red 1", 5) for device in ("auto", "cpu")
    )
    assert [match.similarity for match in on_card] == pytest.approx([match.similarity for match in on_cpu], abs=1e-3)
    if table is PAIRS:
        assert len(trained.search_texts(gallery[0], ["red 0", "red 7"])) == 2


@pytest.mark.slow
def test_the_qformer_is_encoded_trained_and_searched(card, tmp_path):
    root, backbone = write_shoes(tmp_path / "data"), write_tiny_blip2(tmp_path / "blip2")
    run = train(
        prepare(Config(dataset="shoes", data_root=root, backbone=backbone, batch_size=6, epochs=2, warmup_epochs=1))
    )
    assert run.composer.prompt.device.type == card.type and run.history[-1]["losses"]["unlearning"] > 0
    assert len(run.search(next(root.rglob("*.jpg")), "is red", root, top=2)) == 2


@needs_cuda
@pytest.mark.parametrize("stream", [False, True])
def test_a_step_never_waits_for_the_card(card, stream):
    trainer = synthetic.trainer(card, stream, precision="bf16", warmup_epochs=0)
    trainer.train_epoch()
    trainer.model.train()
    torch.cuda.set_sync_debug_mode("error")
    try:
        terms = trainer.step(trainer.data.batch(torch.arange(32)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert terms["unlearning"].is_cuda


@needs_cuda
@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_the_papers_batch_fits_24_gb(card, precision, monkeypatch):
    monkeypatch.setattr(qformer, "free_memory", lambda device: 23e9 - torch.cuda.memory_allocated())
    trainer = qformer_trainer(card, batch_size=128, precision=precision)
    torch.cuda.reset_peak_memory_stats()
    assert trainer.train_epoch()["unlearning"] > 0
    assert torch.cuda.max_memory_allocated() < 21e9  # the rest is for the allocator and CUDA itself
