"""A replica of the service in this process, which spares a test the start of torch."""

import time

import pyarrow.parquet as pq
from starlette.testclient import TestClient

from bigfair.serve.app import app_of
from bigfair.serve.events import read_request_id
from bigfair.serve.options import ServeOptions
from bigfair.serve.worker import Worker


class LocalService:
    """It has no background tasks, and so follows its production folder only when told to `look`."""

    def __init__(self, model, folder, **settings):
        places = {"state": str(folder / "state.db"), "log": str(folder / "log")}
        settings = ServeOptions(str(model), **places | settings)
        self.worker, self.log = Worker(settings), folder / "log"
        self.look = self.worker.follow_production
        self._client = TestClient(app_of(self.worker, {}))

    def exchange(self, method, path, body=None):
        answer = self._client.request(method, path, json=body)
        return answer.status_code, answer.text if path == "/metrics" else answer.json()

    def call(self, method, path, body=None):
        status, answer = self.exchange(method, path, body)
        assert status == 200, answer
        return answer

    def ask(self, user_id=None, **more):
        return self.call("POST", "/recommend", {"user_id": user_id, **more})

    def served(self, answer):
        """What its request id tells."""
        return read_request_id(answer["request_id"], self.worker.replica.state.secret)[0]

    def tell(self, *events):
        usual = {"time": time.time(), "clicked": False}
        return self.call("POST", "/events", {"events": [usual | each for each in events]})

    def logged(self, table="events"):
        self.worker.log_writer.write()
        files = sorted((self.log / table).rglob("*.parquet"))
        return [row for file in files for row in pq.ParquetFile(file).read().to_pylist()]
