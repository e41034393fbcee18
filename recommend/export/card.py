"""An exported model's card: what it computes, and how well it served cold and heavy users."""

import json

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined

from bigfair.core.console import duration, points
from bigfair.model.network import ManyVectorUserEncoder
from bigfair.model.popularity import AdaptiveMix
from bigfair.model.registry import build_network
from bigfair.model.stored import read_weights, stored_architecture
from bigfair.signals import facts, totals
from bigfair.store import Dataset
from bigfair.store.model import ModelRecord
from bigfair.store.run import Run, Selection

# No escaping: all that a user wrote goes into one indented block, as JSON.
CARDS = Environment(
    loader=PackageLoader(__package__, "."),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)

_HISTORIES = (0, 1, 3, 5, 10, 20, 50)


def model_card(
    record: ModelRecord, run: Run, step: int, dataset: Dataset, cold_threshold: int | None
) -> str:
    architecture = stored_architecture(run.record.architecture)
    network = build_network(architecture, dropout=0.0).requires_grad_(False)
    network.load_state_dict(read_weights(run.weights(step)))
    threshold = dataset.manifest.cold_threshold if cold_threshold is None else cold_threshold
    validated = Selection(cold_threshold=cold_threshold).validated(run, step)
    results = {"Validation": [validated.overall, validated.heavy, validated.cold]}
    tested = run.scores(dataset.identity("test"), step)
    if dataset.has_labels("test") and tested.is_complete():
        results["Test"] = list(tested.aucs(threshold).values())
    caveats, mixing, delay = [*dataset.manifest.caveats, *run.record.notes], {}, None
    if run.uses_popularity:
        delay = duration(dataset.require_popularity().delay_seconds)
        caveats.append(dataset.popularity_caveat("test" if "Test" in results else "valid"))
    if network.popularity:
        weights = network.popularity.weights(torch.tensor(_HISTORIES)).tolist()
        mixing = dict(zip(_HISTORIES, weights, strict=True))
    trust = []
    if isinstance(network.popularity, AdaptiveMix):
        trust = network.popularity.trust(torch.tensor(_HISTORIES)).tolist()
    settings = {"run": run.location.name, "checkpoint": step} | record.settings
    return CARDS.get_template("card.md.jinja").render(
        size=network.news.size,
        threshold=threshold,
        results={split: [points(auc) for auc in aucs] for split, aucs in results.items()},
        caveats=caveats,
        mixing=mixing,
        trust=trust,
        has_many_interests=isinstance(network.user, ManyVectorUserEncoder),
        day=record.popularity_day,
        delay=delay,
        weighs_views=record.view_weights is not None,
        facts=facts,
        totals=totals,
        ranker=run.forests() if run.has_ranker else None,
        blend=run.blends(step).whole if run.has_ranker else None,
        settings=json.dumps(settings, indent=1).splitlines(),
    )
