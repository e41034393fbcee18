"""The commands `simulate` and `study`. This module must import quickly."""

from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from bigfair.core.console import chatter_to_log, note, say
from bigfair.core.errors import BigfairError, InputError
from bigfair.core.options import Argument, Option, Options, PathOrUri, Plugins, command, paths
from bigfair.report.tables import Table, notebook_html

if TYPE_CHECKING:
    from bigfair.jobs.study.results import Study
    from bigfair.report.findings import Answer, Result

_ARTICLES_PER_USER = 0.161013  # in MIND
_FEWEST_ARTICLES = 4_000  # enough that a day's articles can fill the larger impressions


@dataclass(frozen=True)
class SimulateOptions(Options):
    out: Annotated[PathOrUri, Option("The folder to write.", "DIR")]
    users: Annotated[int, Option("How many users there are.", ge=10, le=20_000_000)]
    _: KW_ONLY
    format: Annotated[str, Option("The logs' layout.", "mind|events|live")] = "mind"
    seed: Annotated[int, Option("The same seed gives the same logs.", ge=0, le=2**63)] = 0
    articles: Annotated[
        int | None, Option("By default, in MIND's proportion to the users.", ge=500, le=10**9)
    ] = None
    days: Annotated[int, Option("The days that the logs span.", ge=2, le=366)] = 7
    service: Annotated[str | None, Option("Let live readers visit it for a day.", "URL")] = None


def _print_simulated(_: Path, options: SimulateOptions) -> None:
    if options.format != "live":
        say(f"Simulated logs of {options.users:,} users are in {options.out}")
    elif not options.service:
        say(f"The articles that a simulated site begins with are in {options.out}/news.parquet")


@command(SimulateOptions, _print_simulated)
def simulate(options: SimulateOptions) -> Path:
    """Write simulated logs with MIND's shape, or play the readers of a live service.

    The format live writes only articles. With --service, its readers then play their next day.

    Example:
        logs = api.simulate("out/logs", users=3000)
    """
    from bigfair.jobs.simulator.live import GENERAL, play_next_day
    from bigfair.jobs.simulator.world import PAST_DAYS, Simulation, write_simulation
    from bigfair.store.location import Location

    if options.service and options.format != "live":
        raise InputError("--service needs --format live.")
    usual = max(_FEWEST_ARTICLES, round(_ARTICLES_PER_USER * options.users))
    if options.format == "live":
        usual = GENERAL.articles_a_day * (PAST_DAYS + options.days)
    asked = Simulation.model_validate(vars(options) | {"articles": options.articles or usual})
    folder = write_simulation(asked, options.out)
    if options.service:
        day, visits = play_next_day(Location.of(folder), options.service)
        clicks = sum(visit.clicks for visit in visits)
        note(f"{day}: simulated readers saw {len(visits):,} lists, and clicked {clicks:,} times.")
    return folder


@dataclass(frozen=True)
class StudyOptions(Options):
    file: Annotated[PathOrUri, Argument("A dataset and a grid.", "STUDY.toml")]
    out: Annotated[
        PathOrUri, Option("For the runs and the report. An unfinished study resumes.", "DIR")
    ]
    _: KW_ONLY
    dataset: Annotated[PathOrUri | None, Option("Use this one, not the file's.", "DATASET")] = None
    launcher: Annotated[
        str | None, Option("Starts each cell, as in 'deepspeed --num_gpus 4'.", "COMMAND")
    ] = None
    jobs: Annotated[
        int | None,
        Option(
            "Cells that run at a time. By default one for each GPU, and one with a launcher.",
            ge=1,
            le=10_000,
        ),
    ] = None
    plugin: Plugins = None
    dry_run: Annotated[bool, Option("List the work and its cost, and do none.")] = False


@dataclass(frozen=True)
class StudyResult:
    tables: list[Table]
    sentences: list[str]
    report: str | None = None
    chosen: str | None = None  # the arm that is best on validation
    answer: "Answer | None" = field(default=None, repr=False)  # A dry run has none.

    @classmethod
    def of(cls, result: "Result[Study]") -> "StudyResult":
        answer, (_, *tables) = result.answer, result.answer.tables.values()
        sentences = [f"{answer.reason}.", *(f.sentence for f in answer.findings), *answer.caveats]
        return cls(tables, sentences, result.report, result.figures.chosen, answer)

    def _repr_html_(self) -> str:
        return notebook_html(self.sentences, self.tables)


