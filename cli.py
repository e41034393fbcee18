"""The `bigfair` command. Each stage's commands live beside it, and import it only when run."""

import os
import sys
from typing import Annotated

import typer

from bigfair import __version__, api
from bigfair.core.command_line import LocalRank, add_command
from bigfair.core.console import say_error, send_progress_to_log
from bigfair.core.errors import BigfairError, InputError
from bigfair.core.process import let_idle_threads_sleep
from bigfair.serve.commands import serve

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


@app.command()
def demo(
    out: Annotated[str, typer.Option(metavar="DIR", help="Where its files go.")] = "demo",
) -> None:
    """Go from simulated logs to a decision, and a model to serve."""
    from bigfair.jobs.demo import run_demo

    run_demo(out, lambda arguments: app(arguments, prog_name="bigfair", standalone_mode=False))


etl = typer.Typer(no_args_is_help=True, help="Turn logs into a dataset, with Spark.")
app.add_typer(etl, name="etl")

for name in api.__all__:
    if "command" in vars(function := getattr(api, name)):
        add_command(etl if name.startswith("etl_") else app, function, name.removeprefix("etl_"))
add_command(app, serve)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"bigfair {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    local_rank: LocalRank = -1,
) -> None:
    """Measure and mend the unfairness of big news recommenders to cold users."""


def _start_spark_if_submitted(arguments: list[str]) -> None:
    """YARN fails an application that has no session after 100 seconds, or that ends with none."""
    names_master = any(word.partition("=")[0] == "--master" for word in arguments)
    if "PYSPARK_GATEWAY_PORT" in os.environ and not names_master:
        from bigfair.core.spark import spark_session

        spark_session()


def main(arguments: list[str] | None = None) -> None:
    let_idle_threads_sleep()
    if "--json" in sys.argv and "PYSPARK_GATEWAY_PORT" in os.environ:
        send_progress_to_log()  # spark-submit joins standard error to standard output.
    try:
        _start_spark_if_submitted(sys.argv[1:] if arguments is None else arguments)
        app(arguments, prog_name="bigfair")
    except ModuleNotFoundError as error:
        remedy = "docs/guides/install.md says what each command needs."
        say_error(f"{error.name} is not installed here. {remedy}")
        sys.exit(InputError.exit_status)
    except (BigfairError, OSError) as error:
        # A launcher ends all ranks as the first one fails, so each says all that it knows.
        rank = os.environ.get("RANK", "0")
        message = str(error) if rank == "0" else f"rank {rank}: {error}"
        say_error(message)
        sys.exit(error.exit_status if isinstance(error, BigfairError) else 1)


if __name__ == "__main__":
    main()
