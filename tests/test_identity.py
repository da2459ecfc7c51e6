"""What makes a stored run or row stale, found by editing a copy of the library and asking a new process."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial

import pytest
from lesson_tools import ROOT

from conesep_lib import Config
from conesep_lib._support.sources import hash_files
from conesep_lib.composers.combiner import Combiner
from conesep_lib.methods import chosen_method
from conesep_lib.runs.identity import code_of

ASK = """
import importlib, json, pathlib, sys
import torch, pandas, pydantic

def identities():
    for name in [name for name in sys.modules if name.startswith("conesep_lib")]:
        del sys.modules[name]
    importlib.invalidate_caches()
    from conesep_lib import Config
    from conesep_lib.backbones.base import Backbone
    from conesep_lib.composers.combiner import Combiner
    from conesep_lib.methods import method_class
    from conesep_lib.runs.identity import code_of
    codes = {name: code_of(Config(), Combiner, method_class(name)) for name in ("conesep", "infonce", "tme")}
    return codes | {"cache": Backbone("small", 64).key()}

before, stale = identities(), []
for file, old, new in json.loads(sys.argv[1]):
    path = pathlib.Path("conesep_lib", file)
    source = path.read_text("utf-8") if path.exists() else ""
    assert old in source, (file, old)
    path.write_text(source.replace(old, new), "utf-8")
    stale.append(" ".join(name for name, code in identities().items() if code != before[name]))
    path.write_text(source, "utf-8")
print(json.dumps(stale))
"""
ALL = "conesep infonce tme"
EDITS = {
    ("btu.py", "ITERATIONS = 20", "ITERATIONS = 1"): ALL,
    ("noise.py", "rows.roll(1)", "rows.roll(2)"): ALL,
    ("training.py", "RISING_SHARE = 0.3", "RISING_SHARE = 0.4"): ALL,
    ("composers/combiner.py", "DROPOUT = 0.25", "DROPOUT = 0.5"): ALL,
    ("methods/base.py", "STEADY_SAMPLES = 128", "STEADY_SAMPLES = 64"): ALL,
    ("runs/identity.py", "RESULTS_VERSION = ", "RESULTS_VERSION = 1 + "): ALL,
    ("methods/small_loss.py", "reg_covar=5e-4", "reg_covar=1e-4"): "tme",
    ("methods/infonce.py", "class InfoNCE", "UNUSED = 1\nclass InfoNCE"): "infonce tme",  # small_loss.py imports it
    ("backbones/families.py", 'Family("small",', 'Family("small", 2,'): "cache",
    ("btu.py", "def soft_labels(", "# A comment.\n\ndef soft_labels(  "): "",
    ("training.py", "The one training loop", "The loop"): "",
    ("config.py", '"tme": ', '"smoothed": "smoothed:Smoothed", "tme": '): "",
    ("composers/__init__.py", '"aligned": ', '"mine": "mine:Mine", "aligned": '): "",
    ("composers/qformer.py", "-1e4", "-1e3"): "",
}


@pytest.mark.slow
def test_an_edit_makes_stale_just_what_uses_it(tmp_path):
    shutil.copytree(ROOT / "conesep_lib", tmp_path / "conesep_lib", ignore=shutil.ignore_patterns("__pycache__"))
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    (tmp_path / "ask.py").write_text("import torch, pandas, pydantic, sys; sys.dont_write_bytecode = True" + ASK)
    done = subprocess.run(
        [sys.executable, "ask.py", json.dumps(list(EDITS))],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert dict(zip(EDITS, json.loads(done.stdout), strict=True)) == EDITS


MINE = """
import pandas as pd
import torch
from torch.distributions import Beta
from conesep_lib import Method
import helper

PRIOR, KIND, WEIGHTS = Beta(2, 2), torch.float32, pd.Series([1, 2])
GENERATOR, SEEN = torch.Generator().manual_seed(1), []

class Mine(Method):
    _scale = 3

    def forward(self, x, names=("", "a")):
        from tools import late
        SEEN.append(x)
        return helper.shift(x), late.SIZE, [f"{x!r:>4} {y}" for y in "ab"]
