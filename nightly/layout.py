"""Where a night's files lie in its store. A night's model and its run share their day's name."""

import re
from dataclasses import dataclass

from bigfair.store.location import Location
from bigfair.store.production import Production

_DAY = r"\d{4}-\d\d-\d\d"


@dataclass(frozen=True)
class Store:
    root: Location

    @property
    def dataset(self) -> Location:
        return self.root / "dataset"

    @property
    def production(self) -> Location:
        return self.root / "production"

    def run(self, day: str) -> Location:
        return self.root / "runs" / day

    def refit(self, day: str) -> Location:
        return self.root / "runs" / f"{day}-refit"

    def report(self, day: str) -> Location:
        return self.root / "reports" / day

    def model(self, day: str) -> Location:
        return self.root / "models" / day

    def days(self) -> list[str]:
        """Of the nights that have a run or a model, oldest first."""
        names = [*(self.root / "runs").names(), *(self.root / "models").names()]
        days = {name.removesuffix("-refit") for name in names}
        return sorted(day for day in days if re.fullmatch(_DAY, day))

    def day_of(self, place: Location) -> str | None:
        """Of the night that made this run or model, if one did."""
        if not re.fullmatch(_DAY, day := place.name):
            return None
        is_ours = place.resolved() in (self.run(day).resolved(), self.model(day).resolved())
        return day if is_ours else None

    def run_of(self, model: Location | None, production: Production) -> Location | None:
        """The one that was judged, and not its refit, which has seen the test days."""
        if named := production.runs.get(model):
            return named
        return self.run(day) if model and (day := self.day_of(model)) else None
