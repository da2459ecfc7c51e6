"""Two CPU processes on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from test_own_composer import NETWORK
from torch.testing import assert_close

from conesep_lib import Config, distributed, load_run, prepare
from conesep_lib.methods.baselines import Robust
from conesep_lib.runs import claimed_folder
from conesep_lib.runs.folder import Progress

pytestmark = pytest.mark.slow
SETTINGS = {"epochs": 2, "holdout": 0.5, "sigma": 0.5, "device": "cpu"}


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    loopback |= {"PYTHONPATH": str(Path(__file__).parents[1])}  # for benchmarks/
    command = [*launcher, f"--master-port={port}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=os.environ | loopback)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout + done.stderr


def test_the_gradients_equal_one_processs():
    output = torchrun(Path(__file__).with_name("distributed_worker.py"))
    assert "process 0 agrees" in output and "process 1 agrees" in output and "broadcast_buffers" not in output


def test_one_process_writes_the_folder_and_a_stopped_run_resumes(tmp_path):
    experiment = prepare(Config(**SETTINGS, run_dir=tmp_path / "stopped"))
    trainer = experiment.trainer()
    first_epoch = {"epoch": 1, "losses": trainer.train_epoch()}
    with claimed_folder(experiment) as folder:
        folder.save_checkpoint(trainer.state(), Progress([first_epoch]))

    # A second writer would be stopped by the folder's lock, and would print the notice again.
    assert torchrun("-m", "conesep_lib.distributed", folder.path, "--device=cpu").count("Resuming") == 1
    run = load_run(folder.path)
    assert (run.metrics["resumed_from_epoch"], len(run.history)) == (1, 2)
    # The dropout differs, which moves the small intra term a good deal and the total very little.
    assert sum(run.history[1]["losses"].values()) == pytest.approx(sum(trainer.train_epoch().values()), rel=0.03)

    weights = load_file(folder.path / "weights.safetensors")
    assert "already finished" in torchrun("-m", "conesep_lib.distributed", folder.path, "--device=cpu")
    assert_close(load_file(folder.path / "weights.safetensors"), weights, rtol=0, atol=0)


def test_a_file_of_parameters_starts_a_run_of_the_users_own_method_and_network(tmp_path):
    (tmp_path / "mine.py").write_text("from conesep_lib.methods.baselines import Robust\nclass Mine(Robust): pass")
    (tmp_path / "net.py").write_text(NETWORK)
    settings = SETTINGS | {"method": f"{tmp_path / 'mine.py'}:Mine", "composer": f"{tmp_path / 'net.py'}:Added"}
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    torchrun("-m", "conesep_lib.distributed", tmp_path / "settings.json", "--device=cpu", "--run-dir", tmp_path / "new")
    run = load_run(tmp_path / "new")
    assert run.config.identity == Config(**settings).identity
    assert run.history[1]["losses"]["robust"] < run.history[0]["losses"]["robust"]


def test_a_method_that_cannot_be_distributed_says_so(tmp_path, monkeypatch):
    (tmp_path / "settings.json").write_text('{"method": "robust"}')
    monkeypatch.setattr(Robust, "runs_distributed", False)
    monkeypatch.setattr(sys, "argv", ["distributed", str(tmp_path / "settings.json")])
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(SystemExit, match="'robust' cannot run on several processes"):
        distributed.main()
