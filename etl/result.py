"""A dataset as the API returns it."""

from typing import Any

from bigfair.core.tables import notebook_html
from bigfair.etl.stats import counts_table, dataset_stats, days_table
from bigfair.store import Dataset


class DatasetResult(Dataset):
    """A `Dataset` that stands for its path in later calls, and shows its counts in a notebook."""

    @classmethod
    def of(cls, dataset: Dataset) -> "DatasetResult":
        return cls(dataset.location, dataset.manifest)

    def to_dict(self) -> dict[str, Any]:
        """What `stats --json` prints."""
        return dataset_stats(self)

    def __fspath__(self) -> str:
        return self.location.uri

    def __repr__(self) -> str:
        return f"<dataset {self.location}, version {self.manifest.version}>"

    def _repr_html_(self) -> str:
        stats = self.to_dict()
        findings = [finding["message"] for finding in stats["health"]]
        tables = [counts_table(stats, self), days_table(stats)]
        return notebook_html([*findings, *stats["caveats"]], tables)
