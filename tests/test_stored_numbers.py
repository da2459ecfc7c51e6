"""Results may change only on purpose. When one of these tests fails, the published tables must be made again."""

import json

import pytest

from benchmarks import stored_numbers
from benchmarks.stored_numbers import SPECS, combinations, differences, losses_and_gradients
from conesep_lib.composers import COMPOSERS

STORED = json.loads(stored_numbers.FILE.read_bytes())
REMEDY = "If you meant that, run python -m benchmarks.stored_numbers, and measure the published rows again."


def test_every_method_and_composer_has_stored_numbers():
    assert {spec["kind"] for spec in SPECS.values()} == COMPOSERS.keys(), "Add the new composer to SPECS."
    assert combinations().keys() <= STORED.keys(), "Run python -m benchmarks.stored_numbers."


@pytest.mark.parametrize("composer", [pytest.param(n, marks=[pytest.mark.slow] * (n == "QFormer")) for n in SPECS])
def test_every_method_gives_its_stored_losses_and_gradients(composer):
    for name, pair in combinations().items():
        if name.endswith(composer):
            found = losses_and_gradients(*pair)
            assert found.keys() == STORED[name].keys(), f"{name} has other terms. {REMEDY}"
            assert differences(STORED[name], found) == [], f"{name} has changed. {REMEDY}"


def test_the_rest_of_the_library_gives_its_stored_numbers():
    changes = differences(STORED["results"], stored_numbers.results())
    assert changes == [], f"{REMEDY} If the edit lies outside the training source, raise RESULTS_VERSION too."


def test_the_command_rewrites_only_the_numbers_that_changed(tmp_path, monkeypatch, capsys):
    file = tmp_path / "numbers.json"
    file.write_text(json.dumps({"results": {"score": 1.0}, "Moved": {"loss": 1.0}, "Gone": {"loss": 1.0}}))
    monkeypatch.setattr(stored_numbers, "FILE", file)
    monkeypatch.setattr(stored_numbers, "results", lambda: {"score": 1.0001})
    monkeypatch.setattr(stored_numbers, "combinations", lambda: {"Moved": (), "New": ()})
    monkeypatch.setattr(stored_numbers, "losses_and_gradients", lambda: {"loss": 2.0})
    monkeypatch.setattr(stored_numbers.torch, "set_num_threads", lambda count: None)
    stored_numbers.main()
    assert json.loads(file.read_text()) == {"results": {"score": 1.0}, "Moved": {"loss": 2.0}, "New": {"loss": 2.0}}
    assert capsys.readouterr().out == "Moved: loss: 2.0, was 1.0\nNew: new\n"
