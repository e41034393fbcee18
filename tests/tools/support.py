"""Small inputs and helpers that several test modules use."""

import contextlib
import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bigfair import cli
from bigfair.etl.stats import dataset_stats
from bigfair.signals.definitions import MIX_COLUMNS, MIX_INPUTS, RECENT_CLICKS
from bigfair.store import tables

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent

without_connect = pytest.mark.skipif("SPARK_REMOTE" in os.environ, reason="Connect needs no Java")

NEWS = [
    ["N1", "sports", "football", "Quarterback wins the playoff game"],
    ["N2", "food", "recipes", '"Best" pasta recipe, says the chef'],
    ["N3", "news", "politics", 'Senator says: "no new bill'],
    ["N4", "health", "fitness", "Morning workout; café after"],
    ["007", "autos", "cars", "Classic coupe"],
    ["7", "autos", "cars", "Pickup truck"],
]
BEHAVIORS = [
    ["1", "U1", "11/9/2019 6:42:51 PM", "N1 N2", "N3-1 N4-0 007-0"],
    ["2", "U2", "11/10/2019 12:05:00 AM", "", "N1-0 N2-1 7-1"],
    ["3", "U1", "11/13/2019 12:30:09 PM", "N1 N2 N3 N4 007 7", "N1-0 N4-0"],
]


def real_data(name):
    folder = ROOT.parent / "shared" / "data" / name
    if not folder.is_dir():
        pytest.skip(f"{name} is not ours to pass on, and is not in ../shared/data")
    return folder


def tsv(rows, separator="\t", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def mind_folder(folder, behaviors=BEHAVIORS, news=NEWS):
    """Each file is given as rows, as text or as bytes."""
    folder.mkdir(parents=True)
    for name, content in (("behaviors.tsv", behaviors), ("news.tsv", news)):
        content = tsv(content) if isinstance(content, list) else content
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


def bigfair(*arguments, status=0):
    """Run a command in this process, which spares each test the start of Spark and torch."""
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ending,
    ):
        cli.main([str(argument) for argument in arguments])
    outcome = Outcome(ending.value.code or 0, out.getvalue(), err.getvalue())
    assert status in (None, outcome.status), outcome.err
    return outcome


def refused(*arguments):
    """The one message of a command that refuses its input."""
    outcome = bigfair(*arguments, status=2)
    assert outcome.out == ""
    assert outcome.err.count("error: ") == 1
    return outcome.err.partition("error: ")[2]


def start(*command, **environment):
    """A real process, which inherits nothing of this one's process group."""
    inherited = {name: value for name, value in os.environ.items() if "RANK" not in name}
    inherited.pop("WORLD_SIZE", None)
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    inherited["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    # Files, since a pipe that nobody reads while a test waits would fill up and stop the process.
    out, err = (tempfile.TemporaryFile("w+") for _ in range(2))  # noqa: SIM115
    process = subprocess.Popen(
        [str(word) for word in command],
        env=inherited | loopback | environment,
        stdout=out,
        stderr=err,
        start_new_session=True,
    )
    process.outputs = out, err
    return process


def finish(process, status=0, timeout=900):
    try:
        process.wait(timeout)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    for file in process.outputs:
        file.seek(0)
    out, err = (file.read() for file in process.outputs)
    assert status is None or process.returncode == status, out[-3000:] + err[-3000:]
    return Outcome(process.returncode, out, err)


def files_below(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def config_file(path, **settings):
    path.write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items()))
    return path


def losses_of(run):
    """The metrics log without its wall-clock figures."""
    lines = (Path(run) / "metrics.jsonl").read_text().splitlines()
    timed = ("samples_per_second", "data_wait_seconds")
    return [{k: v for k, v in json.loads(line).items() if k not in timed} for line in lines]


def logged(run, name):
    return [record[name] for record in losses_of(run) if name in record]


def stored_training(folder):
    """A copy of a dataset, a backbone, settings and runs, to be used as the working directory."""
    return shutil.copytree(ROOT / "tests/stored/1-unfinished", folder / "stored")


def config_of(case, **changes):
    """A stored case's settings file, changed. None takes a setting out."""
    settings = tomllib.loads(Path(f"settings/{case}.toml").read_text()) | changes
    file = Path(f"settings/changed-{len(os.listdir('settings'))}.toml")
    return config_file(file, **{name: each for name, each in settings.items() if each is not None})


def released_command(case, out):
    return ["train", "dataset", "--config", f"settings/{case}.toml", "--out", out]


def stored_command(case, out):
    """It trains what the stored run trained.

    No new run gets the popularity mix that plm-nr's had, so that one goes on from its step 8.
    """
    if case == "plm-nr" and not Path(out).exists():
        shutil.copytree("runs/plm-nr", out)
    return released_command(case, out)


def assert_losses_as_stored(run, case, tolerance):
    for name in ("click_loss", "distillation_loss"):
        expected = logged(f"unbroken/{case}", name)
        assert expected and logged(run, name) == pytest.approx(expected, abs=tolerance, rel=0)


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)
    return result


def logged_steps(run):
    file = Path(run) / "metrics.jsonl"
    return file.read_text().count("click_loss") if file.exists() else 0


def torchrun(ranks, folder):
    """A file rendezvous, so that nothing listens beyond loopback."""
    launcher = [
        "env",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1",
        "torchrun",
        f"--nproc-per-node={ranks}",
    ]
    meeting = [f"--rdzv-endpoint={folder}/meeting-{free_port()}", "--rdzv-conf=store_type=file"]
    return [*launcher, "--rdzv-backend=c10d", *meeting, "--local-addr=127.0.0.1"]


