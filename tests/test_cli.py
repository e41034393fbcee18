import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

from bigfair.core.console import print_table
from support import ROOT, bigfair, finish, mind_folder, start, without_connect


def test_help_imports_no_heavy_library():
    imports = finish(start(sys.executable, "-X", "importtime", ROOT / "cli.py", "--help")).err
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"torch", "pyspark", "pyarrow", "numpy", "pydantic", "transformers"}


def test_the_launchers_flag_is_accepted_before_the_command(dataset):
    assert bigfair("--local_rank=0", "stats", dataset, "--json").json()["news"] == 600


@without_connect
def test_a_missing_java_says_what_to_install(tmp_path):
    outcome = finish(start("bigfair", "demo", "--out", tmp_path, JAVA_HOME=str(tmp_path)), status=2)
    assert "openjdk-17" in outcome.err
    assert "Traceback" not in outcome.err


def test_an_unreachable_model_says_what_to_do(tmp_path):
    logs = mind_folder(tmp_path / "logs")
    command = ["bigfair", "etl", "mind", "--train", logs, "--test", logs, "--out", tmp_path / "out"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    outcome = finish(start(*command, **offline), status=2)
    assert "hf download google-bert/bert-base-uncased" in outcome.err
    assert not (tmp_path / "out").exists()


def test_a_hub_mirrors_bare_404_means_that_the_file_is_absent(tmp_path):
    empty = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ask = "from bigfair.core.tokenizer import *; print(pretrained_file('a/b', 'tokenizer.json'))"
    with HTTPServer(("127.0.0.1", 0), empty) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}", "HF_HUB_OFFLINE": "0"}
        job = start(sys.executable, "-c", ask, HF_HOME=str(tmp_path), NO_PROXY="127.0.0.1", **hub)
        assert finish(job).out == "None\n"
        mirror.shutdown()


def test_a_tables_header_breaks_lines_but_a_users_text_in_it_does_not(capsys):
    print_table("Title", ["Median\nage"], [["two\nlines"]])
    assert capsys.readouterr().out.split()[1:3] == ["Median", "age"]
    print_table("Title", ["Value"], [["two\nlines"]])
    assert "two\\nlines" in capsys.readouterr().out
