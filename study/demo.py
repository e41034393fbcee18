"""`demo`: every stage on simulated logs, through the commands that a user would type."""

import shlex
from collections.abc import Callable
from pathlib import Path

from bigfair.core.console import note
from bigfair.core.spark import require_java

USERS = 3_000


def demo_commands(out: Path) -> list[list[str]]:
    logs, dataset, plain, fair = (
        str(out / name) for name in ("logs", "dataset", "plain", "bigfair")
    )
    return [
        ["simulate", "--out", logs, "--users", str(USERS)],
        ["etl", "mind", "--train", f"{logs}/train", "--test", f"{logs}/dev", "--out", dataset],
        [
            "train",
            dataset,
            "--out",
            plain,
            "--preset",
            "laptop",
            "--epochs",
            "1",
            "--drop-ratio",
            "0",
        ],
        ["train", dataset, "--out", fair, "--preset", "laptop", "--epochs", "1"],
        ["score", plain],
        ["score", fair],
        ["evaluate", plain, fair],
    ]


def run_demo(out: Path, run_command: Callable[[list[str]], object]) -> None:
    require_java()
    print("This demo runs on SIMULATED logs. It shows the pipeline, and is no evidence on BigFair.")
    for arguments in demo_commands(out):
        print(f"\n$ bigfair {shlex.join(arguments)}", flush=True)
        run_command(arguments)
    note("The data above is simulated. Repeat the commands marked $ on your own logs.")
