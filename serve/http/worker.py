"""All that one worker's routes share."""

from bigfair.serve.http.settings import ServiceSettings
from bigfair.serve.state.histories import Histories
from bigfair.serve.state.log_writer import LogWriter
from bigfair.serve.state.prepared import Prepared
from bigfair.serve.state.replica import Replica
from bigfair.serve.state.served import ServedModel
from bigfair.serve.state.watcher import ModelWatcher
from bigfair.store.location import Location
from bigfair.store.service_log import ServiceLog


class Worker:
    def __init__(self, settings: ServiceSettings, replica: Replica) -> None:
        self.settings, self.replica = settings, replica
        self.prepared = Prepared(replica)
        self.watcher = ModelWatcher(settings.model, replica)
        self.histories = Histories(replica.log)
        self.log_writer: LogWriter | None = None
        if settings.log:
            log = ServiceLog(Location.of(settings.log))
            self.log_writer = LogWriter(log, replica, settings.log_days)

    @property
    def answering(self) -> ServedModel:
        ready = self.prepared.ready
        return ready.model if ready else self.replica.model

    def problems(self) -> dict[str, bool]:
        return {
            "state_away": bool(self.replica.trouble),
            "promoted_model_failed": bool(self.watcher.trouble),
            "log_behind": bool(self.log_writer and self.log_writer.is_behind),
        }
