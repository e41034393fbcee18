"""An evaluation as the API returns it: judged by its gates, and with its report written."""

import json
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any

from bigfair.core.errors import BigfairError
from bigfair.core.tables import notebook_html
from bigfair.evaluate.decision.answer import (
    decided,
    is_about_simulation,
    opening_of,
    sentence_of,
    what_cannot_be_told,
)
from bigfair.evaluate.decision.gates import enforce
from bigfair.evaluate.options import Gates
from bigfair.evaluate.report.printing import tables_of
from bigfair.evaluate.report.tables import audience_of
from bigfair.evaluate.results import Evaluation
from bigfair.store.location import Location


@dataclass(frozen=True, repr=False)
class EvaluationResult:
    evaluation: Evaluation
    report: str | None  # the page, if one was asked for

    @property
    def decision(self) -> str | None:
        """ship or hold, and None with no gate."""
        return self.evaluation.decision

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        fields: dict[str, Any] = json.loads(self.evaluation.model_dump_json())
        return fields

    def __repr__(self) -> str:
        return "\n".join(opening_of(self.evaluation))

    def _repr_html_(self) -> str:
        evaluation = self.evaluation
        sentences = [
            *opening_of(evaluation),
            *(sentence_of(gate) for gate in evaluation.gates),
            *filterfalse(is_about_simulation, evaluation.caveats),
            f"{evaluation.place}: {audience_of(evaluation)}",
            *(verdict.sentence for verdict in evaluation.findings_on(evaluation.candidate)),
            what_cannot_be_told(evaluation),
        ]
        return notebook_html(filter(None, sentences), tables_of(evaluation))


def deliver(evaluation: Evaluation, gates: Gates, out: Location | None) -> EvaluationResult:
    evaluation, page = decided(evaluation, gates), None
    if out:
        from bigfair.evaluate.report.page import write_report

        page = str(write_report(evaluation, out))
    result = EvaluationResult(evaluation, page)
    try:
        enforce(evaluation.gates)
    except BigfairError as error:
        error.result = result
        raise
    return result
