"""Models, loss terms and students by name: ours, and those of plugins that the user has named."""

import ast
import runpy
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, cast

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
from bigfair.model.network import (
    AdaptiveMix,
    Architecture,
    Model,
    Network,
    PopularityMix,
    UserEncoder,
)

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

_entries: dict[tuple[str, str], Any] = {("model", name): each for name, each in BUILT_IN.items()}
_entries["student", BIGFAIR_STUDENT] = None  # It is drawn with the samples.
_files: dict[tuple[str, str], Path] = {}  # of the plugin that registered each entry
_digests: dict[Path, str] = {}  # of each plugin's code, as it was when it ran


def register_model(name: str, model: Model) -> None:
    if name in BUILT_IN:
        raise ValueError(f"{name} is built in. Give your model another name")
    _entries["model", name] = model


def register_loss(name: str, term: LossTerm) -> None:
    if name in ("click", "distillation", "short_history"):
        raise ValueError(f"the {name} loss is built in. Give your term another name")
    _entries["loss term", name] = term


def register_student(name: str, student: Student) -> None:
    if name.lower() == BIGFAIR_STUDENT:
        raise ValueError(f"{name} is built in. Give your student another name")
    _entries["student", name] = student


def find_model(name: str) -> Model:
    return cast(Model, registered("model", name))


def registered(kind: Literal["model", "loss term", "student"], name: str) -> Any:
    if (kind, name) not in _entries:
        known = ", ".join(other for its_kind, other in _entries if its_kind == kind)
        choice = f"Choose one of {known}, or name" if known else "Name"
        raise InputError(
            f"there is no {kind} {name!r}. {choice} the file that defines it with --plugin.\n"
            "A stored run never loads code by itself."
        )
    return _entries[kind, name]


def code_of(model: str, student: str, loss_terms: Iterable[str]) -> dict[str, str]:
    """For each of these that a plugin's file defines, a digest of that plugin's code."""
    used = [("model", model), ("student", student), *(("loss term", name) for name in loss_terms)]
    return {" ".join(each): _digests[_files[each]] for each in used if each in _files}


def build_network(architecture: Architecture, dropout: float) -> Network:
    """The named model, with the run's choices. The order decides what a seed's weights are."""
    model, chosen = find_model(architecture.model), architecture.user_encoder
    news = model.news(architecture, dropout)
    user = (USER_ENCODERS[chosen] if chosen else model.user)(architecture, news.size)
    user.history_length = architecture.history_length
    mix = None
    if architecture.popularity:
        mix = AdaptiveMix() if architecture.has_adaptive_mix else PopularityMix()
    if architecture.categories and not model.uses_categories:
        news = WithCategory(news, architecture.categories)
    network = Network(news, user, mix)
    if architecture.cosine_scale:
        network.score_by_cosine(architecture.cosine_scale)
    return network


def load_plugins(files: Iterable[Path]) -> None:
    """Run each file, so that it registers what it defines."""
    for file in files:
        if not file.is_file():
            raise InputError(f"{file}: no such file. Check the path of --plugin.")
        before = dict(_entries)
        try:
            runpy.run_path(str(file), run_name=file.stem)
        except Exception as error:  # It is the user's code, and may raise anything.
            own = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)]
            place = f"{file}, line {own[-1].lineno}" if own else file
            raise InputError(
                f"{place}: {type(error).__name__}: {error}. Mend the plugin."
            ) from error
        _files.update({n: file for n, entry in _entries.items() if entry is not before.get(n)})
        _digests[file] = digest_of(b"\0".join(each.read_bytes() for each in _sources_of(file)))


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
