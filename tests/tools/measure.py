"""Wall time and peak memory of a command and all that it starts.

python tests/tools/measure.py COMMAND...
"""

import contextlib
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil


@dataclass
class Cost:
    seconds: float = 0.0
    all_gb: float = 0.0  # the resident memory of all its processes, summed
    driver_gb: float = 0.0  # that of the first process alone

    def cells(self) -> list[str]:
        return [f"{self.seconds:.0f}", f"{self.all_gb:.2f}", f"{self.driver_gb:.2f}"]


HEADER = ["Seconds", "Peak GB", "Driver's GB"]


def measure(*command: object, output: int = 2) -> Cost:
    cost, started = Cost(), time.perf_counter()
    process = psutil.Popen([str(word) for word in command], stdout=output)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            sizes = [each.memory_info().rss / 1e9 for each in (process, *process.children(True))]
            cost.all_gb, cost.driver_gb = (
                max(cost.all_gb, sum(sizes)),
                max(cost.driver_gb, sizes[0]),
            )
        time.sleep(0.2)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    cost.seconds = time.perf_counter() - started
    return cost


if __name__ == "__main__":
    print(dict(zip(HEADER, measure(*sys.argv[1:], output=1).cells(), strict=True)), file=sys.stderr)
