"""Every guide's examples run as they are written, after the tutorial's, on a tiny backbone.

`NOT_RUN` says which cannot run here. Their arguments still go through bigfair's own parser.
"""

import ast
import re
import shlex
import shutil
from contextlib import ExitStack, chdir
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
import pytest
from typer.main import get_command

from bigfair import api, cli
from bigfair.core.command_line import options_from
from bigfair.core.options import command_of
from bigfair.serve.commands import serve
from live_service import Service
from manual import blocks_in, commands_in, lines_in
from support import ROOT, bigfair, finish, start

GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
NOT_RUN = {
    "needs a Spark cluster": r"^spark-submit |spark\.table",
    "needs GPUs": r"^(deepspeed|torchrun|sbatch|deploy/nodes\.sh) |study/paper\.toml",
    "needs outside servers": r"redis://HOST|^export BIGFAIR_TOKEN",
    "needs outside data": r"ebnerd|unilm2",
    "is another program's": r"^(pip|docker|tensorboard) ",
    "is a part of the source": r"^Signal\(",
}
# A folder of a backbone's name takes its place.
BACKBONES = [
    "google-bert/bert-base-uncased",
    "sentence-transformers/all-MiniLM-L6-v2",
    "FacebookAI/roberta-base",
    "HuggingFaceTB/SmolLM2-135M",
]
# A study gets one model and one short seed. Unfairness among 32 cold readers would be chance.
SMALLER = {
    "my.toml": lambda text: _one_seed(text.replace(', "plm-nr"', "")) + "max_steps = 4\n",
    "rivals.toml": lambda text: _one_seed(text) + "[settings]\nmax_steps = 4\n",
    "night.toml": lambda text: text + "[evaluate]\nmax_unfairness = false\n",
}
# What comes before bigfair's arguments. The Slurm script adds its own.
LAUNCHER = re.compile(r"bigfair|bigfair\.cli|(.*/)?cli\.py|deploy/hostfile")


def _one_seed(study):
    return "seeds = [0]\n" + re.sub(r"seeds = .*\n", "", study)


def is_run(example):
    return not any(re.search(pattern, example) for pattern in NOT_RUN.values())


def arguments_in(words):
    if words[:2] == ["sbatch", "deploy/train.sbatch"]:
        return ["train", words[2], "--out", *words[3:]]
    places = [place for place, word in enumerate(words) if LAUNCHER.fullmatch(word)]
    return words[places[0] + 1 :] if places and words[0] != "docker" else None


def parse(arguments):
    command, names = get_command(cli.app), []
    while hasattr(command, "commands"):
        names.append(arguments[len(names)])
        command = command.commands[names[-1]]
    call = command.make_context("bigfair", arguments[len(names) :])
    if names != ["demo"]:
        options_from(call, command_of(getattr(api, "_".join(names), serve)))


def test_every_example_in_the_manual_parses():
    pages = [page for page in ROOT.glob("docs/**/*.md") if page.name != "commands.md"]
    commands = [words for page in pages for words in commands_in(page)]
    assert sum(bool(arguments_in(words)) for words in commands) > 50
    for words in commands:
        if arguments := arguments_in(words):
            parse(arguments)
        assert all((ROOT / word).exists() for word in words if word.startswith("deploy/")), words
    for language, text in (block for page in pages for block in blocks_in(page)):
        if language == "python":
            ast.parse(text)


@pytest.mark.parametrize("wrong", ["--no-such-flag", "--drop-ratio 7", "--epochs two"])
def test_a_wrong_example_would_not_parse(wrong):
    with pytest.raises(Exception, match=r"no-such-flag|drop-ratio|integer"):
        parse(f"train DATASET --out RUN {wrong}".split())


@pytest.fixture(scope="module")
def after_the_tutorial(tmp_path_factory, backbone):
    """The place where the tutorial ran, and a copy of all that it left there."""
    place = tmp_path_factory.mktemp("guides")
    for name in BACKBONES:
        shutil.copytree(backbone, place / name)
    with chdir(place):
        for words in commands_in("docs/tutorial.md"):
            if words[0] == "bigfair" and words[1] not in ("evaluate", "serve"):
                bigfair(*words[1:])
        bigfair("train", "out/dataset", "--preset", "laptop", "--max-steps", 10, "--out", "out/old")
        bigfair("export", "out/old", "--out", "out/new-model")
        write_a_users_files()
    return place, shutil.copytree(place, tmp_path_factory.mktemp("kept") / "copy")


