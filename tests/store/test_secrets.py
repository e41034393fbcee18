"""No secret in a URI is stored, printed or part of a name. Nothing here calls a server."""

import pickle
import shutil
import sys

import pytest

from bigfair.core import uris
from bigfair.core.errors import InputError
from bigfair.core.uris import split_secret, without_secrets
from bigfair.jobs.nightly.job import run_step
from bigfair.jobs.nightly.settings import NightSettings
from bigfair.store.location import Location
from bigfair.store.manifest import Ingestion
from bigfair.store.production import Production, changing_production
from bigfair.store.run import Run
from bigfair.train.commands import train
from bigfair.train.presets import recorded
from bigfair.train.settings import TrainSettings
from support import ROOT, refused

STORE = "abfs://account@127.0.0.1:1/news"
TOKEN, LATER = "sv=2019-12-12&se=2030&sig=HUSH%2B1", "sv=2019-12-12&se=2031&sig=HUSH%2B2"


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.delenv(uris.SECRETS_VARIABLE, raising=False)
    monkeypatch.setattr(uris, "_remembered", remembered := {})
    return remembered.clear


@pytest.mark.parametrize(
    ("query", "kept"),
    [
        (f"?{TOKEN}", ""),
        (f"?{TOKEN}&enable_tls=false", "?enable_tls=false"),
        ("?tenant_id=t&client_id=c&client_secret=HUSH", ""),
        ("?client_id=c&credential_kind=cli", "?client_id=c&credential_kind=cli"),
        ("?scheme=http&access_key=HUSH&secret_key=HUSH&region=r", "?scheme=http&region=r"),
        ("?X-Amz-Credential=HUSH&X-Amz-Date=1&X-Amz-Signature=HUSH", ""),
        ("?endpoint_override=host%3A1&scheme=http", "?endpoint_override=host%3A1&scheme=http"),
    ],
)
def test_a_name_keeps_what_finds_the_server_and_no_secret(query, kept):
    place = Location.of(f"{STORE}/a{query}") / "b"
    assert place.uri == str(place) == f"{STORE}/a/b{kept}"
    assert "HUSH" not in repr(place)
    assert without_secrets(f"see {STORE}/a{query}: it failed") == f"see {STORE}/a{kept}: it failed"


def test_a_secret_goes_along_but_makes_no_other_place():
    old, new = (Location.of(f"{STORE}/a?{token}") for token in (TOKEN, LATER))
    assert old == new
    assert pickle.loads(pickle.dumps((old / "b").parent.resolved())).secret == TOKEN
    assert Location.of(f"{STORE}/a/b").secret == LATER
    assert Location.of(f"{STORE}/ab").secret == ""


@pytest.mark.parametrize(
    "uri",
    [
        "s3://key:HUSH@bucket/x",
        "s3://key:12/HUSH@bucket/x",
        "abfs://account:a/HUSH@127.0.0.1:1/x",
        "s3:/key:HUSH@bucket/x",
        "s3://key:a[HUSH]@bucket/x",
        "s3://key:a[HUSH@bucket/x",
        "s3://bucket/x?region=r&endpoint_override=127.0.0.1:1&secret_key=HUSH",
    ],
)
def test_a_refusal_quotes_no_secret(uri):
    assert "HUSH" not in refused("stats", uri)


def test_a_port_and_an_at_sign_in_a_path_are_no_password():
    assert Location.of("hdfs://127.0.0.1:8020/user/a@b").uri == "hdfs://127.0.0.1:8020/user/a@b"


def test_a_warm_start_is_the_same_under_another_token():
    old, new = (TrainSettings(init_from=f"{STORE}/run?{token}") for token in (TOKEN, LATER))
    assert recorded(old) == recorded(new) and old.init_from == f"{STORE}/run"
    assert Location.of(new.init_from).secret == LATER


def test_files_that_an_earlier_release_listed_with_tokens_keep_their_places():
    listed = [("a", TOKEN), ("b", TOKEN), ("a", LATER)]
    sources = {f"events {STORE}/{f}?{t}": {"stamp": str(n)} for n, (f, t) in enumerate(listed)}
    rest = {"days": {}, "late_rows": 0, "histories": [], "open_events": [], "current_news": {}}
    found = Ingestion(end=1, settled=1, sources=sources, **rest)
    assert [each.stamp for each in found.sources.values()] == ["0", "1", "2"]
    assert list(found.sources)[1:] == [f"events {STORE}/b", f"events {STORE}/a"]
    assert "HUSH" not in found.model_dump_json()


