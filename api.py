"""Each command as a function, for notebooks and schedulers.

    from bigfair import api

    dataset = api.etl_mind(train="logs/train", test="logs/dev", out="out/dataset")
    run = api.train(dataset, "out/run", preset="laptop")
    api.evaluate(run, out="out/report")

A function takes its command's options as keywords, and loads Spark or torch only when it is called.
"""

from bigfair.core.errors import BigfairError, GateError, InputError
from bigfair.etl.commands import (
    etl_ebnerd,
    etl_events,
    etl_mind,
    etl_popularity,
    etl_prune,
    etl_tokenize,
    stats,
)
from bigfair.evaluate.commands import audit, evaluate, experiment
from bigfair.jobs.commands import simulate, study
from bigfair.jobs.doctor import doctor
from bigfair.jobs.forget.commands import forget
from bigfair.jobs.nightly.commands import nightly
from bigfair.jobs.tracking import log_to_mlflow
from bigfair.recommend.commands import embed, export, recommend
from bigfair.serve.commands import promote, remember
from bigfair.train.commands import predict, score, train

# In the order of `bigfair --help`, which makes a command of each that declares its options.
__all__ = [  # noqa: RUF022
    "doctor",
    "simulate",
    "etl_events",
    "etl_mind",
    "etl_ebnerd",
    "etl_tokenize",
    "etl_popularity",
    "etl_prune",
    "stats",
    "train",
    "score",
    "evaluate",
    "audit",
    "predict",
    "study",
    "export",
    "embed",
    "recommend",
    "promote",
    "experiment",
    "nightly",
    "remember",
    "forget",
    "log_to_mlflow",
    "BigfairError",
    "GateError",
    "InputError",
]
