from conesep_lib.datasets.base import is_among  # noqa: F401
