"""What only the lessons use: plots, widgets, the checks of exercises, the report and lesson 05's experiments."""

import os

# `make test` sets this. A lesson's assertions describe its default constants, so they must not stop a reader who
# changes one.
UNDER_TEST = bool(os.environ.get("CONESEP_STRICT"))
