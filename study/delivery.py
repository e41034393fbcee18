"""A study as the API returns it."""

from dataclasses import dataclass

from bigfair.core.tables import Table, notebook_html


@dataclass(frozen=True)
class StudyResult:
    tables: list[Table]
    sentences: list[str]
    report: str | None = None
    chosen: str | None = None  # the arm that is best on validation

    def _repr_html_(self) -> str:
        return notebook_html(self.sentences, self.tables)
