"""All that a release's docs show is still there, but for what CHANGELOG.md lists as removed.

Take a name out of a file of `released/` only together with its line in the changelog.
"""

import inspect
import json
from pkgutil import resolve_name

import pytest
from fastapi.testclient import TestClient
from typer.main import get_command

from bigfair import cli
from bigfair.serve.app import build_app
from bigfair.serve.options import ServeOptions
from support import ROOT


@pytest.fixture(params=sorted((ROOT / "tests/released").glob("*.json")), ids=lambda file: file.stem)
def released(request):
    return json.loads(request.param.read_text())


def test_every_command_has_its_flags(released):
    for words, flags in released["commands"].items():
        command = get_command(cli.app)
        for word in words.split()[1:]:
            command = command.commands[word]
        offered = {flag for each in command.params for flag in each.opts + each.secondary_opts}
        assert set(flags) <= offered, words


def test_every_function_takes_its_arguments_by_place_and_by_keyword(released):
    for name, earlier in released["functions"].items():
        parameters = dict(inspect.signature(resolve_name(name)).parameters)
        parameters.pop("self", None)
        by_place = [n for n, each in parameters.items() if each.kind == each.POSITIONAL_OR_KEYWORD]
        assert by_place[: len(earlier["by_place"])] == earlier["by_place"], name
        assert set(earlier["by_keyword"]) <= parameters.keys(), name
        for added in parameters.keys() - {*earlier["by_place"], *earlier["by_keyword"]}:
            new = parameters[added]
            is_variadic = new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD)
            assert is_variadic or new.default is not new.empty, name
    assert all(inspect.isclass(resolve_name(name)) for name in released["classes"])


def test_every_route_takes_its_fields(released, tmp_path):
    options = ServeOptions(ROOT / "tests/stored/1/model", state=tmp_path / "state.db")
    with TestClient(build_app(options)) as client:
        schema = client.get("/openapi.json").json()
    for route, fields in released["routes"].items():
        method, path = route.split()
        operation = schema["paths"][path][method.lower()]
        if fields:
            body = operation["requestBody"]["content"]["application/json"]["schema"]
            named = schema["components"]["schemas"].get(body.get("$ref", "").split("/")[-1], body)
            assert set(fields) <= named["properties"].keys(), route
