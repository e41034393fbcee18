"""A loaded model, kept in step with the articles that the service has added and removed."""

from bigfair.model.stored import stored_architecture
from bigfair.serve.promotion import load_and_try
from bigfair.serve.ranking.arguments import microseconds_of
from bigfair.serve.state.entries import AddedArticle, Edits
from bigfair.store.model import ModelFolder


class ServedModel:
    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        self.recommender = load_and_try(folder)
        self._exported = {each.news_id: each for each in self.recommender.list_news()}
        self._reads_abstracts = stored_architecture(folder.record.architecture).reads_abstracts
        self._applied = Edits()

    def apply(self, edits: Edits) -> None:
        """It encodes only what has changed since the last call."""
        if (before := self._applied) is edits:
            return
        fresh = {
            news_id: article
            for news_id, article in edits.added.items()
            if article is not before.added.get(news_id) and self._is_needed(news_id, article)
        }
        if fresh:
            articles = fresh.values()
            texts = [
                [getattr(each, name) for each in articles]
                for name in ("title", "category", "abstract")
            ]
            dates = [
                microseconds_of(each.published) if each.published else None for each in articles
            ]
            self.recommender.add_columns(list(fresh), texts, dates, [e.is_dated for e in articles])
        crowded_out = before.added.keys() - edits.added.keys() - self._exported.keys()
        self.recommender.remove_news(crowded_out | (edits.removed.keys() - before.removed.keys()))
        self._applied = edits

    def _is_needed(self, news_id: str, article: AddedArticle) -> bool:
        if news_id in self._applied.added or news_id in self._applied.removed:
            return article != self._applied.added.get(news_id)
        return not self._came_with_export(news_id, article)

    def _came_with_export(self, news_id: str, article: AddedArticle) -> bool:
        """As most of what was added on earlier days has, which spares encoding it again."""
        exported = self._exported.get(news_id)
        if not exported or (exported.title, exported.category) != (article.title, article.category):
            return False
        if article.abstract and self._reads_abstracts:  # An export keeps none to compare.
            return False
        return exported.published == article.published or bool(
            exported.published and not article.is_dated
        )
