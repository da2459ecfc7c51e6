"""When a stored run is taken for the one that is asked for, and when it is trained again."""

import importlib
import pickle
import shutil
import sys

import pytest
import synthetic
from lesson_tools import ROOT
from tiny_datasets import write_embeddings

import conesep_lib
from benchmarks.stored_numbers import PlainNetwork
from conesep_lib import ConeSepError, Config, load_run, prepare, train
from conesep_lib.methods import chosen_method
from conesep_lib.runs import identity
from conesep_lib.runs.folder import default_run_dir
from conesep_lib.runs.identity import code_of

COUNTS = {
    **dict.fromkeys(["similarity", "noise", "gfq", "nbl", "sinkhorn", "btu", "loss", "training"], True),
    **dict.fromkeys(["methods/base", "methods/rivals", "composers/combiner", "composers/own"], True),
    **dict.fromkeys(["config", "runs/folder"], False),
}


def test_an_edit_to_the_training_source_changes_its_hash(tmp_path, monkeypatch):
    copy = shutil.copytree(ROOT / "conesep_lib", tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(conesep_lib, "__file__", str(copy / "__init__.py"))
    usual = conesep_lib.hash_training_source()
    found = {}
    for name in COUNTS:
        file = copy / f"{name}.py"
        source = file.read_bytes()
        file.write_bytes(source + b"EDITED = True\n")
        found[name] = conesep_lib.hash_training_source() != usual
        file.write_bytes(source.replace(b"\n", b"\r\n"))  # as git may check it out on Windows
    assert found == COUNTS
    assert conesep_lib.hash_training_source() == usual == conesep_lib.SOURCE_AT_IMPORT


def test_a_library_edited_after_its_import_passes_for_neither_version(monkeypatch, capsys):
    before = code_of(Config())
    monkeypatch.setattr(identity, "hash_training_source", lambda: "edited")
    between = code_of(Config())
    assert "Restart the kernel" in capsys.readouterr().err
    monkeypatch.setattr(identity, "SOURCE_AT_IMPORT", "edited")
    after = code_of(Config())
    monkeypatch.setattr(identity, "RESULTS_VERSION", identity.RESULTS_VERSION + 1)
    assert len({before, between, after, code_of(Config())}) == 4


FILES = {
    "mine.py": """
from conesep_lib import Method
import helper
from plain import sizes

class Mine(Method):
    def forward(self, x):
        return 3 * helper.shift(x), sizes.SIZE
""",
    "helper.py": "from tools.deep import STEP\ndef shift(x):\n    return x + STEP\n",
    "tools/__init__.py": "",
    "tools/deep.py": "STEP = 1",
    "plain/sizes.py": "SIZE = 5",  # a folder with no __init__.py
    "unused.py": "UNUSED = 1",
}


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("helper", "tools", "tools.deep", "plain", "plain.sizes", "unused", "variants"):
        sys.modules.pop(name, None)


def write(folder, old="", new=""):
    assert old in "".join(FILES.values())
    for name, source in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source.replace(old, new))
    return Config(method=f"{folder / 'mine.py'}:Mine")


def answer(config):
    return chosen_method(config).forward(None, 0)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [("3 *", "4 *", (4, 5)), ("STEP = 1", "STEP = 2", (6, 5)), ("= 5", "= 6", (3, 6)), ("D = 1", "D = 2", (3, 5))],
)
def test_a_users_file_counts_with_the_modules_that_it_imports(old, new, expected, tmp_path):
    before = code_of(write(tmp_path))
    edited = write(tmp_path, old, new)
    assert answer(edited) == expected
    assert (code_of(edited) == before) == (expected == (3, 5))
    assert code_of(write(tmp_path)) == before == code_of(write(tmp_path / "moved"))


def test_a_command_and_its_workers_keep_the_files_as_they_were_first_read(tmp_path):
    config = write(tmp_path)
    before = code_of(config)
    for edit in (("3 *", "4 *"), ("STEP = 1", "STEP = 2")):
        assert answer(write(tmp_path, *edit)) != (3, 5)
        for same in (config.replace(seed=1), pickle.loads(pickle.dumps(config))):  # as a worker receives it
            assert (answer(same), code_of(same)) == ((3, 5), before)


