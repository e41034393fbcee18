"""`doctor`: finding what would fail a job, before the job is paid for.

Each check says what it found, or raises an error with the remedy. They run side by side, each as
`python -m bigfair.jobs.doctor NAME [ARGUMENT]`, so that one which hangs can be ended.
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from typing import Annotated, Any

from bigfair.core.console import chatter_to_log, is_first_rank, say
from bigfair.core.errors import BigfairError, InputError
from bigfair.core.options import Master, OneOrMany, Option, Options, PathOrUri, command, listed
from bigfair.core.process import PYTHON, Child
from bigfair.core.uris import without_secrets
from bigfair.report.tables import Table, notebook_html

SECONDS = 55  # for each check
SECONDS_TO_MEET = 30  # for the ranks
USUAL_BACKBONE = "google-bert/bert-base-uncased"


@dataclass(frozen=True)
class CheckResult:
    check: str
    passed: bool
    message: str  # After a failure, its last line is the remedy.


@dataclass(frozen=True)
class Diagnosis:
    findings: list[CheckResult]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _repr_html_(self) -> str:
        rows = [[f.check, "ok" if f.passed else "FAILED", f.message] for f in self.findings]
        return notebook_html([], [Table("bigfair doctor", ["Check", "", "Found"], rows)])


@dataclass(frozen=True, kw_only=True)
class DoctorOptions(Options):
    backbone: Annotated[
        PathOrUri | None, Option("The one that you will train. By default BERT-base.", "NAME")
    ] = None
    storage: Annotated[OneOrMany, Option("A folder or URI to try.", "PATH", repeats=True)] = None
    master: Master = None


def _print_findings(diagnosis: Diagnosis, _: object) -> None:
    who = "" if is_first_rank() else f"rank {os.environ['RANK']} on {socket.gethostname()}: "
    for finding in diagnosis.findings:
        if is_first_rank() or not finding.passed:
            message = finding.message.replace("\n", "\n" + " " * 18)
            say(f"{'ok' if finding.passed else 'FAILED':<8}{finding.check:<10}{who}{message}")


def _print_json(diagnosis: Diagnosis, options: object) -> None:
    if is_first_rank():
        say(json.dumps(diagnosis.to_dict(), indent=1))
    else:
        _print_findings(diagnosis, options)


@command(DoctorOptions, _print_findings, _print_json)
def doctor(options: DoctorOptions) -> Diagnosis:
    """Check Java, Spark, torch, the GPU, a backbone, storage and, under a launcher, all ranks.

    Example:
        api.doctor(storage="s3://bucket/news").findings  # A failure's InputError has them as `result`.
    """
    planned = _plan(listed(options.backbone), listed(options.storage), options.master)
    with ThreadPoolExecutor(max(len(planned), 1)) as threads:
        diagnosis = Diagnosis(list(threads.map(_run, planned)))
    if failed := [each.check for each in diagnosis.findings if not each.passed]:
        raise InputError(f"these checks failed: {', '.join(failed)}.", diagnosis)
    return diagnosis


def _plan(backbone: list[str], storage: list[str], master: str | None) -> list[list[str]]:
    is_launched, planned = int(os.environ.get("WORLD_SIZE", 1)) > 1, []
    if master or (find_spec("pyspark") and not is_launched):
        if not (master or os.environ.get("SPARK_REMOTE", "")).startswith("sc://"):
            planned.append(["Java"])
        planned.append(["Spark", *listed(master)])
    if backbone or is_launched or find_spec("deepspeed"):
        planned += [["torch"], ["backbone", *(backbone or [USUAL_BACKBONE])]]
    planned += [["storage", place] for place in storage or ["."]]
    return [*planned, ["ranks"]] if is_launched else planned


def _run(check: list[str]) -> CheckResult:
    name, command = check[0], [*PYTHON, __name__, *check]
    with tempfile.TemporaryFile() as output, Child(command, output, seconds_to_stop=0) as child:
        try:
            status = child.process.wait(SECONDS)
        except subprocess.TimeoutExpired:
            _, remedy = CHECKS[name]
            return CheckResult(name, False, f"no answer in {SECONDS} seconds.\n{remedy}")
        output.seek(0)
        if outcome := re.search(rb"\[(true|false), .*", output.read()):  # among libraries' chatter
            return CheckResult(name, *json.loads(outcome[0]))
    advice = without_secrets(f"To see why, run: {' '.join(command)}")
    return CheckResult(name, False, f"it crashed, with status {status}.\n{advice}")


def java() -> str:
    from importlib.metadata import version

    from bigfair.core.spark import java_program, require_java

    require_java()
    text = subprocess.run([java_program(), "-version"], capture_output=True, text=True).stderr
    found = re.search(r'version "(?:1\.)?(\d+)', text)
    oldest = 8 if version("pyspark").startswith("3.") else 17
    if not found or int(found[1]) < oldest:
        which = f"Java {found[1]}" if found else "not a Java that runs"
        raise InputError(
            f"{java_program()} is {which}, and Spark {version('pyspark')} needs {oldest} or newer.\n"
            "Install Java 17 (`apt install openjdk-17-jre-headless`), and point JAVA_HOME to it."
        )
    return f"Java {found[1]}"


def spark(master: str | None = None) -> str:
    import pyarrow as pa

    from bigfair.core.spark import scatter, spark_session, spark_work

    schema = pa.schema({"version": pa.string()})

    def on_an_executor(_: Iterator[int]) -> list[pa.Table]:
        from bigfair.core import __version__

        return [pa.table([[__version__]], schema)]

    with spark_work():
        session = spark_session(master)
        [row] = scatter(session, [0], on_an_executor, schema).collect()
    return f"Spark {session.version} ran a task with bigfair {row['version']}"


def torch_and_gpu() -> str:
    import deepspeed
    import torch

    from bigfair.train.distributed.devices import choose_device

    device = choose_device(int(os.environ.get("LOCAL_RANK", 0)))
    libraries = f"torch {torch.__version__} and DeepSpeed {deepspeed.__version__}"
    if device.type == "cpu":
        return f"{libraries}, with no GPU: use --preset laptop"
    ones = torch.ones(256, 256, device=device, dtype=torch.float16)
    if (ones @ ones)[0, 0].item() != 256:
        raise InputError("the GPU multiplies wrongly. Use another node, and report this one.")
    free, whole = (size / 2**30 for size in torch.cuda.mem_get_info(device))
    if free < whole / 2:
        raise InputError(
            f"only {free:.0f} of the GPU's {whole:.0f} GB are free.\n"
            "See who holds them with nvidia-smi, or choose another GPU by CUDA_VISIBLE_DEVICES."
        )
    return f"{libraries}, on {torch.cuda.device_count()} × {torch.cuda.get_device_name(device)}"


def backbone(name: str) -> str:
    """A folder's weights are opened. Those on the Hub are not fetched, which would take too long."""
    from safetensors import SafetensorError, safe_open

    from bigfair.core.tokenizer import load_tokenizer
    from bigfair.model.backbones.files import read_config, transformers_config, weight_files

    if "rel_pos_bins" not in (config := read_config(name)):
        transformers_config(config)
    for file in weight_files(name) if os.path.isdir(os.path.expanduser(name)) else ():
        try:
            safe_open(file, "pt")
        except SafetensorError as error:
            raise InputError(
                f"{file} is cut short or damaged ({error}).\nCopy it again."
            ) from error
    tokens = load_tokenizer(name).get_vocab_size()
    return f"{name} is a {config.get('model_type')} model with {tokens:,} tokens"


