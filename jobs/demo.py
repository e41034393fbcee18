"""`demo`: from simulated logs to a decision and a front page, by the commands that a user types."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from bigfair.core.console import say
from bigfair.core.errors import GateError
from bigfair.core.spark import require_java
from bigfair.store import Dataset
from bigfair.store.location import local_folder

USERS = 3_000
ARTICLES = 1_500
STORIES = 5

_EXAMPLE_SITE = Path(__file__).resolve().parents[1] / "examples/site/backend.py"


def run_demo(out: str, run_command: Callable[[list[str]], object]) -> None:
    local_folder(out, "the demo's output")
    require_java()
    # Its one Spark job ends before Java's optimizing compiler would pay for itself.
    os.environ.setdefault("SPARK_SUBMIT_OPTS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
    names = ("logs", "dataset", "plain", "mended", "report", "model")
    logs, dataset, plain, mended, report, model = (str(Path(out) / name) for name in names)

    def run(*arguments: object) -> object:
        words = list(map(str, arguments))
        say(f"\n$ bigfair {shlex.join(words)}")
        return run_command(words)

    say("This demo runs on SIMULATED logs. It shows the pipeline, and is no evidence on a remedy.")
    say("Repeat the commands marked $ on your own logs.")
    run("simulate", "--out", logs, "--users", USERS, "--articles", ARTICLES)
    run("etl", "mind", "--train", f"{logs}/train", "--test", f"{logs}/dev", "--out", dataset)
    laptop = ["--preset", "laptop", "--epochs", 1]
    run("train", dataset, "--out", plain, *laptop, "--drop-ratio", 0)
    run("train", dataset, "--out", mended, *laptop, "--ranker")
    run("score", plain, "--front-page")
    run("score", mended, "--front-page")
    gates = ["--max-auc-drop", 0.005, "--min-cold-auc", 0.6, "--min-front-page-gain", 0]
    try:
        decision = run("evaluate", plain, mended, *gates, "--out", report)
    except GateError as hold:
        decision = hold.result
        say("A scheduled job would stop at this hold. The demo goes on, to show the rest.")
    run("export", mended, "--out", model)

    clicks = _clicks_of_a_cold_reader(Dataset.open(dataset))
    say("\nA cold reader has clicked these stories:")
    for news_id, title in clicks.items():
        say(f"  {news_id}  {title}")
    run("recommend", model, "--history", ",".join(clicks), "--top", STORIES)

    # `make demo` runs it from an environment that is not on the PATH.
    program = "bigfair" if shutil.which("bigfair") else Path(sys.executable).with_name("bigfair")
    question = shlex.quote(json.dumps({"history": list(clicks), "top": STORIES}))
    say(f"\n{decision!r}")
    say(f"The reasons are in {Path(report) / 'report.html'}")
    say(
        "\nTo get that reader's front page over HTTP, start the service, and call it from another terminal:"
    )
    say(f"  {shlex.join([str(program), 'serve', model, '--remember'])}")
    say(f"  curl localhost:8000/recommend -H 'Content-Type: application/json' -d {question}")
    say("To try it as a reader, start the example site there too, and open http://127.0.0.1:8080:")
    say(f"  {shlex.join([sys.executable, str(_EXAMPLE_SITE)])}")
    say("The editors' page is http://127.0.0.1:8000.")


def _clicks_of_a_cold_reader(dataset: Dataset) -> dict[str, str]:
    """The first test reader with the longest history that still counts as cold."""
    impressions = dataset.impressions("test").to_table(columns=["history", "cold"]).to_pylist()
    history = max((each["history"] for each in impressions if each["cold"]), key=len)
    news = dataset.read_news(["news_id", "title"]).take(history).to_pydict()
    return dict(zip(news["news_id"], news["title"], strict=True))
