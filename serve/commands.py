"""The service, and the commands that feed it. Each loads torch only when it is run."""

from dataclasses import replace

from bigfair.core.console import note, say
from bigfair.core.errors import InputError
from bigfair.core.options import command
from bigfair.recommend.commands import ExportedModel, prepare_torch
from bigfair.serve.options import PromoteOptions, RememberOptions, ServeOptions


def _print_promoted(model: ExportedModel, options: PromoteOptions) -> None:
    readers = f", for {100 * options.share:g}% of readers" if options.share else ""
    note(f"{options.to} now names model {model.identity}{readers}:")
    say(model.folder)


@command(PromoteOptions, _print_promoted)
def promote(options: PromoteOptions) -> ExportedModel:
    """Put a model in production, in one step, if it loads and answers. Gives that model's path.

    Example:
        api.promote("out/new-model", to="out/production", share=0.1)
    """
    from bigfair.store.location import Location
    from bigfair.store.model import ModelFolder

    if options.back == (options.model is not None):
        raise InputError("give either a MODEL or --back.")
    if options.share is not None and options.back:
        raise InputError("--share begins an experiment, and --back ends one. Leave one out.")
    folder = None if options.model is None else ModelFolder.open(options.model)
    prepare_torch(options.plugin)
    from bigfair.serve import promotion

    production = Location.of(options.to)
    if not folder:
        return ExportedModel.of(ModelFolder.open(promotion.go_back(production)))
    promotion.promote(folder, production, options.share, options.dataset)
    return ExportedModel.of(folder)


def _print_remembered(readers: int, _: object) -> None:
    say(f"The state has the histories of the dataset's {readers:,} readers.")


@command(RememberOptions, _print_remembered)
def remember(options: RememberOptions) -> int:
    """Load a dataset's histories into a service's state, for `serve --remember`. It may be running.

    Example:
        readers = api.remember("out/dataset", "out/state.db")
    """
    from bigfair.serve.state.histories import load_histories
    from bigfair.serve.state.state_copy import StateCopy, open_log
    from bigfair.store import Dataset

    dataset, copy = Dataset.open(options.dataset), StateCopy(open_log(options.state))
    copy.restore_erasures()
    return load_histories(dataset, copy.histories)


@command(ServeOptions)
def serve(options: ServeOptions) -> None:
    """Answer over HTTP, learn what is popular from events, and pick up promoted models."""
    from bigfair.serve.server import bind, run_service
    from bigfair.store.location import Location
    from bigfair.store.service import default_state

    with bind(options.host, options.port, options.allow_no_token) as bound:
        state = options.state or str(default_state(Location.of(options.model)))
        run_service(replace(options, state=state), bound)
