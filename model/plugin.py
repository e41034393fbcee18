"""All that a plugin needs. docs/guides/extend.md has an example."""

from bigfair.model.attention import AdditivePooling
from bigfair.model.encoders import WordEmbeddings
from bigfair.model.losses import Prediction
from bigfair.model.network import Architecture, Histories, Model, NewsEncoder, UserEncoder
from bigfair.model.registry import find_model, register_loss, register_model, register_student
from bigfair.model.titles import PackedTitles

__all__ = [
    "AdditivePooling",
    "Architecture",
    "Histories",
    "Model",
    "NewsEncoder",
    "PackedTitles",
    "Prediction",
    "UserEncoder",
    "WordEmbeddings",
    "find_model",
    "register_loss",
    "register_model",
    "register_student",
]
