"""Two CPU processes on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import synthetic
from test_own_composer import NETWORK
from tiny_datasets import write_embeddings

from conesep_lib import Config, distributed, load_run, prepare, train
from conesep_lib.methods.baselines import Robust

pytestmark = pytest.mark.slow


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


def test_the_gradients_equal_one_processs_and_a_new_run_is_trained_once(tmp_path):
    write_embeddings(tmp_path / "own.npz")
    output = torchrun(Path(__file__).with_name("distributed_worker.py"), tmp_path)
    assert "process 0 agrees" in output and "process 1 agrees" in output and "broadcast_buffers" not in output
    assert output.count("already finished") == 1 and not (tmp_path / "run" / "superseded").exists()
    assert load_run(tmp_path / "run").metrics["score"] > synthetic.LEARNED


def test_one_process_writes_the_folder_and_a_stopped_run_of_the_users_own_code_resumes(tmp_path):
    (tmp_path / "mine.py").write_text("from conesep_lib.methods.baselines import Robust\nclass Mine(Robust): pass")
    (tmp_path / "net.py").write_text(NETWORK)
    own = {"method": f"{tmp_path / 'mine.py'}:Mine", "composer": f"{tmp_path / 'net.py'}:Added"}
    config = synthetic.on_embeddings(write_embeddings(tmp_path / "own.npz"), epochs=2, run_dir=tmp_path / "run", **own)

    def stop(record):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(prepare(config), stop)
    flags = [f"--{name}={value}" for name, value in own.items()]
    # A second writer would be stopped by the folder's lock, and would print the notice again.
    assert torchrun("-m", "conesep_lib.distributed", config.run_dir, "--device=cpu", *flags).count("Resuming") == 1
    run = load_run(config.run_dir)
    assert (run.metrics["resumed_from_epoch"], len(run.history)) == (1, 2)
    assert run.history[1]["losses"]["robust"] < run.history[0]["losses"]["robust"]


def test_a_file_of_parameters_gives_the_settings(tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text(NETWORK)
    settings = {"sigma": 0.5, "composer": f"{tmp_path / 'net.py'}:Added"}
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    monkeypatch.setattr(sys, "argv", ["distributed", str(tmp_path / "settings.json"), "--run-dir=new"])
    monkeypatch.setenv("LOCAL_RANK", "0")
    config = distributed._read_arguments()
    assert (config.identity, config.run_dir) == (Config(**settings).identity, "new")
    assert config.own("composer").load().__name__ == "Added"


def test_a_method_that_cannot_be_distributed_says_so(tmp_path, monkeypatch):
    (tmp_path / "settings.json").write_text('{"method": "robust"}')
    monkeypatch.setattr(Robust, "runs_distributed", False)
    monkeypatch.setattr(sys, "argv", ["distributed", str(tmp_path / "settings.json")])
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(SystemExit, match="'robust' cannot run on several processes"):
        distributed.main()
