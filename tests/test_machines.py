"""Busy machines and other hardware, as far as one CPU can show them. `make bench` has the timings."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import psutil
import pytest
import synthetic
import torch
from tiny_datasets import write_embeddings
from torch.overrides import TorchFunctionMode

from benchmarks.random_models import qformer_trainer
from conesep_lib import ConeSepError
from conesep_lib._support import devices
from conesep_lib._support.devices import device_name, explaining_memory, free_memory, uses_bf16
from conesep_lib.backbones import feature_table
from conesep_lib.composers.features import Features, TrainingSet
from conesep_lib.methods import method_names


@pytest.fixture
def three_cores(monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(devices, "AT_IMPORT", 3)
    monkeypatch.setattr(devices, "LOWERED_BEFORE", False)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def threads_in_a_step():
    trainer, seen = synthetic.trainer(batch_size=384), []
    trainer.train_epoch(lambda: seen.append(torch.get_num_threads()))
    return seen[0], torch.get_num_threads()


def test_training_takes_one_thread_unless_the_user_has_chosen(three_cores, monkeypatch):
    assert threads_in_a_step() == (1, 3)
    torch.set_num_threads(2)
    assert threads_in_a_step() == (2, 2)
    torch.set_num_threads(3)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert threads_in_a_step() == (3, 3)


def test_batches_run_on_plain_threads_and_keep_their_order(three_cores):
    with devices.one_thread() as cores:
        found = list(devices.side_by_side(lambda item: (item, torch.get_num_threads()), range(20), cores))
    assert cores == 3 and found == [(item, 1) for item in range(20)]


@pytest.fixture
def two_gpus(monkeypatch):
    """As on CUDA, each thread has its own current GPU, which starts as the first. Only the second has bf16."""
    state = threading.local()

    @contextmanager
    def on(device):
        before = torch.cuda.current_device()
        state.gpu = before if device.index is None else device.index
        yield
        state.gpu = before

    monkeypatch.setattr(torch.cuda, "device", on)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(state, "gpu", 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: setattr(state, "gpu", gpu))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: torch.cuda.current_device() == 1)


def test_the_question_about_bf16_goes_to_the_chosen_gpu(two_gpus):
    assert [uses_bf16("auto", torch.device(name)) for name in ("cuda:1", "cuda:0", "cpu")] == [True, False, False]


@pytest.mark.parametrize(("current", "name"), [(0, "cuda:1"), (1, "cuda")])
def test_the_thread_that_reads_ahead_uses_the_chosen_gpu(current, name, two_gpus, monkeypatch):
    data = synthetic.trainer("cpu", True).data
    torch.cuda.set_device(current)
    monkeypatch.setattr(Features, "device", torch.device(name))
    monkeypatch.setattr(TrainingSet, "_read", lambda self, ids: torch.cuda.current_device())
    monkeypatch.setattr(TrainingSet, "_delivered", lambda self, ids, read, keep_half: read)
    assert list(data.batches(torch.arange(4).view(2, 2))) == [1, 1]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError])
def test_running_out_of_memory_says_what_to_lower(error):
    with pytest.raises(ConeSepError, match="ran out of memory.*-p batch_size 4"), explaining_memory(8):
        raise error


class Watching(TorchFunctionMode):
    def __init__(self, check):
        super().__init__()
        self.check = check

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.check(function, kwargs or {})
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("method", method_names())
def test_only_a_copy_to_cuda_may_skip_waiting(method):
    copies, trainer = [], synthetic.trainer(method=method, warmup_epochs=0, batch_size=192)
    with Watching(lambda function, options: function == torch.Tensor.to and copies.append(options.get("non_blocking"))):
        trainer.train_epoch()
    assert copies and not any(copies)


def test_the_qformer_asks_for_no_dropout_without_gradients():
    """MPS refuses that."""
    trainer, modes = qformer_trainer(torch.device("meta"), batch_size=2), set()
    trainer.composer.qformer.encoder.layer[0].attention.output.register_forward_pre_hook(
        lambda layer, _: modes.add((layer.training, torch.is_grad_enabled()))
    )
    trainer.model.train()(trainer.data.batch(torch.arange(2)))
    assert modes == {(True, True), (False, False)} and trainer.composer.qformer.training


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_damaged_shard_is_unmapped_before_it_is_deleted(tmp_path, monkeypatch):
    """Windows refuses to delete a mapped file."""

    def fetch():
        return [
            float(rows[row].sum())
            for rows, row in feature_table.fetch_rows(tmp_path, "ab", lambda at: iter([torch.ones(2, 9)]), "")
        ]

    fetch()
    (path,) = tmp_path.glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    mapped, unlink = [], type(path).unlink

    def watched(file, **options):
        mapped.append(any(each.path == str(file) for each in psutil.Process().memory_maps()))
        unlink(file, **options)

    monkeypatch.setattr(type(path), "unlink", watched)
    assert fetch() == [9, 9] and mapped == [False]


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="it sends SIGKILL")
def test_the_grids_workers_end_with_their_parent(tmp_path):
    command = [
        sys.executable,
        "-m",
        "conesep_lib.studies",
        "main",
        "--dataset=embeddings",
        "--workers=2",
        "--device=cpu",
    ]
    command += [f"--data-root={write_embeddings(tmp_path / 'own.npz')}", f"--results-dir={tmp_path}"]
    with subprocess.Popen(command) as grid:
        while grid.poll() is None and not (tmp_path / "tuning.csv").exists():
            time.sleep(0.05)
        workers = psutil.Process(grid.pid).children()
        grid.send_signal(signal.SIGKILL)
    living = psutil.wait_procs(workers, timeout=15)[1]
    assert len(workers) >= 2 and [each for each in living if each.status() != psutil.STATUS_ZOMBIE] == []


def test_a_cuda_gpu_is_named_and_torchs_reserve_counts_as_free(monkeypatch):
    answers = {"mem_get_info": (5, 24), "memory_reserved": 10, "memory_allocated": 7, "get_device_name": "Model 9"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, answer=answer: answer)
    assert free_memory(torch.device("cuda")) == 8 and "Model 9" in device_name(torch.device("cuda"))
