import os
import random
import re
import shutil
import time
import tomllib

import pyarrow.parquet as pq
import pytest
from hypothesis import settings

import newsroom
from bigfair.store import Dataset
from bigfair.store.run import Run
from replay import first_test_day, without_the_test
from support import NEWS, ROOT, bigfair, config_file, mind_folder

# Two test processes share the cores, and no client may go looking for a cloud's metadata service.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# The tests' Spark jobs end before Java's optimizing compiler would pay for itself.
os.environ.setdefault("SPARK_SUBMIT_OPTS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

LONGEST_TEXT_IN_AN_ID = 60
# These start first, so that no worker is left alone with a long file at the end.
LONGEST_FILES = [
    "recommend/ranker/test_ranker.py",
    "recommend/test_front_page.py",
    "train/test_resume.py",
    "train/distributed/test_ranks.py",
    "evaluate/test_evaluate.py",
    "etl/test_popularity.py",
    "train/distributed/test_precision.py",
    "test_stored.py",
    "serve/test_service.py",
    "test_ownership.py",
    "model/test_contract.py",
    "test_cases.py",
    "etl/events/test_events.py",
    "etl/test_ebnerd.py",
    "train/test_learner.py",
]


def pytest_configure(config):
    # xdist would hand out the files with the most tests first, however short those are.
    config.option.loadscopereorder = False


def pytest_collection_modifyitems(items):
    places = {ROOT / "tests" / name: place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


def pytest_make_parametrize_id(val, argname):
    """A file's content stays out of a test's id.

    Archives hold the time at which they were made, and pytest's workers must collect equal ids.
    """
    if isinstance(val, bytes) or (isinstance(val, str) and len(val) > LONGEST_TEXT_IN_AN_ID):
        return argname
    return None


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium or Chrome on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """A folder with a tiny, random BERT whose vocabulary holds the simulator's words."""
    import torch
    from transformers import BertConfig, BertModel

    from bigfair.jobs.simulator import world

    folder = tmp_path_factory.mktemp("tiny-bert")
    text = f"{world.TOPICS} {world._VERBS} {world._ENDINGS} {NEWS} the".lower()
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *sorted(set(re.findall(r"\w+|\S", text))),
    ]
    (folder / "vocab.txt").write_text("\n".join(words))
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "max_position_embeddings": 40}
    config = BertConfig(vocab_size=len(words), num_hidden_layers=2, num_attention_heads=2, **sizes)
    BertModel(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs") / "mind"
    bigfair("simulate", "--out", folder, "--users", 600, "--articles", 600)
    return folder


@pytest.fixture(scope="session")
def dataset(tmp_path_factory, logs, backbone):
    folder = tmp_path_factory.mktemp("datasets") / "simulated"
    splits = ["--train", logs / "train", "--test", logs / "dev"]
    bigfair("etl", "mind", *splits, "--out", folder, "--tokenizer", backbone)
    return folder


@pytest.fixture(scope="session")
def planted(tmp_path_factory, backbone):
    """Each user clicks one of three topics, which one word of a title gives away."""
    chance, folder = random.Random(0), tmp_path_factory.mktemp("planted")
    topics, filler = ["quarterback", "pasta", "senator"], ["the", "new", "best", "morning", "after"]
    news = [
        [f"N{n}", "all", "", " ".join(chance.sample([topics[n % 3], *chance.sample(filler, 3)], 4))]
        for n in range(90)
    ]

    def impression(number):
        user = chance.randrange(60)
        own = [f"N{n}" for n in range(user % 3, 90, 3)]
        others = [f"{row[0]}-0" for row in news if row[0] not in own]
        shown = [f"{chance.choice(own)}-1", *chance.sample(others, 5)]
        history = chance.sample(own, chance.randint(1, 10))
        return [str(number), f"U{user}", "2019-11-09 12:00", " ".join(history), " ".join(shown)]

    train, test = (
        mind_folder(folder / name, [impression(number) for number in range(size)], news)
        for name, size in (("train", 700), ("test", 100))
    )
    splits = ["--train", train, "--test", test]
    bigfair("etl", "mind", *splits, "--out", folder / "dataset", "--tokenizer", backbone)
    return folder / "dataset"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, backbone):
    """The flags of a training run that takes seconds."""
    settings = {"attention_heads": 2, "log_every": 1, "patience": 0, "lr": 1e-3, "batch_size": 8}
    config = config_file(tmp_path_factory.mktemp("config") / "tiny.toml", **settings)
    return ["--config", config, "--backbone", backbone]


@pytest.fixture(scope="session")
def runs(tmp_path_factory, dataset, tiny):
    """A run without BigFair and one with it, each with three checkpoints and test scores."""
    folder = tmp_path_factory.mktemp("runs")
    for name, drop_ratio in (("plain", 0), ("fair", 0.5)):
        flags = ["--max-steps", 30, "--eval-every", 10, "--drop-ratio", drop_ratio]
        bigfair("train", dataset, "--out", folder / name, *tiny, *flags)
        bigfair("score", folder / name)
    return folder / "plain", folder / "fair"


@pytest.fixture(scope="session")
def site(tmp_path_factory, backbone):
    return newsroom.build(tmp_path_factory.mktemp("site"), newsroom.events(), backbone)


@pytest.fixture(scope="session")
def ranked(tmp_path_factory, site, tiny):
    """A scored run with a ranker."""
    run = tmp_path_factory.mktemp("ranked") / "run"
    bigfair("train", site, "--out", run, *tiny, *newsroom.FLAGS)
    bigfair("score", run)
    return run


@pytest.fixture(scope="session")
def model(tmp_path_factory, dataset, tiny):
    """A model with frozen layers and popularity. Its run lies beside it, with test scores."""
    folder = tmp_path_factory.mktemp("served")
    flags = ["--trainable-layers", 1, "--popularity", "--max-steps", 30, "--eval-every", 15]
    bigfair("train", dataset, "--out", folder / "run", *tiny, *flags)
    bigfair("score", folder / "run")
    bigfair("export", folder / "run", "--out", folder / "exported")
    return shutil.move(folder / "exported", folder / "moved")


@pytest.fixture(scope="session")
def earlier_model(tmp_path_factory, model, dataset):
    """The same weights, with counts that end before the test day."""
    folder = tmp_path_factory.mktemp("earlier")
    earlier = without_the_test(Dataset.open(dataset), folder / "dataset")
    bigfair("export", model.parent / "run", "--dataset", earlier, "--out", folder / "model")
    return folder / "model"


@pytest.fixture(scope="session")
def day(model):
    """The test day's impressions in order of time, each with the scores that `score` gave."""
    return first_test_day(Run.open(model.parent / "run"))


@pytest.fixture(scope="session")
def news(model):
    return pq.read_table(model / "news.parquet").to_pydict()


@pytest.fixture
def recommender(model):
    from bigfair import Recommender

    return Recommender.load(model)


@pytest.fixture
def tiny_with(tmp_path, tiny):
    """The flags of `tiny`, with more settings."""

    def flags(**settings):
        file = tmp_path / f"settings-{len(list(tmp_path.glob('*.toml')))}.toml"
        config_file(file, **tomllib.loads(tiny[1].read_text()) | settings)
        return ["--config", file, *tiny[2:]]

    return flags


@pytest.fixture
def far_time_zone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "NZST-12")
        time.tzset()
        yield
    time.tzset()
