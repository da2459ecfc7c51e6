"""Goes once nothing imports it."""

from conesep_lib.runs import claimed_folder, train  # noqa: F401
