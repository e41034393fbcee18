"""`demo`: from simulated logs to a model to serve, through the commands that a user would type."""

import json
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from bigfair.core.console import say
from bigfair.core.errors import GateError
from bigfair.core.spark import require_java
from bigfair.store.location import local_folder

USERS = 3_000
ARTICLES = 1_500


def demo_commands(out: Path) -> list[list[str]]:
    names = ("logs", "dataset", "plain", "mended", "report", "model")
    logs, dataset, plain, mended, report, model = (str(out / name) for name in names)
    laptop = ["--preset", "laptop", "--epochs", "1"]
    gates = ["--max-auc-drop", "0.005", "--min-cold-auc", "0.6"]
    return [
        ["simulate", "--out", logs, "--users", str(USERS), "--articles", str(ARTICLES)],
        ["etl", "mind", "--train", f"{logs}/train", "--test", f"{logs}/dev", "--out", dataset],
        ["train", dataset, "--out", plain, *laptop, "--drop-ratio", "0"],
        ["train", dataset, "--out", mended, *laptop, "--ranker"],
        ["score", plain],
        ["score", mended],
        ["evaluate", plain, mended, *gates, "--out", report],
        ["export", mended, "--out", model],
        ["recommend", model, "--top", "3"],
    ]


def run_demo(out: str, run_command: Callable[[list[str]], object]) -> None:
    local_folder(out, "the demo's output")
    require_java()
    say("This demo runs on SIMULATED logs. It shows the pipeline, and is no evidence on a remedy.")
    say("Repeat the commands marked $ on your own logs.")
    for arguments in demo_commands(Path(out)):
        say(f"\n$ bigfair {shlex.join(arguments)}")
        try:
            run_command(arguments)
        except GateError:
            say("A scheduled job would stop at this hold. The demo goes on, to show the rest.")
    question = json.dumps({"history": [], "top": 3})
    say("\nThe model is ready to serve. Start it, and call it from another terminal:")
    say(f"  {shlex.join([_program(), 'serve', str(Path(out) / 'model')])}")
    say(f"  curl localhost:8000/recommend --json {shlex.quote(question)}")


def _program() -> str:
    """`make demo` runs it from an environment that is not on the PATH."""
    return "bigfair" if shutil.which("bigfair") else str(Path(sys.executable).with_name("bigfair"))
