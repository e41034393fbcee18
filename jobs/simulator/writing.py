"""Writing a simulated world as MIND's files or as a publisher's event table."""

from collections.abc import Callable
from datetime import UTC, date, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bigfair.core.errors import InputError, refuse_changes
from bigfair.core.ragged import Array, Ragged
from bigfair.etl.health import SIMULATION_FILE
from bigfair.jobs.simulator.live import GENERAL, Progress, Readers, ServiceSite, Visit
from bigfair.jobs.simulator.world import DAY, PAST_DAYS, START, TOPICS, Block, World
from bigfair.store.documents import Document
from bigfair.store.location import Location, Place, local_folder
from bigfair.store.ownership import FolderKind

_PROGRESS = "readers.json"
_ARTICLES_PER_USER = 0.161013
_FEWEST_ARTICLES = 4_000  # enough that a day's articles can fill the larger impressions


class _Simulation(Document):
    format: str
    users: int
    articles: int
    days: int
    seed: int
    sizes: dict[str, int] = {}  # of its files


_FOLDER = FolderKind(
    name="simulation",
    paths=(
        r"(simulation|readers)\.json|news\.parquet",
        r"(train|dev)/(news|behaviors)\.tsv",
        r"events/(before|\d{4}-\d\d-\d\d)\.parquet",
    ),
    is_one=lambda folder: _Simulation.read_if_whole(folder / SIMULATION_FILE) is not None,
)


def write_simulation(
    out: Place, log_format: str, users: int, articles: int | None, days: int, seed: int
) -> Path:
    """Write the logs, unless they are there already."""
    if log_format not in _WRITERS:
        raise InputError(f"there is no format {log_format!r}. Choose mind, events or live.")
    if log_format == "live":
        articles = articles or GENERAL.articles_a_day * (PAST_DAYS + days)
    articles = articles or max(_FEWEST_ARTICLES, round(_ARTICLES_PER_USER * users))
    asked = _Simulation(format=log_format, users=users, articles=articles, days=days, seed=seed)
    folder = local_folder(out, "the simulator's output")
    location = Location.of(folder)
    if stored := _Simulation.read_if_whole(location / SIMULATION_FILE):
        refuse_changes(
            location, stored.model_dump(exclude={"sizes"}), asked.model_dump(exclude={"sizes"})
        )
        for path, size in stored.sizes.items():
            if not (location / path).is_file() or (location / path).size() != size:
                raise InputError(
                    f"{location / path} is missing or has been changed. Choose another --out."
                )
    else:
        with _FOLDER.claim(location):
            _FOLDER.clear(location)
            _WRITERS[log_format](World(users, articles, days, seed), folder)
            sizes = {path: (location / path).size() for path in _FOLDER.own_files(location)}
            asked.model_copy(update={"sizes": sizes}).write(location / SIMULATION_FILE)
    return folder


def play_next_day(folder: Path, service: str) -> tuple[date, list[Visit]]:
    """The folder keeps what each reader has read, and who has left."""
    location = Location.of(folder)
    stored, file = _Simulation.read(location / SIMULATION_FILE), location / _PROGRESS
    world = World(stored.users, stored.articles, stored.days, stored.seed)
    with _FOLDER.claim(location):
        progress = Progress.read(file) if file.exists() else Progress()
        if progress.days_played == stored.days:
            raise InputError(
                f"all {stored.days} days of {location} are played. Choose another --out."
            )
        if progress.is_within_a_day:
            raise InputError(
                f"a day of {location} was cut off, and its service would hear it twice.\n"
                "Begin anew, with another --out and another --state."
            )
        (site := ServiceSite(service, world)).require_memory()
        progress.model_copy(update={"is_within_a_day": True}).write(file)
        readers = Readers(world, stored.seed, progress)
        day = datetime.fromtimestamp(START + readers.day * DAY, UTC).date()
        visits = readers.play_day(site)
        readers.progress.write(file)
    return day, visits


def _ids(prefix: str, numbers: Array) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers + 1).cast(pa.string()), "")


def _joined(words: pa.Array, lengths: Array) -> pa.Array:
    offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, words), " ")


