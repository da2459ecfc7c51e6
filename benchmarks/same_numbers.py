"""After an edit to the hashed code that should change no result, keep stored runs and published rows current.

It rewrites conesep_lib/runs/fingerprints.json, and only if brief runs still give tests/stored_numbers.json and the
independent tests of the maths pass. A new method or composer is added to both files. Once RESULTS_VERSION has been
raised, both are written afresh, and no earlier run is current.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks import stored_numbers
from benchmarks.stored_numbers import SPECS, Numbers, combinations, differences, losses_and_gradients
from conesep_lib import Method
from conesep_lib.composers import composer_class
from conesep_lib.runs import identity

ROOT = Path(__file__).resolve().parents[1]
MATHS = [f"tests/test_{name}.py" for name in ("maths", "loss", "sinkhorn", "noise", "training", "baselines", "links")]
MATHS += ["tests/test_training_loop.py", "tests/test_pair_maths.py"]


def main(changed: list[str]) -> None:
    torch.set_num_threads(1)
    table, stored = identity.TABLE, json.loads(stored_numbers.FILE.read_bytes())
    if stored.pop("results version") != identity.RESULTS_VERSION:
        table, stored = {}, {}
    pairs = combinations()
    if unknown := set(changed) - {word for name in pairs for word in name.split()}:
        sys.exit(f"--changed: {', '.join(unknown)} is no built-in class of a method or a composer.")
    kept = [name for name in pairs if name in table and name in stored and not set(changed) & set(name.split())]

    found = {"results": stored_numbers.results()}
    _refuse_changes(stored, found, ["results"] if stored else [])
    for name, pair in pairs.items():
        found[name] = losses_and_gradients(*pair)
    _refuse_changes(stored, found, kept)
    tests = subprocess.run([sys.executable, "-m", "pytest", "-xq", *MATHS], cwd=ROOT, env=_one_thread())
    if tests.returncode:
        sys.exit("Refused, and nothing was written: the independent tests of the maths fail.")

    entries = {}
    for name, (method, composer) in pairs.items():
        entries[name] = _entry(method, composer, table[name] if name in kept else {})
    for composer in SPECS:  # what a user's own method starts from. It has no loss, and InfoNCE vouches for the rest.
        name = f"Method {composer}"
        entries[name] = _entry(Method, composer, table.get(name, {}) if f"InfoNCE {composer}" in kept else {})
    numbers = {name: _rounded(each) | (stored[name] if name in kept else {}) for name, each in found.items()}
    numbers["results"] = stored.get("results", numbers["results"])  # never renewed, so small changes cannot add up
    write_lines(identity.TABLE_FILE, entries)
    write_lines(stored_numbers.FILE, {"results version": identity.RESULTS_VERSION} | numbers)
    print(f"{len(kept)} pairs of a method and a composer keep their stored runs.")
    if fresh := [name for name in pairs if name not in kept]:
        print("These start afresh:", ", ".join(fresh))


def write_lines(path: Path, entries: dict[str, Any]) -> None:
    """JSON with a line for each entry, so that a diff shows which have changed."""
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


def _refuse_changes(stored: dict[str, Numbers], found: dict[str, Numbers], names: list[str]) -> None:
    if faults := [f"{name}: {each[0]}" for name in names if (each := differences(stored[name], found[name]))]:
        remedy = "raise RESULTS_VERSION" if names == ["results"] else "name the classes after --changed"
        refusal = f"Refused, and nothing was written: the stored numbers have changed. If you meant that, {remedy}."
        sys.exit("\n  ".join([refusal, *faults]))


def _entry(method: type[Method], composer: str, earlier: dict[str, str]) -> dict[str, str]:
    present = identity.built_in_hash(method, composer_class(SPECS[composer]))
    return {"hash": present, "fingerprint": present} | earlier | {"hash": present}


def _rounded(numbers: Numbers) -> Numbers:
    return {name: float(f"{value:.6g}") for name, value in numbers.items()}


def _one_thread() -> dict[str, str]:
    return os.environ | {"OMP_NUM_THREADS": "1"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.same_numbers", description=__doc__)
    parser.add_argument("revisions", nargs="*", help="accepted and not needed: the stored numbers take their place")
    parser.add_argument("--changed", nargs="+", default=[], metavar="CLASS", help="whose numbers you meant to change")
    main(parser.parse_args().changed)