def test_a_run_says_how_to_give_its_datasets_secret(tmp_path, new_process, monkeypatch):
    run = Run.open(shutil.copytree(ROOT / "tests/stored/1/runs/nrms", tmp_path / "run"))
    name = Location.of(f"{STORE}/dataset?{TOKEN}").stored_name
    run.update(dataset=run.record.dataset.model_copy(update={"uri": name}))
    new_process()
    assert "HUSH" not in (tmp_path / "run/run.json").read_text()
    with pytest.raises(InputError, match=r"BIGFAIR_SIGNED_URIS.*--dataset"):
        run.dataset()
    monkeypatch.setenv(uris.SECRETS_VARIABLE, f"{STORE}-2?{TOKEN} {STORE}?{LATER}")
    assert run.dataset_location.secret == LATER


def test_a_stored_place_takes_its_holders_secret_only_in_one_container():
    holder = Location.of(f"{STORE}/run?{LATER}")
    assert Location.stored(f"{STORE}/dataset#signed", holder).secret == LATER
    assert Location.stored(f"{STORE}/dataset?{TOKEN}", holder).secret == LATER
    assert Location.stored(f"{STORE}/dataset", holder).secret == ""
    assert Location.stored(f"{STORE}-2/dataset#signed", holder).secret is None
    assert Location.stored(f"{STORE}-2/dataset?{TOKEN}", holder).secret == TOKEN


@pytest.mark.parametrize("field", ["blob_storage_authority", "dfs_storage_authority"])
def test_a_secret_is_not_lent_to_the_same_path_on_another_server(field):
    holder = Location.of(f"{STORE}?{TOKEN}")
    elsewhere = f"{STORE}/dataset?{field}=127.0.0.1:2"
    assert Location.of(elsewhere).secret == ""
    assert Location.stored(f"{elsewhere}#signed", holder).secret is None
    Location.of(f"{STORE}?{field}=127.0.0.1%3A2&{LATER}")
    assert Location.of(elsewhere).secret == LATER
    assert Location.of(f"{STORE}/dataset").secret == TOKEN


def test_a_child_process_finds_the_same_secrets_as_its_parent(new_process, monkeypatch):
    monkeypatch.setenv(uris.SECRETS_VARIABLE, f"{STORE}/a%20b/run?{TOKEN} {STORE}/c?{TOKEN}")
    Location.of(f"{STORE}/a b?{LATER}")
    expected = {f"{STORE}/a b/run": LATER, f"{STORE}/c/run": TOKEN, f"{STORE}/d": ""}
    assert {uri: Location.of(uri).secret for uri in expected} == expected
    inherited = uris.environment_with_secrets()[uris.SECRETS_VARIABLE]
    new_process()
    monkeypatch.setenv(uris.SECRETS_VARIABLE, inherited)
    assert {uri: Location.of(uri).secret for uri in expected} == expected


def test_a_production_folder_names_a_model_once_and_without_its_token(tmp_path):
    for token in (TOKEN, LATER):
        with changing_production(Location.of(tmp_path)) as production:
            production.promote(Location.of(f"{STORE}/model?{token}"))
    assert [each.uri for each in Production.read(Location.of(tmp_path)).models] == [
        f"{STORE}/model"
    ]
    assert not any(b"HUSH" in file.read_bytes() for file in tmp_path.rglob("*.json"))


def test_a_launcher_gets_the_secret_but_cannot_print_it(tmp_path, capfd):
    echo = (
        f"import sys; print(sys.argv); print(*sys.argv, file=open({str(tmp_path / 'got')!r}, 'w'))"
    )
    launchers = {"gpus": [sys.executable, "-S", "-c", echo]}
    night = NightSettings(events="e", news="n", store="s", launchers=launchers)
    run_step(night, train, Location.of(f"{STORE}?{TOKEN}") / "run")
    assert split_secret((tmp_path / "got").read_text().split()[-1]) == (f"{STORE}/run", TOKEN)
    assert f"'{STORE}/run']" in capfd.readouterr().out
