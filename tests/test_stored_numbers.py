"""Results may change only on purpose, since stored runs and published rows would else pass for current."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from lesson_tools import ROOT

from benchmarks import same_numbers, stored_numbers
from benchmarks.stored_numbers import SPECS, combinations, differences, losses_and_gradients
from conesep_lib import Method
from conesep_lib.composers import COMPOSERS, composer_class
from conesep_lib.runs import identity

STORED = json.loads(stored_numbers.FILE.read_bytes())
COMMAND = "run: python -m benchmarks.same_numbers"


def test_the_table_holds_todays_hash_of_every_method_and_composer():
    assert {spec["kind"] for spec in SPECS.values()} == COMPOSERS.keys(), "add the new composer to SPECS"
    every = combinations() | {f"Method {name}": (Method, name) for name in SPECS}
    present = {name: identity.built_in_hash(kind, composer_class(SPECS[on])) for name, (kind, on) in every.items()}
    assert {name: entry["hash"] for name, entry in identity.TABLE.items()} == present, COMMAND


@pytest.mark.parametrize("composer", [pytest.param(n, marks=[pytest.mark.slow] * (n == "QFormer")) for n in SPECS])
def test_every_method_gives_its_stored_losses_and_gradients(composer):
    for name, pair in combinations().items():
        if name.endswith(composer):
            found = losses_and_gradients(*pair)
            assert found.keys() == STORED[name].keys() and differences(STORED[name], found) == [], f"{name}; {COMMAND}"


def test_the_rest_of_the_library_gives_the_numbers_of_its_results_version():
    assert STORED["results version"] == identity.RESULTS_VERSION, COMMAND
    assert differences(STORED["results"], stored_numbers.results()) == [], f"raise RESULTS_VERSION, and {COMMAND}"


@pytest.fixture
def command(tmp_path, monkeypatch):
    """The command on InfoNCE and copies of its two files. It returns the new table; `tests` is how pytest ends."""
    for file in (identity.TABLE_FILE, stored_numbers.FILE):
        shutil.copy(file, tmp_path)
    monkeypatch.setattr(identity, "TABLE_FILE", tmp_path / identity.TABLE_FILE.name)
    monkeypatch.setattr(stored_numbers, "FILE", tmp_path / stored_numbers.FILE.name)
    monkeypatch.setattr(stored_numbers, "results", lambda: STORED["results"])
    monkeypatch.setattr(same_numbers, "SPECS", {"Aligned": SPECS["Aligned"]})
    monkeypatch.setattr(same_numbers, "combinations", lambda: {"InfoNCE Aligned": combinations()["InfoNCE Aligned"]})
    monkeypatch.setattr(same_numbers.torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(identity, "built_in_hash", lambda *_: "edited")

    def command(changed=(), tests=0):
        monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], tests))
        same_numbers.main(list(changed))
        return json.loads(identity.TABLE_FILE.read_bytes())["InfoNCE Aligned"]

    return command


def test_the_command_keeps_a_fingerprint_only_for_the_same_numbers(command, monkeypatch):
    assert command() == identity.TABLE["InfoNCE Aligned"] | {"hash": "edited"}
    with pytest.raises(SystemExit, match="tests of the maths fail"):
        command(tests=1)
    monkeypatch.setattr("conesep_lib.training.RISING_SHARE", 0.5)
    with pytest.raises(SystemExit, match="name the classes after --changed"):
        command()
    assert command(["InfoNCE"]) == {"hash": "edited", "fingerprint": "edited"}


def test_the_command_keeps_no_fingerprint_once_the_results_version_is_raised(command, monkeypatch):
    monkeypatch.setattr(stored_numbers, "results", lambda: STORED["results"] | {"score": 1.0})
    with pytest.raises(SystemExit, match="raise RESULTS_VERSION"):
        command()
    monkeypatch.setattr(identity, "RESULTS_VERSION", identity.RESULTS_VERSION + 1)
    assert command() == {"hash": "edited", "fingerprint": "edited"}


@pytest.mark.slow
def test_the_command_refuses_inverted_maths(tmp_path):
    for folder in ("conesep_lib", "benchmarks"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "tests").mkdir()
    shutil.copy(stored_numbers.FILE, tmp_path / "tests")
    with (tmp_path / "conesep_lib" / "gfq.py").open("a", encoding="utf-8") as file:
        file.write("\n_right = partition\ndef partition(*given, **named): return ~_right(*given, **named)\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    arguments = [sys.executable, "-m", "benchmarks.same_numbers", "HEAD"]
    done = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode and "Refused, and nothing was written" in done.stderr
    assert (tmp_path / identity.TABLE_FILE.relative_to(ROOT)).read_bytes() == identity.TABLE_FILE.read_bytes()
