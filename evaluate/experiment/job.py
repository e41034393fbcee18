"""One look at an experiment, from its log to the result that the API returns."""

import json
import shlex
from dataclasses import dataclass
from typing import Any

from bigfair.core.errors import InputError
from bigfair.core.keywords import column_pairs
from bigfair.core.tables import notebook_html
from bigfair.evaluate.experiment.decision import decide
from bigfair.evaluate.experiment.events import EventLog
from bigfair.evaluate.experiment.plan import choose_experiment, parse_shares, plan_of
from bigfair.evaluate.experiment.report import headline_of, sentences_of, tables_of
from bigfair.evaluate.experiment.results import Experiment
from bigfair.evaluate.experiment.tally import Scope
from bigfair.evaluate.experiment.workers import counting_of
from bigfair.evaluate.options import ExperimentOptions
from bigfair.store.location import Location
from bigfair.store.production import Production


@dataclass(frozen=True, repr=False)
class ExperimentResult:
    experiment: Experiment
    report: str | None  # the page, if one was asked for

    @property
    def decision(self) -> str:
        """ship, hold or wait."""
        return self.experiment.decision

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        fields: dict[str, Any] = json.loads(self.experiment.model_dump_json())
        return fields

    def __repr__(self) -> str:
        return headline_of(self.experiment)

    def _repr_html_(self) -> str:
        return notebook_html(sentences_of(self.experiment), tables_of(self.experiment))


def look(log: EventLog, options: ExperimentOptions) -> Experiment:
    shares = parse_shares(column_pairs(options.share))
    with counting_of(log, options.master) as counting:
        survey = counting.survey()
        survey.refuse_malformed(options.max_rejected)
        chosen = choose_experiment(survey, options.experiment, log.name)
        tally = counting.tally(Scope(chosen, log.since, options.cold_threshold, log.segments))
    noted = dict(sorted((survey.noted + tally.noted).items()))
    if not tally.warmths:
        raise InputError(
            f"{log.name} has no impression of a logged-in reader in an arm.\n"
            + "".join(f"  {count:,} × {what}\n" for what, count in noted.items())
            + "Check --column user_id, --anonymous and --since."
        )
    arms = sorted({arm for by_arm in tally.warmths.values() for arm in by_arm})
    plan = plan_of(survey, chosen, arms, options.control, shares)
    found = decide(tally, plan, options.cold_threshold)
    account = {
        "rows": survey.rows,
        "rejected": dict(sorted(survey.rejected.items())),
        "noted": noted,
    }
    found = found.model_copy(update={"data": log.name, **account})
    folder = None if options.production is None else Location.of(options.production)
    return _with_command(found, folder) if plan.is_served_here else found


def _with_command(found: Experiment, folder: Location | None) -> Experiment:
    """The `promote` that ends an experiment of `bigfair serve` as the decision says."""
    if found.wait and found.wait.worthwhile:
        return found
    if folder is None:
        model, place = "CANDIDATE_MODEL", "PRODUCTION_FOLDER"
        found.notes.append("Give --production FOLDER to have the command's paths filled in.")
    elif (running := Production.read(folder).experiment) and running.id == found.experiment:
        model, place = str(running.candidate), str(folder)
    else:  # Here --back would withdraw whatever has been promoted since.
        found.notes.append(f"{folder} is not running this experiment, so no command is given.")
        return found
    winner = found.arm if found.decision == "ship" else found.control
    words = [model] if winner.lower() == "candidate" else ["--back"]
    return found.model_copy(
        update={"command": shlex.join(["bigfair", "promote", *words, "--to", place])}
    )