def test_modules_that_were_already_imported_count_too_and_the_process_is_left_alone(tmp_path, monkeypatch):
    write(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("helper")
    unused = importlib.import_module("unused")
    finders = list(sys.meta_path)
    assert answer(write(tmp_path, "STEP = 1", "STEP = 2")) == (6, 5)
    assert sys.modules["unused"] is unused and sys.meta_path == finders


def test_a_package_that_pip_put_beside_it_does_not_count(tmp_path):
    (tmp_path / "tools-1.0.dist-info").mkdir()
    assert code_of(write(tmp_path)) == code_of(write(tmp_path, "STEP = 1", "STEP = 2"))


def test_a_lessons_variant_counts_by_its_file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for body in ("pass", "weight = 2", "pass"):
        (tmp_path / "variants.py").write_text(f"from conesep_lib import Method\nclass Variant(Method): {body}")
        sys.modules.pop("variants", None)
        identity._hash_module.cache_clear()  # as in a new process
        found.append(code_of(Config(), importlib.import_module("variants").Variant))
    assert found[0] == found[2] != found[1]


@pytest.fixture
def experiment(tmp_path):
    return prepare(synthetic.on_embeddings(write_embeddings(tmp_path / "own.npz"), epochs=2, method="infonce"))


def stop(record):
    raise KeyboardInterrupt


def test_a_changed_factory_never_shows_an_earlier_score(experiment):
    def make(gains):
        class Scaled(PlainNetwork):
            def query(self, reference, text):
                return self.image(reference) + gains[0] * self.text(text)

        return Scaled

    gains = [3]
    network = make(gains)
    first = train(experiment.replace(composer=network))
    second = train(experiment.replace(composer=make([0])))
    gains[0] = 0  # the same object, which now does something else
    third = train(experiment.replace(composer=network))
    assert first.history != second.history == third.history
    assert first.path == second.path and not first.verdict.trust.equal(second.verdict.trust)
    assert train(experiment.replace(composer=network), on_epoch=(epochs := []).append) and len(epochs) == 2


@pytest.mark.parametrize("same_process", [True, False])
def test_an_object_resumes_only_in_its_own_process(experiment, same_process):
    with pytest.raises(KeyboardInterrupt):
        train(experiment.replace(composer=PlainNetwork), stop)
    if not same_process:
        identity._objects.clear()
    run = train(experiment.replace(composer=PlainNetwork))
    assert run.metrics["resumed_from_epoch"] == int(same_process)
    assert experiment.evaluate(load_run(run.path, composer=PlainNetwork).composer).score == run.metrics["score"]


def test_a_setting_that_either_command_chose_is_refused(experiment, tmp_path):
    usual = experiment.replace(run_dir=tmp_path / "usual")
    chosen = experiment.replace(run_dir=tmp_path / "chosen", tau=0.1)
    for first, second in ((usual, usual.replace(tau=0.1)), (chosen, usual.replace(run_dir=tmp_path / "chosen"))):
        path = train(first).path
        with pytest.raises(ConeSepError, match=r"other settings \(tau"):
            train(second)
        assert not (path / "superseded").exists()


def test_a_table_keeps_its_folder_when_its_size_changes_the_defaults(tmp_path, capsys):
    config = Config(dataset="embeddings", data_root=write_embeddings(tmp_path / "own.npz"), method="infonce")
    for rows in (3, 384, 10**5):
        assert default_run_dir(config.for_rows(rows)) == default_run_dir(config)
    assert default_run_dir(config.replace(batch_size=128)) != default_run_dir(config)
    write_embeddings(tmp_path / "own.npz", train=lambda rows: rows[:12])
    first = train(prepare(config.replace(epochs=1)))
    write_embeddings(tmp_path / "own.npz", train=lambda rows: rows[:40])
    second = train(prepare(config.replace(epochs=1)))
    assert first.path == second.path and "other defaults (batch_size" in capsys.readouterr().err
