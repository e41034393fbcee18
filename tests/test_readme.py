"""Every command of the README, in its order, with the real backbone that they name."""

import re
import shlex
import shutil

import pytest

from live_service import Service
from support import ROOT, finish, start

pytestmark = pytest.mark.slow


def test_the_demo_and_then_every_command_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "study", "study", ignore=shutil.ignore_patterns("*.py", "__*"))
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    commands = [line for block in blocks for line in block.splitlines()]
    assert len(commands) >= 9

    def assert_serves(model, question):
        with Service(model) as service:
            assert service.ready().call("POST", "/recommend", question)["recommendations"]

    told = finish(start("bigfair", "demo"), timeout=1_800).out
    print(told)
    *_, serve, curl = map(shlex.split, told.splitlines()[-2:])
    assert_serves(serve[-1], curl[-1].encode())
    for words in map(shlex.split, commands):
        if words[1] == "serve":
            assert_serves(words[-1], {"history": []})
        else:
            print(finish(start(*words)).out)
