"""All that one worker's routes share."""

from collections.abc import Iterable
from contextlib import suppress

from bigfair.core.errors import BigfairError
from bigfair.core.options import listed
from bigfair.events.ids import anonymous_ids, reader_of
from bigfair.recommend.arguments import with_origin
from bigfair.serve.options import ServeOptions
from bigfair.serve.state.arms import ModelWatcher, ServedArm
from bigfair.serve.state.edits import StoryFields
from bigfair.serve.state.entries import Entry
from bigfair.serve.state.log_writer import LogWriter
from bigfair.serve.state.replica import Replica, ServedModel
from bigfair.serve.state.state_copy import Eraser
from bigfair.signals.live.events import Event, Receipt
from bigfair.signals.totals import SECONDS_PER_DAY
from bigfair.store.location import Location
from bigfair.store.production import CANDIDATE, Assignment
from bigfair.store.service import ServiceLog

PROBLEMS = {
    "state_away": "The service cannot reach its store, so new articles and clicks are refused.",
    "promoted_model_failed": "The newest model did not load, so an older one is answering.",
    "log_behind": "The log for training cannot be written, or is slow.",
    "counts_old": "No view or click has come for over a day, so what is popular is out of date.",
}


class Worker:
    def __init__(self, options: ServeOptions, replica: Replica) -> None:
        self.options, self.replica = options, replica  # the control's, which takes the writes
        self.control = ServedArm(replica)
        self.watcher = ModelWatcher(options.model, self.control)
        self.arms = self.watcher.arms
        self.histories = replica.histories
        self._anonymous = anonymous_ids(listed(options.anonymous))
        log = ServiceLog(Location.of(options.log)) if options.log else None
        self.log_writer = LogWriter(log, replica, options.log_days, self.models) if log else None
        self.eraser = Eraser(replica, log.erasures if log else None)
        # The state may be a restored backup, so this comes before the first request.
        self.eraser.take_in_lists()
        if self.log_writer:
            self.log_writer.restore_edits()
            replica.apply_edits()

    def models(self) -> list[ServedModel]:
        return [arm.replica.model for arm in self.arms()]

    def reader(self, user_id: str | None) -> str | None:
        """None for one who is logged out."""
        return reader_of(user_id, self._anonymous)

    def article_id(self, written: str) -> str:
        catalogues = [model.recommender.catalogue for model in self.models()]
        return next((each for each in catalogues if written in each), catalogues[0]).own_id(written)

    def described(self, event: Event) -> Event:
        catalogues = [model.recommender.catalogue for model in self.models()]
        catalogue = next((each for each in catalogues if event.news_id in each), catalogues[0])
        return catalogue.described(with_origin(event))

    def arm_for(self, user_id: str | None) -> tuple[ServedArm, Assignment]:
        if not (user_id and (running := self.watcher.experiment)):
            return self.control, Assignment()
        assignment = running.plan.assign(user_id)
        return running.candidate if assignment.arm == CANDIDATE else self.control, assignment

    def story(self, news_id: str) -> StoryFields | None:
        """Editors must also reach an article that only the candidate's export has."""
        stories = (model.story(news_id, self.replica.state.edits) for model in self.models())
        return next(filter(None, stories), None)

    def unknown(self, ids: Iterable[str]) -> list[str]:
        """The ids that no arm has an article for."""
        for model in self.models():
            ids = model.recommender.catalogue.unknown(ids)
        return sorted(ids)

    def write(self, entry: Entry) -> Receipt:
        """When this returns, the entry is stored, and each arm's state has it."""
        receipt = self.replica.write(entry)
        if running := self.watcher.experiment:
            running.candidate.replica.follow()
        return receipt

    def follow(self) -> None:
        for arm in self.arms():
            arm.replica.follow()

    def restore(self) -> None:
        """Write again the erasures and edits that the store lacks, at the next call if it is away."""
        with suppress(OSError, BigfairError):
            for arm in self.arms():
                arm.replica.restore_from_memory()
            self.eraser.take_in_lists()

    def apply_edits(self) -> None:
        for arm in self.arms():
            arm.replica.apply_edits()

    def keep_prepared(self) -> None:
        for arm in self.arms():
            arm.keep_prepared()

    def problems(self) -> dict[str, bool]:
        return {
            "state_away": bool(self.replica.trouble),
            "promoted_model_failed": bool(self.watcher.trouble),
            "log_behind": bool(self.log_writer and self.log_writer.is_behind),
            "counts_old": self.control.answering.counts_age() > SECONDS_PER_DAY,
        }
