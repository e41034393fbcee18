"""The number of threads that torch computes with."""

import os

import torch

from bigfair.core.cpus import usable_cpus

_CORES = torch.get_num_threads()  # torch counts the machine's, whatever a container allows.


def limit_threads(processes: int = 1) -> None:
    """To an equal share of the usable CPUs, unless the user has chosen a number."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(_CORES, usable_cpus()) // processes))
