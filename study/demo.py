"""`demo`: from simulated logs to a report, through the commands that a user would type."""

import shlex
from collections.abc import Callable
from pathlib import Path

from bigfair.core.console import say
from bigfair.core.spark import require_java
from bigfair.store.location import local_folder

USERS, ARTICLES = 3_000, 1_500


def demo_commands(out: Path) -> list[list[str]]:
    names = ("logs", "dataset", "plain", "bigfair", "report")
    logs, dataset, plain, fair, report = (str(out / name) for name in names)
    laptop = ["--preset", "laptop", "--epochs", "1"]
    return [
        ["simulate", "--out", logs, "--users", str(USERS), "--articles", str(ARTICLES)],
        ["etl", "mind", "--train", f"{logs}/train", "--test", f"{logs}/dev", "--out", dataset],
        ["train", dataset, "--out", plain, *laptop, "--drop-ratio", "0"],
        ["train", dataset, "--out", fair, *laptop],
        ["score", plain],
        ["score", fair],
        ["evaluate", plain, fair, "--out", report],
    ]


def run_demo(out: str, run_command: Callable[[list[str]], object]) -> None:
    local_folder(out, "the demo's output")
    require_java()
    say("This demo runs on SIMULATED logs. It shows the pipeline, and is no evidence on BigFair.")
    say("Repeat the commands marked $ on your own logs.")
    for arguments in demo_commands(Path(out)):
        say(f"\n$ bigfair {shlex.join(arguments)}")
        run_command(arguments)
