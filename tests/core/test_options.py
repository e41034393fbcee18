"""One declaration gives a command, a function, their help and their checks."""

import inspect
import pydoc
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pytest
import typer
from typer.testing import CliRunner

from bigfair import api
from bigfair.core.command_line import add_command
from bigfair.core.options import (
    Argument,
    EventLogOptions,
    OneOrMany,
    Option,
    Options,
    command,
    command_of,
    fields_of,
    listed,
)
from bigfair.store.location import Location
from support import ROOT, refused, scores_table

FUNCTIONS = [name for name in api.__all__ if hasattr(getattr(api, name), "command")]


@dataclass(frozen=True)
class CountOptions(Options):
    files: Annotated[OneOrMany, Argument("What to count.", "FILE...", repeats=True)]
    _: KW_ONLY
    most_lines: Annotated[int, Option("Stop after this many.", ge=1)] = 7
    share: Annotated[float, Option("Of each file.", gt=0, le=1)] = 1.0
    quiet: Annotated[bool, Option("Say less.")] = False


@command(CountOptions, show=lambda counted, _: print(counted))
def count(options):
    """Count lines.

    Example:
        count("a.txt")
    """
    return listed(options.files), options.most_lines, options.share, options.quiet


def test_a_field_becomes_a_flag_and_a_keyword_with_its_help():
    add_command(app := typer.Typer(), count)
    printed = CliRunner().invoke(app, ["a", "b", "--most-lines", "3", "--quiet"]).output
    assert printed == "(['a', 'b'], 3, 1.0, True)\n"
    assert count("a", Path("b"), most_lines=3, quiet=True) == (["a", "b"], 3, 1.0, True)

    for_the_shell = CliRunner().invoke(app, ["--help"]).output
    assert "Stop after this many." in for_the_shell and "Example" not in for_the_shell
    for_python = pydoc.render_doc(count, renderer=pydoc.plaintext)
    for part in ("most_lines: int = 7", "most_lines: Stop after this many.", 'count("a.txt")'):
        assert part in for_python


def test_numpys_numbers_whole_floats_and_generators_are_taken_and_none_is_the_default():
    given = count((n for n in "ab"), most_lines=np.int64(2), share=np.float32(0.5), quiet=np.True_)
    assert repr(given) == "(['a', 'b'], 2, 0.5, True)"
    assert repr(count("a", most_lines=2.0, share=1, quiet=None)) == "(['a'], 2, 1.0, False)"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"most_lines": "3"}, "most_lines should be a valid integer, but is '3'."),
        ({"most_lines": 2.5}, "most_lines should be a valid integer, but is 2.5."),
        ({"most_lines": True}, "most_lines should be a valid integer, but is True."),
        ({"most_lines": 0}, "most_lines should be greater than or equal to 1, but is 0."),
        ({"share": 10**400}, "share should be a finite number"),
        ({"share": float("nan")}, "share should be a finite number, but is nan."),
        ({"quiet": "no"}, "quiet should be true or false, but is 'no'."),
        ({"files": 5}, "files should be text or a path or a list of such values, but is 5."),
        ({"files": ["a", None]}, "files should be text"),
        ({"files": b"a"}, "files should be text"),
        ({"files": np.array("a")}, "files cannot be array("),
        ({"files": None}, "files is missing. What to count."),
        ({"most_line": 1}, "there is no option most_line. Did you mean most_lines?"),
    ],
)
def test_a_wrong_value_is_named_with_what_it_should_be(keywords, message):
    with pytest.raises(api.InputError) as error:
        count(**{"files": "a"} | keywords)
    assert str(error.value).startswith(message)


def test_the_command_line_names_the_flag():
    assert refused("simulate", "--out", "x", "--users", 3).startswith("--users should be greater")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function_refuses_a_value_of_no_use_for_each_typed_option(name):
    function = getattr(api, name)
    declared = fields_of(command_of(function).options)
    assert list(inspect.signature(function).parameters) == [each.name for each in declared]
    assert "Example:" in function.__doc__
    required = {each.name: 10 if each.type is int else "x" for each in declared if each.is_required}
    for each in declared:
        if each.type is not Any and each.option.convert is not str:
            with pytest.raises(api.InputError, match=rf"^(--)?{each.name} "):
                function(**required | {each.name: object()})


def test_a_setting_that_equals_its_default_still_overrides_a_preset():
    options = command_of(api.train).options.of(
        {"dataset": "d", "out": "o", "lr": 3e-6, "seed": None}
    )
    assert options.chosen_settings() == {"lr": 3e-6}


def test_one_tokenizers_name_is_not_read_letter_by_letter(tmp_path):
    (tmp_path / "news.csv").write_text("news_id,title\nN1,A title\n")
    (tmp_path / "events.csv").write_text("user_id,news_id,time\nU1,N1,2024-03-05 10:00\n")
    tables = tmp_path / "events.csv", tmp_path / "news.csv"
    with pytest.raises(api.InputError, match=r"^\./no-model: no such folder"):
        api.etl_events(*tables, tmp_path / "out", tokenizer="./no-model")


def test_none_keeps_its_meaning_where_it_has_one(tmp_path):
    (news := tmp_path / "news.csv").write_text("news_id,title\nA,one\nB,two\nC,three\n")
    ask = partial(api.recommend, ROOT / "tests/stored/1/model", news=news)
    assert len(ask(top=None)) > len(ask()) == 10


def test_a_location_numpys_day_and_a_stream_of_batches_are_taken_whole(tmp_path):
    assert count(Location.of(tmp_path))[0] == [str(tmp_path)]
    assert EventLogOptions(since=np.datetime64("2024-03-05")).since == "2024-03-05"
    table = pa.table(scores_table(users=40))
    assert api.audit(scores=table.to_reader(100)).to_dict() == api.audit(scores=table).to_dict()
