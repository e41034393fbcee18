"""What the checks need to know of a part, counted while it is written."""

import numpy as np
import pyarrow as pa

from bigfair.core.ragged import Array, Ragged, ranges
from bigfair.store.manifest import HealthCounts


def count_for_health(impressions: pa.Table, has_article: Array) -> HealthCounts:
    history, shown, labels = (
        Ragged.from_arrow(impressions[name]) for name in ("history", "candidates", "labels")
    )
    labelled = Ragged(shown.values[ranges(shown.starts, labels.lengths)], labels.lengths)
    clicks, non_clicks = labelled.where(labels.values > 0), labelled.where(labels.values == 0)
    controls = non_clicks.where(non_clicks.places == 0)
    is_alone = non_clicks.lengths == 0
    return HealthCounts(
        candidates=len(shown.values),
        untitled_candidates=int((~has_article[shown.values]).sum()),
        history_ids=len(history.values),
        untitled_history_ids=int((~has_article[history.values]).sum()),
        clicks_in_history=_count_in_own_history(clicks, history),
        controls=len(controls.values),
        controls_in_history=_count_in_own_history(controls, history),
        lone_rereads=_count_in_own_history(clicks.where(is_alone[clicks.rows]), history),
    )


def _count_in_own_history(news: Ragged, history: Ragged) -> int:
    own = history.take(news.rows)
    return len(np.unique(own.rows[own.values == news.values[own.rows]]))