def _print_study(result: StudyResult, _: object) -> None:
    if result.answer:
        result.answer.print()
        say(f"The report is {result.report}")
    elif result.tables:
        result.tables[0].print()
        say("\n".join(result.sentences))


@command(StudyOptions, _print_study)
def study(options: StudyOptions) -> StudyResult:
    """Train a grid of models, settings and seeds, and make the paper's tables.

    Errors:
        If some cells fail, the error's `result` has the tables of the others.

    Example:
        api.study("study/laptop.toml", "out/study", dataset="out/dataset").chosen
    """
    from bigfair.core.process import BIGFAIR
    from bigfair.core.spark import require_java
    from bigfair.evaluate.options import EvaluateOptions
    from bigfair.evaluate.runs import total_runs
    from bigfair.model.registry import load_plugins
    from bigfair.store import Dataset
    from bigfair.store.location import Location, local_folder

    with chatter_to_log():  # DeepSpeed talks as it is imported.
        from bigfair.jobs.study.cost import work_left_of
        from bigfair.jobs.study.plan import read_study
        from bigfair.jobs.study.report import write_study_report
        from bigfair.jobs.study.results import study_of
        from bigfair.jobs.study.runner import CACHE, STUDY, Runner, launcher_of, visible_gpus

    load_plugins(plugins := paths(options.plugin))
    study, cells = read_study(file := Path(options.file))
    if not (place := options.dataset or study.dataset):
        raise InputError(f'{file} names no dataset. Add dataset = "PATH", or give --dataset.')
    folder = local_folder(options.out, "a study, which its launcher's nodes share,")
    launcher = launcher_of(options.launcher or study.launcher)
    gpus = visible_gpus() if launcher is BIGFAIR else []  # A launcher chooses its own.
    runner = Runner(Dataset.open(place), folder, launcher, plugins, gpus)
    runner.dataset.require_labels("test")
    if any(cell.settings.popularity for cell in cells):
        runner.dataset.require_popularity()
    cells = runner.like_those_begun(cells)
    left = [cell for cell in cells if runner.work_left(cell)]
    runner.refuse_unsuitable_values(left, file)
    new = [cell for cell in left if not (runner.begun(cell) or cell.settings.init_from)]
    failed = runner.lacking_files(new)
    left = [cell for cell in left if cell.name not in failed]
    tokenizers = runner.missing_tokenizers(left)
    jobs = options.jobs or len(gpus) or 1
    if options.dry_run:
        table, sentences = work_left_of(runner, cells, failed, tokenizers, jobs)
        return StudyResult([table], sentences)

    require_java()
    with STUDY.claim(Location.of(folder), [file, *plugins]):
        note(f"{len(cells) - len(left) - len(failed)} of {len(cells)} cells are done already.")
        runner.add_token_tables(tokenizers)
        failed |= runner.run(left, jobs)
        edited = [cell.name for cell in cells if runner.edited_in(cell)]
        failed = dict.fromkeys(edited, "its plugin was edited while the study ran") | failed
        if not failed:
            STUDY.clear(Location.of(folder), CACHE)
        result = StudyResult([], [])
        if done := [cell for cell in cells if cell.name not in failed]:
            runs = [runner.run_of(cell) for cell in done]
            asked = EvaluateOptions(runs, dataset=place, max_heavy_loss=study.max_heavy_loss)
            found = study_of(done, total_runs(asked), failed, study)
            result = StudyResult.of(write_study_report(found, study.published, folder))
    if failed:
        listed = "".join(f"  {name}: {cause}\n" for name, cause in failed.items())
        raise BigfairError(
            f"{len(failed)} of {len(cells)} cells failed:\n{listed}"
            f"Their logs are in {folder / 'cells'}. Mend the cause and repeat the command.",
            result,
        )
    return result
