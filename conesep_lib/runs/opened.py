"""Goes once nothing imports it."""

from conesep_lib.runs import Run  # noqa: F401
