"""Each command as a function, for notebooks and schedulers. docs/python.md is its manual.

    from bigfair import api

    dataset = api.etl_mind(train="logs/train", test="logs/dev", out="out/dataset")
    run = api.train(dataset, "out/run", preset="laptop")
    api.evaluate(run, out="out/report")

A function takes its command's options as keywords, and loads Spark or torch only when it is called.
"""

from bigfair.core.errors import BigfairError, GateError, InputError
from bigfair.doctor.api import doctor
from bigfair.etl.api import (
    etl_ebnerd,
    etl_events,
    etl_mind,
    etl_popularity,
    etl_prune,
    etl_tokenize,
    simulate,
    stats,
)
from bigfair.evaluate.api import audit, evaluate
from bigfair.evaluate.experiment.api import experiment
from bigfair.forget.api import forget
from bigfair.nightly.api import nightly
from bigfair.serve.api import embed, export, promote, recommend, remember
from bigfair.study.api import study
from bigfair.study.tracking import log_to_mlflow
from bigfair.train.api import predict, score, train

__all__ = [
    "BigfairError",
    "GateError",
    "InputError",
    "audit",
    "doctor",
    "embed",
    "etl_ebnerd",
    "etl_events",
    "etl_mind",
    "etl_popularity",
    "etl_prune",
    "etl_tokenize",
    "evaluate",
    "experiment",
    "export",
    "forget",
    "log_to_mlflow",
    "nightly",
    "predict",
    "promote",
    "recommend",
    "remember",
    "score",
    "simulate",
    "stats",
    "study",
    "train",
]