def storage(place: str) -> str:
    from bigfair.store.location import Location

    folder = Location.of(place)
    while folder.local and not folder.exists():  # So that the trial leaves no folder behind.
        folder = folder.parent
    trial = folder / f".bigfair-doctor-{uuid.uuid4().hex}"
    try:
        trial.write(b"trial")
        is_listed, content = trial.name in folder.names(), trial.read()
        trial.remove()
    except OSError as error:
        raise InputError(
            f"cannot write, list, read and remove a file in {folder}: {error}\n"
            "Check the path, its permissions, and the credentials in the environment."
        ) from error
    if not is_listed or content != b"trial":
        raise InputError(f"{folder} does not give back what was just written.\nUse another store.")
    return f"{without_secrets(place)} can be written and read"


def ranks() -> str:
    import torch

    from bigfair.train.distributed.ranks import cluster_failures, join_ranks

    with cluster_failures("Free the GPU, or choose another by CUDA_VISIBLE_DEVICES."):
        joined = join_ranks(SECONDS_TO_MEET / 60)
        seen = joined.concatenated(torch.tensor([joined.rank], device=joined.device)).tolist()
        nodes = set(joined.gather(socket.gethostname()))
    if seen != list(range(joined.count)):
        raise InputError(f"a collective gave {seen}.\nCheck that each rank has its own RANK.")
    backend = torch.distributed.get_backend()
    return f"{joined.count} ranks on {len(nodes)} node(s) exchanged a tensor over {backend}"


_IF_BUSY = "Try again when the machine is less busy."
# Each check, and the remedy if it gives no answer.
CHECKS: dict[str, tuple[Callable[..., str], str]] = {
    "Java": (java, _IF_BUSY),
    "Spark": (spark, "Check --master, and that the cluster has a free executor."),
    "torch": (torch_and_gpu, _IF_BUSY),
    "backbone": (backbone, "Check the network. Without one, give --backbone a copied folder."),
    "storage": (storage, "Check the URI's endpoint, and that this machine can reach it."),
    "ranks": (
        ranks,
        "Check that every rank has started, and can reach MASTER_ADDR at MASTER_PORT.",
    ),
}


def _outcome(name: str, *arguments: str) -> tuple[bool, str]:
    check, _ = CHECKS[name]
    try:
        with chatter_to_log():
            return True, check(*arguments)
    except BigfairError as error:
        return False, str(error)
    except ModuleNotFoundError as error:
        return False, f"{error.name} is not installed.\ndocs/guides/install.md says what needs it."
    except Exception as error:  # A broken install can raise anything.
        return False, f"{error!r:.300}\nInstall the tested set: pip install -c constraints.txt ."


if __name__ == "__main__":
    print(json.dumps(_outcome(*sys.argv[1:])))
