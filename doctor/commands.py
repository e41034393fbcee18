"""The command that checks a machine."""

import json
import os
import socket
from functools import partial
from typing import Annotated

from bigfair.core.console import is_first_rank, say
from bigfair.core.options import AsJson, Master, option, showing_if_stopped
from bigfair.doctor import api


def doctor(
    backbone: Annotated[
        str | None, option("The one that you will train. By default BERT-base.", "NAME")
    ] = None,
    storage: Annotated[
        list[str] | None, option("A folder or URI to try. Repeat for several.", "PATH")
    ] = None,
    master: Master = None,
    as_json: AsJson = False,
) -> None:
    """Check Java, Spark, torch, the GPU, a backbone, storage and, under a launcher, all ranks."""
    with showing_if_stopped(show := partial(_show, as_json=as_json)):
        show(api.doctor(backbone=backbone, storage=storage, master=master))


def _show(diagnosis: api.Diagnosis, as_json: bool) -> None:
    if as_json and is_first_rank():
        say(json.dumps(diagnosis.to_dict(), indent=1))
        return
    who = "" if is_first_rank() else f"rank {os.environ['RANK']} on {socket.gethostname()}: "
    for finding in diagnosis.findings:
        if is_first_rank() or not finding.passed:
            message = finding.message.replace("\n", "\n" + " " * 18)
            say(f"{'ok' if finding.passed else 'FAILED':<8}{finding.check:<10}{who}{message}")
