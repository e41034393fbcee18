"""Tables 1 and 2 of "Are Big Recommendation Models Fair to Cold Users?", for MIND."""

from collections.abc import Mapping
from typing import Any

TABLE_1 = {
    "Users": "1,000,000",
    "News": "161,013",
    "Impressions": "2,232,748",
    "Clicks": "3,383,656",
    "Tokens per title": "13.64",
    "Mean history length": "36.72",
    "Cold share": "11.08%",
}

# Overall, heavy and cold AUC when best for all users, the same when best for cold, and unfairness.
_TABLE_2 = {
    "naml": (67.89, 68.53, 62.75, 67.86, 68.49, 62.78, 0.03),
    "lstur": (68.45, 69.12, 63.10, 68.42, 69.08, 63.16, 0.06),
    "nrms": (68.94, 69.64, 63.29, 68.89, 69.58, 63.34, 0.05),
    "bert-base-uncased": (69.55, 70.21, 64.28, 69.38, 69.97, 64.63, 0.35),
    "roberta-base": (69.58, 70.23, 64.37, 69.42, 70.00, 64.74, 0.37),
    "unilm": (70.57, 71.23, 65.32, 70.37, 70.96, 65.64, 0.32),
}


def published_row(settings: Mapping[str, Any]) -> tuple[float, ...] | None:
    """The paper's Table 2 is without BigFair."""
    if settings["drop_ratio"]:
        return None
    if settings["model"] != "plm-nr":
        return _TABLE_2.get(settings["model"])
    backbone = settings["backbone"].lower().rstrip("/").rpartition("/")[2]
    return _TABLE_2.get("unilm" if "unilm" in backbone else backbone)
