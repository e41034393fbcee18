"""Commands as real processes. A server that has imported torch spares each of them the wait."""

import multiprocessing
import os
import signal

from bigfair import cli

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["bigfair.train.job", "transformers.models.bert.modeling_bert"])


def forked(*command, errors=None, pause_after=None):
    """`errors` is a file for its stderr. After the step `pause_after` it waits for a SIGCONT."""
    job = _processes.Process(target=_run, args=(list(map(str, command)), errors, pause_after))
    job.start()
    return job


def _run(command, errors, pause_after):
    from bigfair.train.loop import Trainer

    def take_step(trainer, take=Trainer.take_step):
        take(trainer)
        if trainer.progress.step == pause_after:
            os.kill(os.getpid(), signal.SIGSTOP)

    Trainer.take_step = take_step
    if errors:
        os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT), 2)
    cli.main(command)
