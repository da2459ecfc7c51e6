"""Real processes that are killed, interrupted, starved of disk or started together."""

import os
import resource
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
def unbroken(tmp_path_factory):
    prepare(Config(**kills.SHORT_RUN))  # fills the cache
    folder = tmp_path_factory.mktemp("unbroken")
    kills.start(kills.train_short, folder).join()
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
def test_a_killed_run_ends_with_the_numbers_of_an_unbroken_one(method, tmp_path, unbroken):
    assert kills.survived_kills(2, tmp_path, method) == (2, 2)


def test_an_interrupt_leaves_a_usable_model(tmp_path, unbroken):
    process = start_and_reach_epoch_one(tmp_path)
    os.kill(process.pid, signal.SIGINT)
    process.join()
    run = load_run(tmp_path, "cpu")
    assert not run.finished and run.history
    assert prepare(run.config).evaluate(run.composer).score == pytest.approx(run.history[-1]["score"], abs=0.2)
    finish(tmp_path)
    assert load_run(tmp_path).metrics["resumed_from_epoch"] == len(run.history)
    assert kills.same_results(unbroken, tmp_path)


def test_two_processes_cannot_write_one_folder(tmp_path, unbroken):
    process = start_and_reach_epoch_one(tmp_path)
    os.kill(process.pid, signal.SIGSTOP)
    try:
        with pytest.raises(ConeSepError, match="another process is writing"):
            kills.train_short(tmp_path)
    finally:
        os.kill(process.pid, signal.SIGCONT)
    process.join()
    assert kills.same_results(unbroken, tmp_path)


def train_without_room(folder, report):
    experiment = prepare(Config(**kills.SHORT_RUN, run_dir=folder))
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))  # a write past this fails, as on a full disk
    try:
        train(experiment)
    except ConeSepError as error:
        report.write_text(str(error))


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, unbroken):
    folder = tmp_path / "run"
    process = start_and_reach_epoch_one(folder)
    process.kill()
    process.join()
    checkpoint = (folder / "checkpoint.safetensors").read_bytes()
    kills.start(train_without_room, folder, tmp_path / "error").join()
    assert "checkpoint.safetensors" in (message := (tmp_path / "error").read_text()) and "Free some disk" in message
    assert (folder / "checkpoint.safetensors").read_bytes() == checkpoint
    assert [path.name for path in folder.glob(".*") if path.name != ".lock"] == []
    finish(folder)
    assert kills.same_results(unbroken, folder)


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
