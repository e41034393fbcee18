"""The command that checks a machine. It runs the checks side by side, each with a time limit."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from typing import Annotated, Any

from bigfair.core.console import is_first_rank, say
from bigfair.core.errors import InputError
from bigfair.core.keywords import Master, OneOrMany, PathOrUri, listed
from bigfair.core.options import Option, Options, command
from bigfair.core.uris import without_secrets
from bigfair.report.tables import Table, notebook_html

SECONDS = 55
USUAL_BACKBONE = "google-bert/bert-base-uncased"

_IF_SILENT = {
    "Spark": "Check --master, and that the cluster has a free executor.",
    "backbone": "Check the network. Without one, give --backbone a copied folder.",
    "storage": "Check the URI's endpoint, and that this machine can reach it.",
    "ranks": "Check that every rank has started, and can reach MASTER_ADDR at MASTER_PORT.",
}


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
    name, command = check[0], [sys.executable, "-P", "-m", "bigfair.jobs.doctor.checks", *check]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as process:
        try:
            printed, _ = process.communicate(timeout=SECONDS)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its JVM
            remedy = _IF_SILENT.get(name, "Try again when the machine is less busy.")
            return CheckResult(name, False, f"no answer in {SECONDS} seconds.\n{remedy}")
    try:
        return CheckResult(name, *json.loads(printed.splitlines()[-1]))
    except (IndexError, ValueError):
        cause = f"it crashed, with status {process.returncode}."
        return CheckResult(
            name, False, without_secrets(f"{cause}\nTo see why, run: {' '.join(command)}")
        )
