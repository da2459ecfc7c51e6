"""Read a notebook's parameters, and catch the mistyped name that papermill only warns about."""

import ast
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from conesep_lib._support.devices import choose_device
from conesep_lib.config import Config, unknown_parameter
from conesep_lib.errors import ConeSepError
from conesep_lib.runs.folder import RunFolder


def read_config(namespace: Mapping[str, Any]) -> Config:
    """Return the checked settings. Call it with `globals()` in the cell that follows the parameters."""
    config = Config(**read_parameters(namespace, Config.model_fields)).with_files_read()
    choose_device(config.device)
    RunFolder.of(config).check_available(config)
    return config


def read_parameters(namespace: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return these settings. Only papermill's own cell is checked for typos, so a reader's variables are safe."""
    known = list(names)
    cells = namespace.get("In", [])
    if len(cells) > 1 and cells[-2].startswith("# Parameters\n"):
        assigned = [ast.unparse(line.targets[0]) for line in ast.parse(cells[-2]).body if isinstance(line, ast.Assign)]
        unknown = [name for name in assigned if name not in known]
        if unknown:
            raise ConeSepError("\n".join(unknown_parameter(name, known) for name in unknown))
    for name in ("data_root", "run_dir", "results_dir", "decisions"):
        given = Path(str(namespace.get(name, "") if name in known else "")).expanduser()
        if "JPY_SESSION_NAME" in os.environ and given.parts and not given.is_absolute():
            print(f"{name} is {given.absolute()}, since Jupyter starts a path from the notebook's own folder.")
    return {name: namespace[name] for name in known if name in namespace}