def write_a_users_files():
    pd.read_parquet("out/logs/news.parquet").to_csv("articles.csv", index=False)
    Path("readers.csv").write_text("user_id,history\nU1,N1 N2\nU2,N3\n")
    Path("erase.csv").write_text("user_id\nU1\nU2\n")

    events = pd.read_parquet("out/logs/events")
    places = events.groupby("impression_id").cumcount() + 1
    events.assign(position=places).to_parquet("with-positions.parquet")
    reader = events.user_id.str[1:].astype(int)
    arms = {"arm": (reader % 2).map(["old", "new"].__getitem__), "device": reader // 2 % 2}
    events.assign(**arms).to_csv("test.csv", index=False)

    bigfair("simulate", "--out", "mind", "--users", 300, "--articles", 500)
    behaviors = shutil.copytree(Path("mind/dev"), Path("mind/test")) / "behaviors.tsv"
    behaviors.write_text(re.sub(r"(N\d+)-[01]", r"\1", behaviors.read_text()))
    for size in ("small", "large"):
        for split in ("train", "dev", "test"):
            shutil.make_archive(f"MIND{size}_{split}", "zip", f"mind/{split}")


class Terminal(ExitStack):
    """It runs what a guide says. The latest service stays up, as it would in another terminal."""

    service = None

    def follow(self, language, text):
        if name := re.match(r"# (\w+\.(py|toml))\n", text):
            Path(name[1]).write_text(SMALLER.get(name[1], str)(text))
        elif language == "python" and is_run(text):
            exec(text, {})
        elif language == "sh":
            for line in filter(is_run, lines_in(text)):
                self.run(line)

    def run(self, line):
        program, *arguments = shlex.split(line)
        if program == "curl":
            self.curl(line)
        elif arguments[0] == "serve":
            self.serve(*arguments[1:])
        else:
            assert program == "bigfair", f"Run this, or say why not in NOT_RUN: {line}"
            if "log/events" in arguments and not Path("log").exists():
                self.let_readers_visit()
            bigfair(*arguments)

    def serve(self, *arguments):
        self.close()
        self.service = self.enter_context(Service(*arguments)).ready()

    def curl(self, line):
        if not self.service:
            self.serve("out/production", "--remember")
        assert line.count("localhost:8000") == 1, line
        line = line.replace("localhost:8000", self.service.url)
        answer = finish(start("bash", "-c", f"{line} --fail-with-body --noproxy '*'")).json()
        assert not answer.get("faults"), line

    def let_readers_visit(self):
        self.serve("out/production", "--remember", "--log", "log")
        for number in range(100):
            reader = {"user_id": f"reader-{number}"}
            page = self.service.call("POST", "/recommend", reader | {"top": 3})
            view = reader | {"impression_id": page["request_id"], "time": str(datetime.now(UTC))}
            events = [
                view | {"news_id": story["news_id"], "clicked": place == number % 5}
                for place, story in enumerate(page["recommendations"])
            ]
            self.service.call("POST", "/events", {"events": events})
        self.service.process.terminate()  # which writes the log
        self.service.process.wait()
        self.service = None


@pytest.mark.slow
@pytest.mark.parametrize("guide", GUIDES, ids=lambda page: page.stem)
def test_every_example_of_a_guide_runs(guide, after_the_tutorial):
    shell = [text for language, text in blocks_in(guide) if language == "sh"]
    if not any(is_run(line) for text in shell for line in lines_in(text)):
        pytest.skip("all its commands need a cluster, so they are only parsed")
    # A run names its dataset by its whole path, so each guide starts afresh in the same place.
    place, copy = after_the_tutorial
    shutil.rmtree(place)
    with chdir(shutil.copytree(copy, place)), Terminal() as terminal:
        for language, text in blocks_in(guide):
            terminal.follow(language, text)
