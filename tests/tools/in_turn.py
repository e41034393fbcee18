"""Runs several commands in one process, so that a test starts its ranks once."""

import json
import sys

from bigfair.cli import app

for command in json.loads(sys.argv[-1]):
    app(command, standalone_mode=False)
