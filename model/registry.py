"""Models, loss terms and students by name: ours, and those of plugins that the user has named."""

import ast
import runpy
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from bigfair.core.errors import InputError
from bigfair.core.hashing import digest_of
from bigfair.core.ragged import Array
from bigfair.model.encoders import (
    AttentionTitleEncoder,
    AttentionUserEncoder,
    CnnTitleEncoder,
    FastformerUserEncoder,
    GruUserEncoder,
    LanguageModelEncoder,
    MinerUserEncoder,
    PoolingUserEncoder,
    WithCategory,
    naml_encoder,
)
from bigfair.model.losses import LossTerm
from bigfair.model.names import BIGFAIR_STUDENT, UserEncoderName
from bigfair.model.network import Architecture, Model, Network, UserEncoder

Entry = TypeVar("Entry")
# Which clicks the student sees, as [samples, 50], oldest first. It is given those that the teacher
# sees, a number in [0, 1) for each that depends on the seed, epoch and sample alone, and P.
Student = Callable[[Array, Array, float], Array]

USER_ENCODERS: dict[UserEncoderName, Callable[[Architecture, int], UserEncoder]] = {
    "pooling": lambda _, size: PoolingUserEncoder(size),
    "self-attention": AttentionUserEncoder,
    "gru": GruUserEncoder,
    "fastformer": FastformerUserEncoder,
    "miner": MinerUserEncoder,
}
BUILT_IN = {
    "plm-nr": Model(LanguageModelEncoder, USER_ENCODERS["pooling"], reads="backbone"),
    "naml": Model(naml_encoder, USER_ENCODERS["pooling"], uses_categories=True),
    "lstur": Model(CnnTitleEncoder, USER_ENCODERS["gru"], uses_user_ids=True),
    "nrms": Model(AttentionTitleEncoder, USER_ENCODERS["self-attention"]),
}

_models = dict(BUILT_IN)
_loss_terms: dict[str, LossTerm] = {}
_students: dict[str, Student] = {}
_files: dict[str, Path] = {}  # that registered each, by a name such as "model fading"
_digests: dict[Path, str] = {}  # of each plugin's code, as it was when it ran


def register_model(name: str, model: Model) -> None:
    if name in BUILT_IN:
        raise ValueError(f"{name} is built in. Give your model another name")
    _models[name] = model


def register_loss(name: str, term: LossTerm) -> None:
    if name in ("click", "distillation"):
        raise ValueError(f"the {name} loss is built in. Give your term another name")
    _loss_terms[name] = term


def register_student(name: str, student: Student) -> None:
    if name.lower() == BIGFAIR_STUDENT:
        raise ValueError(f"{name} is built in. Give your student another name")
    _students[name] = student


def find_model(name: str) -> Model:
    return _find("model", name, _models)


def find_loss(name: str) -> LossTerm:
    return _find("loss term", name, _loss_terms)


def find_student(name: str) -> Student | None:
    """None for BigFair's."""
    return _find("student", name, {BIGFAIR_STUDENT: None} | _students)


def code_of(model: str, student: str, loss_terms: Iterable[str]) -> dict[str, str]:
    """For each of these that a plugin's file defines, a digest of that plugin's code."""
    used = [f"model {model}", f"student {student}", *(f"loss term {name}" for name in loss_terms)]
    return {each: _digests[_files[each]] for each in used if each in _files}


def build_network(architecture: Architecture, dropout: float) -> Network:
    """The named model, with the run's choice of user encoder and of categories."""
    model = find_model(architecture.model)
    if architecture.user_encoder:
        model = replace(model, user=USER_ENCODERS[architecture.user_encoder])
    network = model.network(architecture, dropout)
    if architecture.categories and not model.uses_categories:
        network.news = WithCategory(network.news, architecture.categories)
    if architecture.cosine_scale:
        network.score_by_cosine(architecture.cosine_scale)
    return network


def _find(kind: str, name: str, known: Mapping[str, Entry]) -> Entry:
    if name not in known:
        choice = f"Choose one of {', '.join(known)}, or name" if known else "Name"
        raise InputError(
            f"there is no {kind} {name!r}. {choice} the file that defines it with --plugin.\n"
            "A stored run never loads code by itself."
        )
    return known[name]


def load_plugins(files: Iterable[Path]) -> None:
    """Run each file, so that it registers what it defines."""
    for file in files:
        if not file.is_file():
            raise InputError(f"{file}: no such file. Check the path of --plugin.")
        before = _registered()
        try:
            runpy.run_path(str(file), run_name=file.stem)
        except Exception as error:  # It is the user's code, and may raise anything.
            own = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)]
            place = f"{file}, line {own[-1].lineno}" if own else file
            raise InputError(
                f"{place}: {type(error).__name__}: {error}. Mend the plugin."
            ) from error
        _files.update({n: file for n, entry in _registered().items() if entry is not before.get(n)})
        _digests[file] = digest_of(b"\0".join(each.read_bytes() for each in _sources_of(file)))


def _registered() -> dict[str, object]:
    kinds: dict[str, Mapping[str, object]]
    kinds = {"model": _models, "student": _students, "loss term": _loss_terms}
    return {f"{kind} {name}": each for kind, known in kinds.items() for name, each in known.items()}


def _sources_of(plugin: Path) -> list[Path]:
    """The file, and all that it imports from its own folder, directly or not."""
    found = [plugin.resolve()]
    for file in found:
        for stem in _imported_by(file, found[0].parent):
            paths = Path(f"{stem}.py"), stem / "__init__.py"
            found += [path for path in paths if path.is_file() and path not in found]
    return found


def _imported_by(file: Path, folder: Path) -> Iterator[Path]:
    """Where each module and package that it names would lie, without an ending."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            root = file.parents[level - 1] if level else folder
            for each in node.names:
                parts = f"{module}.{each.name}".strip(".").split(".")
                yield from (root.joinpath(*parts[:end]) for end in range(1, len(parts) + 1))
