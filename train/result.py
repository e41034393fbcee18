"""A run as the API returns it."""

from typing import Any

from bigfair.core.console import points
from bigfair.report.tables import Table, notebook_html
from bigfair.store.run import Run, best_checkpoint, default_step


class RunResult(Run):
    """It stands for its path in later calls, and shows its checkpoints in a notebook."""

    @classmethod
    def of(cls, run: Run) -> "RunResult":
        return cls(run.location, run.record)

    def to_dict(self) -> dict[str, Any]:
        """`checkpoints` has each one's AUC on validation."""
        kept = self.record.model_dump(include={"status", "settings", "checkpoints"}, mode="json")
        return {"run": self.location.uri, "selected_step": default_step(self), **kept}

    def ending(self) -> str:
        ending = f"{self.location}: {self.record.status} at step {self.steps()[-1]:,}."
        if best := best_checkpoint(self.record.checkpoints):
            ending += (
                f" Selected step {best.step:,}, with validation AUC {points(best.overall)} "
                f"(heavy {points(best.heavy)}, cold {points(best.cold)})."
            )
        return ending

    def __fspath__(self) -> str:
        return self.location.uri

    def __repr__(self) -> str:
        return f"<run {self.location}, {self.record.status}>"

    def _repr_html_(self) -> str:
        rows = [
            [f"{each.step:,}", *map(points, (each.overall, each.heavy, each.cold))]
            for each in self.record.checkpoints
        ]
        table = Table("AUC on validation", ["Step", "Overall", "Heavy", "Cold"], rows)
        return notebook_html([self.ending()], [table])
