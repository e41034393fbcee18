"""Running the checks side by side, each with a time limit."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from typing import Any

from bigfair.core.errors import InputError
from bigfair.core.keywords import OneOrMany, PathOrUri, listed
from bigfair.core.tables import Table, notebook_html
from bigfair.core.uris import without_secrets

SECONDS = 55
USUAL_BACKBONE = "google-bert/bert-base-uncased"

_IF_SILENT = {
    "Spark": "Check --master, and that the cluster has a free executor.",
    "backbone": "Check the network. Without one, give --backbone a copied folder.",
    "storage": "Check the URI's endpoint, and that this machine can reach it.",
    "ranks": "Check that every rank has started, and can reach MASTER_ADDR at MASTER_PORT.",
}


@dataclass(frozen=True)
class Finding:
    check: str
    passed: bool
    message: str  # After a failure, its last line is the remedy.


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _repr_html_(self) -> str:
        rows = [[f.check, "ok" if f.passed else "FAILED", f.message] for f in self.findings]
        return notebook_html([], [Table("bigfair doctor", ["Check", "", "Found"], rows)])


def doctor(
    *, backbone: PathOrUri | None = None, storage: OneOrMany = None, master: str | None = None
) -> Diagnosis:
    """Check what this environment has installed. Under a launcher, what its ranks need.

    If a check fails it raises InputError, whose `result` has all findings.
    """
    planned = _plan(listed(backbone), listed(storage), master)
    with ThreadPoolExecutor(max(len(planned), 1)) as threads:
        diagnosis = Diagnosis(list(threads.map(_run, planned)))
    if failed := [each.check for each in diagnosis.findings if not each.passed]:
        error = InputError(f"these checks failed: {', '.join(failed)}.")
        error.result = diagnosis
        raise error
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


def _run(check: list[str]) -> Finding:
    name, command = check[0], [sys.executable, "-P", "-m", "bigfair.doctor.checks", *check]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as process:
        try:
            printed, _ = process.communicate(timeout=SECONDS)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its JVM
            remedy = _IF_SILENT.get(name, "Try again when the machine is less busy.")
            return Finding(name, False, f"no answer in {SECONDS} seconds.\n{remedy}")
    try:
        return Finding(name, *json.loads(printed.splitlines()[-1]))
    except (IndexError, ValueError):
        cause = f"it crashed, with status {process.returncode}."
        return Finding(
            name, False, without_secrets(f"{cause}\nTo see why, run: {' '.join(command)}")
        )
