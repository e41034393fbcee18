"""The checks. Each says what it found, or raises an error with the remedy.

Each runs as `python -m bigfair.jobs.doctor.checks NAME [ARGUMENT]`, so that one which hangs can be ended.
"""

import json
import os
import re
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterator
from importlib.metadata import version

from bigfair.core.console import chatter_to_log
from bigfair.core.errors import BigfairError, InputError
from bigfair.core.uris import without_secrets

SECONDS_TO_MEET = 30


def java() -> str:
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
        import bigfair

        return [pa.table([[bigfair.__version__]], schema)]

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
    import socket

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


CHECKS: dict[str, Callable[..., str]] = {
    "Java": java,
    "Spark": spark,
    "torch": torch_and_gpu,
    "backbone": backbone,
    "storage": storage,
    "ranks": ranks,
}


def _outcome(name: str, *arguments: str) -> tuple[bool, str]:
    try:
        with chatter_to_log():
            return True, CHECKS[name](*arguments)
    except BigfairError as error:
        return False, str(error)
    except ModuleNotFoundError as error:
        return False, f"{error.name} is not installed.\ndocs/guides/install.md says what needs it."
    except Exception as error:  # A broken install can raise anything.
        return False, f"{error!r:.300}\nInstall the tested set: pip install -c constraints.txt ."


if __name__ == "__main__":
    print(json.dumps(_outcome(*sys.argv[1:])))