def on_ranks(count, folder, commands):
    words = json.dumps([[str(word) for word in command] for command in commands])
    return finish(start(*torchrun(count, folder), ROOT / "tests/tools/in_turn.py", words))


def start_nodes(folder, slots, *arguments):
    """Two DeepSpeed launchers, as two machines would run them."""
    hostfile = folder / "hostfile"
    hostfile.write_text(f"127.0.0.1 slots={slots}\nlocalhost slots={slots}\n")
    meeting = ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    launcher = ["deepspeed", "--hostfile", hostfile, "--no_ssh", *meeting]
    return [
        start(*launcher, "--node_rank", node, "--module", "bigfair.cli", *arguments)
        for node in (0, 1)
    ]


def assert_same_run(run, expected, tolerance=0.0):
    """The same metrics log and checkpoints, bit for bit unless a tolerance is given."""
    from safetensors.numpy import load_file

    for ours, theirs in zip(losses_of(run), losses_of(expected), strict=True):
        # AUC jumps when the last bit reorders two candidates that share a title.
        slack = 0.01 if tolerance and "overall_auc" in theirs else tolerance
        assert ours == pytest.approx(theirs, abs=slack, rel=0), f"{ours} is not {theirs}"
    names = sorted(os.listdir(expected / "checkpoints"))
    assert names and sorted(os.listdir(run / "checkpoints")) == names
    for name in (name for name in names if name.endswith(".safetensors")):
        ours, theirs = (load_file(each / "checkpoints" / name) for each in (run, expected))
        assert ours.keys() == theirs.keys()
        for key in theirs:
            if tolerance and key.endswith("query_key_value.bias"):
                # Softmax ignores the keys' bias. Its gradient is rounding noise, which Adam follows.
                ours[key], theirs[key] = (each[key].reshape(3, -1)[::2] for each in (ours, theirs))
            if tolerance and key == "popularity.direct":
                # So it does the weight of "has details", which is alike for a sample's candidates.
                ours[key], theirs[key] = (
                    each[key][: len(MIX_INPUTS) - 1] for each in (ours, theirs)
                )
            np.testing.assert_allclose(ours[key], theirs[key], rtol=0, atol=tolerance, err_msg=key)


def impressions_of(dataset, split):
    """By impression id, with news ids in the place of indexes."""
    ids = dataset.news().to_table()["news_id"].to_pylist()
    rows = dataset.impressions(split).to_table().to_pylist()
    for row in rows:
        row |= {name: [ids[index] for index in row[name]] for name in ("history", "candidates")}
    if dataset.manifest.popularity:
        files = [tables.read_table(dataset.location, p.signals) for p in dataset.parts(split)]
        stored = [each for file in files for each in file.to_pylist()]
        for row, packed in zip(rows, stored, strict=True):
            row["recent"] = [ids[index] for index in packed.pop(RECENT_CLICKS, [])]
            named = {name: np.frombuffer(each, np.float16) for name, each in packed.items()}
            columns = [named.pop(name) for name in MIX_COLUMNS if name in named]
            by_candidate = [each.reshape(len(row["candidates"]), -1) for each in columns]
            row["signals"] = np.hstack(by_candidate).tolist()  # and the details after them
            row["counted"] = {
                name: [None if np.isnan(value) else value for value in values.tolist()]
                for name, values in named.items()
            }
    return {row["impression_id"]: row for row in rows}


def contents_of(dataset):
    """All that a dataset says, apart from how it numbers its news."""
    stats = dataset_stats(dataset) | {"version": None}
    return stats, {split: impressions_of(dataset, split) for split in ("train", "valid", "test")}


def scores_table(users, cold_skill=0.5, heavy_skill=1.0, seed=0):
    """Simulated input for `audit --scores`: two impressions of five candidates for each user."""
    rng = np.random.default_rng(seed)
    impression, place = np.divmod(np.arange(10 * users), 5)
    user = impression // 2
    history = np.where(user % 4 == 0, user % 6, 6 + user % 70)
    score = rng.normal(size=len(user)) + (place == 0) * np.where(
        history <= 5, cold_skill, heavy_skill
    )
    columns = {"impression_id": impression, "user_id": user, "score": score}
    return pd.DataFrame(columns | {"clicked": 1 * (place == 0), "history_length": history})


def generated_backbone(folder, kind, vocabulary=None, **changes):
    """A tiny model of a family, with random weights, and perhaps with another's vocab.txt."""
    import torch
    from transformers import AutoConfig, AutoModel

    words = len(vocabulary.read_text().split("\n")) if vocabulary else 60
    sizes = {"vocab_size": words, "hidden_size": 16, "intermediate_size": 24}
    sizes |= {"num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 1}
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "cls", "sep")}
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(kind, **sizes | tokens | changes)).eval()
    for parameter in model.parameters():  # so that no gain is 1 and no bias 0
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    if vocabulary:
        shutil.copy(vocabulary, folder)
    return model


def bytes_kept_by(encoder, titles):
    """For the backward pass, besides its weights."""
    import torch

    kept = {}

    def record(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        encoder(titles, None)
    for weight in encoder.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    return sum(kept.values())


def without_copies(recommender):
    """Simulated titles repeat. This removes each article that is like an earlier one."""
    kept = {}
    for news_id, title, *_ in recommender.list_news():
        words = set(re.findall(r"\w+", title.lower()))
        if all(len(words & other) < len(words | other) / 2 for other in kept.values()):
            kept[news_id] = words
    recommender.remove_news(e.news_id for e in recommender.list_news() if e.news_id not in kept)
    return list(kept)
