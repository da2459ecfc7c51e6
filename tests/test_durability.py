"""Real processes that are killed, interrupted, starved of disk or started together."""

import os
import resource
import shutil
import signal
import time

import pytest
import torch

from benchmarks import kills
from conesep_lib import ConeSepError, Config, load_run, prepare, train
from conesep_lib.backbones import feature_table
from conesep_lib.runs.folder import RunFolder

pytestmark = pytest.mark.slow

KEYS = [f"key{index}" for index in range(200)]


@pytest.fixture(scope="module")
def experiment():
    return prepare(Config(**kills.SHORT_RUN))  # this also fills the cache


@pytest.fixture(scope="module")
def interrupted(experiment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("interrupted")
    process = start_and_reach_epoch_one(folder)
    os.kill(process.pid, signal.SIGINT)
    process.join()
    return folder


def start_and_reach_epoch_one(folder):
    process = kills.start(kills.train_short, folder)
    kills.wait_until(lambda: (saved := RunFolder(folder).checkpoint()) and saved[1].history, process)
    return process


def finish(folder):
    process = kills.start(kills.train_short, folder)
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("method", kills.METHODS)
def test_a_killed_run_ends_with_the_numbers_of_an_unbroken_one(method, tmp_path, experiment):
    assert kills.survived_kills(2, tmp_path, method) == (2, 2)


def test_an_interrupt_leaves_a_usable_model(interrupted, experiment):
    run = load_run(interrupted, "cpu")
    assert not run.finished and run.history
    assert experiment.evaluate(run.composer).score == pytest.approx(run.history[-1]["score"], abs=0.2)


def test_two_processes_cannot_write_one_folder(tmp_path, experiment):
    process = kills.start(kills.train_short, tmp_path)
    kills.wait_until((tmp_path / "run.json").exists, process)
    os.kill(process.pid, signal.SIGSTOP)
    try:
        before = sorted(tmp_path.iterdir())
        with pytest.raises(ConeSepError, match="another process is writing"):
            train(experiment.replace(run_dir=tmp_path))
        assert sorted(tmp_path.iterdir()) == before
    finally:
        process.kill()
        process.join()


def train_without_room(folder, report):
    experiment = prepare(Config(**kills.SHORT_RUN, run_dir=folder))
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))  # a write past this fails, as on a full disk
    try:
        train(experiment)
    except ConeSepError as error:
        report.write_text(str(error))


def test_a_full_disk_leaves_the_last_checkpoint_whole_and_the_run_resumes_from_it(tmp_path, interrupted):
    folder = shutil.copytree(interrupted, tmp_path / "run")
    checkpoint = (folder / "checkpoint.safetensors").read_bytes()
    kills.start(train_without_room, folder, tmp_path / "error").join()
    assert "checkpoint.safetensors" in (message := (tmp_path / "error").read_text()) and "Free some disk" in message
    assert (folder / "checkpoint.safetensors").read_bytes() == checkpoint
    assert [path.name for path in folder.glob(".*") if path.name != ".lock"] == []
    finish(folder)
    finish(tmp_path / "unbroken")
    assert load_run(folder).metrics["resumed_from_epoch"] == len(load_run(interrupted).history)
    assert kills.same_results(tmp_path / "unbroken", folder)


def encode_slowly(folder, log, delay=0.02):
    def compute(positions):
        for batch in torch.tensor(positions).split(5):
            time.sleep(delay)
            with log.open("a") as file:
                print(*batch.tolist(), file=file)
            yield batch[:, None].float()

    feature_table.SHARD_ROWS = 10
    found = feature_table.fetch_rows(folder, KEYS, compute, "encoding")
    assert [int(shard[row]) for shard, row in found] == list(range(len(KEYS)))


def test_a_killed_encoding_resumes(tmp_path):
    folder, log = tmp_path / "cache", tmp_path / "log"
    for stored in (2, 7, 11):
        process = kills.start(encode_slowly, folder, log)
        kills.wait_until(lambda wanted=stored: len(list(folder.glob("*.safetensors"))) >= wanted, process)
        process.kill()
        process.join()
    last = kills.start(encode_slowly, folder, log, 0)
    last.join()
    assert last.exitcode == 0
    assert len(log.read_text().split()) <= len(KEYS) + 3 * 10  # a kill loses one shard at most


def test_runs_started_together_encode_each_row_once(tmp_path):
    processes = [kills.start(encode_slowly, tmp_path / "cache", tmp_path / "log") for _ in range(3)]
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(len(KEYS)))
