"""What local Spark forks its Python workers from: pyspark's daemon, with the libraries loaded.

Otherwise each worker imports them for itself, and walks all their objects after every task.
"""

import gc
import importlib
import sys
from pathlib import Path

_LIBRARIES = ("pyspark.worker", "pandas", "pyarrow.compute", "pyarrow.parquet", "pydantic.main")


def _is_inside_installed_pyspark(entry: str) -> bool:
    folders = Path(entry).parents
    return any(each.name == "pyspark" and (each / "__init__.py").exists() for each in folders)


if __name__ == "__main__":
    # Spark puts a zipped copy of pyspark first, which has to be compiled at every start.
    sys.path.sort(key=_is_inside_installed_pyspark)
    for name in _LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    importlib.import_module("pyspark.daemon").manager()
