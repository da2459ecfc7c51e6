"""Our scores on UCM-Captions, set beside those that others have published."""

import pandas as pd

from conesep_course.studies.published import published
from conesep_lib.studies.tables import noise_name, rows, summary

METHODS = ["infonce", "robust", "ncr", "conesep", "conesep_plus"]
BACKBONES = {"siglip": "SigLIP", "small": "small"}
# Mean recall, from table 2 of RemoteCLIP (Liu et al., arXiv 2306.11029). We did not run these models.
THEIRS = {"RemoteCLIP ViT-B-32": 56.36, "AMFMN": 46.08, "SCAN": 43.43, "VSE++": 36.93}


def ucm_table() -> pd.DataFrame:
    """Give the mean recall on the test split, with a row for each model and a column for each noise."""
    runs = rows(published("pairs/main", None), dataset="karpathy")
    parts = {
        f"ours, {name}": summary(rows(runs, backbone=backbone)).loc[METHODS] for backbone, name in BACKBONES.items()
    }
    parts["its authors"] = pd.DataFrame({noise_name("mixed", 0): THEIRS}).map("{:.2f}".format)
    return pd.concat(parts, names=["source", "model"]).fillna("").swaplevel().reset_index()
