"""The part of a history that a model is fed."""

import pyarrow as pa

from bigfair.core.ragged import Array, Ragged

HISTORY_LIMIT = 50


def latest(histories: Ragged, clicks: int | Array = HISTORY_LIMIT) -> Ragged:
    """Histories are oldest first."""
    return histories.where(histories.lengths[histories.rows] - histories.places <= clicks)


def fed_history(table: pa.Table, has_article: Array) -> tuple[Array, Array]:
    """Padded histories and their mask. A click on an id with no article is not fed to the model."""
    history = Ragged.from_arrow(table["history"])
    return history.where(has_article[history.values]).padded(HISTORY_LIMIT)
