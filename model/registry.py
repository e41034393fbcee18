"""Models and loss terms by name: ours, and those of plugins that the user has named."""

import runpy
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from bigfair.core.errors import InputError
from bigfair.model.architecture import Architecture, Model
from bigfair.model.losses import LossTerm
from bigfair.model.names import UserEncoderName
from bigfair.model.network import Network, UserEncoder
from bigfair.model.news.category import WithCategory
from bigfair.model.news.cnn import CnnTitleEncoder
from bigfair.model.news.language_model import LanguageModelEncoder
from bigfair.model.news.self_attention import AttentionTitleEncoder
from bigfair.model.news.two_views import naml_encoder
from bigfair.model.users.fastformer import FastformerUserEncoder
from bigfair.model.users.gru import GruUserEncoder
from bigfair.model.users.miner import MinerUserEncoder
from bigfair.model.users.pooling import PoolingUserEncoder
from bigfair.model.users.self_attention import AttentionUserEncoder

Entry = TypeVar("Entry")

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


def register_model(name: str, model: Model) -> None:
    if name in BUILT_IN:
        raise ValueError(f"{name} is built in. Give your model another name")
    _models[name] = model


def register_loss(name: str, term: LossTerm) -> None:
    if name in ("click", "distillation", "student_click"):
        raise ValueError(f"the {name} loss is built in. Give your term another name")
    _loss_terms[name] = term


def find_model(name: str) -> Model:
    return _find("model", name, _models)


def find_loss(name: str) -> LossTerm:
    return _find("loss term", name, _loss_terms)


def build_network(architecture: Architecture, dropout: float) -> Network:
    """The named model, with the run's choice of user encoder and of categories."""
    model = find_model(architecture.model)
    if architecture.user_encoder:
        model = replace(model, user=USER_ENCODERS[architecture.user_encoder])
    network = model.network(architecture, dropout)
    if architecture.categories and not model.uses_categories:
        network.news = WithCategory(network.news, architecture.categories)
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
        try:
            runpy.run_path(str(file), run_name=file.stem)
        except Exception as error:  # It is the user's code, and may raise anything.
            own = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)]
            place = f"{file}, line {own[-1].lineno}" if own else file
            raise InputError(
                f"{place}: {type(error).__name__}: {error}. Mend the plugin."
            ) from error