"""
FILES = {
    "mine.py": MINE,
    "helper.py": "from tools.deep import STEP\ndef shift(x):\n    return x + STEP\n",
    "tools/__init__.py": "",
    "tools/deep.py": "STEP = 1",
    "tools/late.py": "SIZE = 5",
    "unused.py": "UNUSED = 1",
}


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("mine", "helper", "tools", "tools.deep", "tools.late"):
        sys.modules.pop(name, None)


def write(folder, old="", new=""):
    assert old in "".join(FILES.values())
    (folder / "tools").mkdir(parents=True, exist_ok=True)
    for name, source in FILES.items():
        (folder / name).write_text(source.replace(old, new))
    return f"{folder / 'mine.py'}:Mine"


def code(**settings):
    config = Config(**settings)
    return code_of(config, Combiner, chosen_method(config))


def answer(method):
    return chosen_method(Config(method=method)).forward(None, 0)[:2]


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("Beta(2, 2)", "Beta(9, 2)", True),
        ("float32", "float16", True),
        ("[1, 2]", "[1, 3]", True),
        ("seed(1)", "seed(2)", True),
        ("_scale = 3", "_scale = 4", True),
        ('("", "a")', '("a",)', True),
        ("STEP = 1", "STEP = 2", True),
        ("SIZE = 5", "SIZE = 6", True),
        ("UNUSED = 1", "UNUSED = 2", False),
        ("class Mine(Method):", '# Mine.\nclass Mine(Method):\n    """Mine."""', False),
    ],
)
def test_a_users_file_counts_with_the_files_beside_it_that_it_imports(old, new, counts, tmp_path, capsys):
    before = code(method=write(tmp_path))
    assert (code(method=write(tmp_path, old, new)) != before) == counts
    assert code(method=write(tmp_path)) == before and not capsys.readouterr().err


def test_neither_running_it_nor_moving_it_counts(tmp_path):
    before = code(method=(method := write(tmp_path / "here")))
    answer(method)
    assert code(method=method) == before == code(method=write(tmp_path / "there"))


def test_each_folder_uses_its_own_helpers_as_they_are_now(tmp_path):
    first, second = write(tmp_path / "first"), write(tmp_path / "second", "= 5", "= 6")
    assert [answer(method) for method in (first, second, first)] == [(1, 5), (1, 6), (1, 5)]
    assert answer(write(tmp_path / "second", "STEP = 1", "STEP = 2")) == (2, 5) and answer(first) == (1, 5)


def test_a_package_that_pip_put_beside_it_does_not_count(tmp_path):
    (tmp_path / "tools-1.0.dist-info").mkdir()
    assert code(method=write(tmp_path)) == code(method=write(tmp_path, "STEP = 1", "STEP = 2"))


def test_a_file_edited_after_its_import_passes_for_neither_version(tmp_path, capsys, monkeypatch):
    write(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    module = importlib.import_module("mine")
    before = code(method=module.Mine)
    time.sleep(0.02)  # a file's time is coarser than the clock's
    write(tmp_path, "class Mine", "# A comment.\nclass Mine")
    assert code(method=module.Mine) == before and not capsys.readouterr().err
    write(tmp_path, "Beta(2, 2)", "Beta(9, 2)")
    between = code(method=module.Mine)
    assert "mine.py has been edited" in capsys.readouterr().err
    assert len({before, between, code(method=importlib.reload(module).Mine)}) == 3


def test_noises_that_share_a_file_are_told_apart():
    def shifted(triplets, sigma, generator, by):
        return triplets.roll(by, 0)

    def shift(by):
        return lambda triplets, sigma, generator: triplets.roll(by, 0)

    noises = [
        *(partial(shifted, by=by) for by in (1, 2)),
        *(shift(by) for by in (1, 2)),
        lambda triplets, sigma, generator: triplets,
        lambda triplets, sigma, generator: triplets.flip(0),
    ]
    assert len({code(noise=noise) for noise in noises}) == 6 and code(noise=shift(1)) == code(noise=noises[2])


def test_code_whose_source_is_lost_is_never_taken_for_an_earlier_run(capsys):
    first, second = (eval("lambda triplets, sigma, generator: triplets", {}) for _ in range(2))
    assert code(noise=first) == code(noise=first) != code(noise=second)
    assert "cannot be read" in capsys.readouterr().err


def test_a_hash_is_the_same_under_every_python(tmp_path):
    write(tmp_path)
    assert hash_files({"": tmp_path / "mine.py"}) == "7892a04bb759be34b73db6cd0ed31fc7"
