"""The function behind `study`."""

from pathlib import Path

from bigfair.core.keywords import OneOrMany, PathOrUri, paths, require_within
from bigfair.study.delivery import StudyResult


def study(
    file: PathOrUri,
    out: PathOrUri,
    *,
    dataset: PathOrUri | None = None,
    launcher: str | None = None,
    jobs: int = 1,
    plugin: OneOrMany = None,
    dry_run: bool = False,
) -> StudyResult:
    """Train a grid and make its tables. If some cells fail, the error's `result` has the others'."""
    from bigfair.study.job import run_study

    require_within("jobs", jobs, 1, 10_000)
    return run_study(Path(file), out, dataset, launcher, jobs, paths(plugin), dry_run)