def _write_mind(world: World, out: Path) -> None:
    """The last day is `dev`. As in MIND, histories end where the logs begin."""
    topics = list(TOPICS)
    news = "".join(
        "\t".join([f"N{index + 1}", *topics[topic], title, "", "", "[]", "[]\n"])
        for index, (topic, title) in enumerate(zip(world.topics, world.titles, strict=True))
    )
    for folder in ("train", "dev"):
        (out / folder).mkdir(exist_ok=True)
        (out / folder / "news.tsv").write_text(news)
    written = {"train": 0, "dev": 0}
    with (
        (out / "train/behaviors.tsv").open("w") as train,
        (out / "dev/behaviors.tsv").open("w") as dev,
    ):
        for block in world.blocks():
            rows = _behavior_rows(block)
            late = block.impressions.times >= START + (world.days - 1) * DAY
            for folder, file, chosen in (("train", train, ~late), ("dev", dev, late)):
                numbered = enumerate(rows.filter(chosen).to_pylist(), written[folder] + 1)
                file.writelines(f"{number}\t{row}\n" for number, row in numbered)
                written[folder] += int(chosen.sum())


def _behavior_rows(block: Block) -> pa.Array:
    shown = block.impressions
    histories = _joined(_ids("N", block.histories.values), block.histories.lengths)
    labels = pa.array(shown.clicked.astype(np.int8)).cast(pa.string())
    candidates = pc.binary_join_element_wise(_ids("N", shown.candidates.values), labels, "-")
    times = pc.strftime(pa.array(shown.times, pa.timestamp("s")), "%m/%d/%Y %I:%M:%S %p")
    return pc.binary_join_element_wise(
        _ids("U", block.first_user + shown.users),
        pc.replace_substring_regex(times, r"(^|[/ ])0", r"\1"),
        histories.take(shown.users),
        _joined(candidates, shown.candidates.lengths),
        "\t",
    )


def _write_events(world: World, out: Path) -> None:
    """One file of events for each day. Earlier clicks are in `before.parquet`."""
    pq.write_table(_news(world), out / "news.parquet")
    (out / "events").mkdir(exist_ok=True)
    writers: dict[str, pq.ParquetWriter] = {}
    impressions = 0
    for block in world.blocks():
        events = _event_rows(world, block, impressions)
        impressions += len(block.histories.values) + len(block.impressions.users)
        days = (events["time"].cast(pa.int64()).to_numpy() // DAY).clip(START // DAY - 1)
        for day in np.unique(days):
            name = str(np.datetime64(int(day), "D")) if day >= START // DAY else "before"
            if name not in writers:
                writers[name] = pq.ParquetWriter(out / f"events/{name}.parquet", events.schema)
            writers[name].write_table(events.filter(days == day))
    for writer in writers.values():
        writer.close()


def _event_rows(world: World, block: Block, first_id: int) -> pa.Table:
    past: Ragged = block.histories
    shown = block.impressions
    # A past click comes soon after its article. The seconds keep a history in its order.
    past_times = np.minimum(world.published[past.values], START - 1_000) + past.places
    rows = shown.candidates.rows
    numbers = np.append(np.arange(len(past.values)), len(past.values) + rows)
    columns = {
        "impression_id": _ids("I", first_id + numbers),
        "user_id": _ids("U", block.first_user + np.append(past.rows, shown.users[rows])),
        "time": pa.array(np.append(past_times, shown.times[rows]), pa.timestamp("s", "UTC")),
        "news_id": _ids("N", np.append(past.values, shown.candidates.values)),
        "clicked": np.append(np.ones(len(past.values), bool), shown.clicked),
    }
    return pa.table(columns)


def _write_live(world: World, out: Path) -> None:
    """The articles that are out when the site opens."""
    published = pa.array(world.published, pa.timestamp("s", "UTC"))
    news = _news(world).append_column("published", published)
    pq.write_table(news.filter(world.published < START), out / "news.parquet")


def _news(world: World) -> pa.Table:
    ids = _ids("N", np.arange(len(world.titles)))
    return pa.table({"news_id": ids, "title": world.titles, "category": world.categories})


_WRITERS: dict[str, Callable[[World, Path], None]] = {
    "mind": _write_mind,
    "events": _write_events,
    "live": _write_live,
}
