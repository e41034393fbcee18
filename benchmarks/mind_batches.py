"""Training batches straight from a MIND folder, for a machine that has no Spark."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from bigfair.core.hashing import mix
from bigfair.core.histories import HISTORY_LIMIT
from bigfair.core.tokenizer import TITLE_TOKENS, load_tokenizer
from bigfair.model.titles import Titles
from bigfair.train.data.samples import HistoryDropout, Samples, draw_order, draw_samples


def _rows(file: Path) -> list[list[str]]:
    return [line.split("\t") for line in file.read_text("utf-8").split("\n") if line]


class MindBatches:
    def __init__(self, folder: Path, backbone: str) -> None:
        news, tokenizer = _rows(folder / "news.tsv"), load_tokenizer(backbone)
        tokenizer.enable_truncation(TITLE_TOKENS)
        ids = [each.ids for each in tokenizer.encode_batch([row[3] for row in news])]
        self.titles = Titles.of(pa.table({"token_ids": ids, "has_article": [True] * len(ids)}))
        index, samples = {row[0]: number for number, row in enumerate(news)}, []
        # As a dataset stores them: by day, with a user's rows together.
        logged = sorted(_rows(folder / "behaviors.tsv"), key=lambda r: (r[2].split()[0], r[1]))
        for _, user, _, history, shown in logged:
            past = [index[each] for each in history.split()[-HISTORY_LIMIT:]]
            clicks, others = (
                [index[each[:-2]] for each in shown.split() if each[-1] == label] for label in "10"
            )
            row = {"user_id": user, "history": past, "non_clicks": others, "cold": len(past) <= 5}
            samples += [row | {"click": click} for click in clicks if others]
        self._table = pa.Table.from_pylist(samples)

    def first(self, batches: int, size: int, group_by_user: bool) -> list[Samples]:
        """An epoch's first batches, drawn as training draws them, with BigFair's drops."""
        keys = mix(0, 0, np.arange(self._table.num_rows))
        rows = draw_order(self._table, keys, group_by_user)[: batches * size]
        if len(rows) < batches * size:
            raise SystemExit(f"error: the log has {len(rows):,} samples, not {batches * size:,}.")
        samples = draw_samples(
            self._table.take(rows), rows, keys[rows], self.titles.has_article, HistoryDropout(0.5)
        )
        return [samples[first : first + size] for first in range(0, len(rows), size)]

    def typical(self, batches: int, size: int) -> list[Samples]:
        """Those of an epoch's first 200 whose distinct titles have nearest the mean of tokens.

        That count varies so much between batches that the first few would misstate an epoch.
        """
        drawn = self.first(max(batches, min(200, self._table.num_rows // size)), size, False)
        lengths = self.titles.tokens.lengths
        tokens = np.array([lengths[np.unique(samples.news())].sum() for samples in drawn])
        return [drawn[place] for place in np.abs(tokens - tokens.mean()).argsort()[:batches]]
