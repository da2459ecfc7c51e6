"""Find the wrong rows of a user's table or vectors, correct them, and measure what that gained."""

from conesep_lib.audit.comparison import compare, train_best
from conesep_lib.audit.doubt import Audit
from conesep_lib.audit.folds import audit
from conesep_lib.audit.inputs import find_wrong, prepare_table
from conesep_lib.audit.report import by_column, write_audit
from conesep_lib.audit.review import Review, write_cleaned
from conesep_lib.audit.sheets import read_cleaned

__all__ = [
    "Audit",
    "Review",
    "audit",
    "by_column",
    "compare",
    "find_wrong",
    "prepare_table",
    "read_cleaned",
    "train_best",
    "write_audit",
    "write_cleaned",
]
