"""Remedies for cold readers, tried with a stand-in that trains in seconds.

python benchmarks/remedies.py DATASET SEEDS         all of them, on validation
python benchmarks/remedies.py DATASET SEEDS NAME... these, against the first, once on test

The stand-in is a title's mean word vector through one hidden layer, and additive pooling over the
history. Each remedy is set against BigFair seed by seed, at its best epoch on validation, both as
it is and with a running mean of its weights.
"""

import copy
import sys
from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F

from bigfair.core.ragged import Ragged
from bigfair.model.kernels import CpuLinear
from bigfair.model.losses import self_distillation_loss
from bigfair.store import Dataset
from bigfair.train.data.samples import days_to_train_on
from bigfair.train.settings import TrainSettings

DAYS, BATCH, SIZE, EPOCHS, PATIENCE = 90, 1_024, 64, 10, 2


@dataclass(frozen=True)
class Remedy:
    student: str | None = "random half"  # or "latest half", or "0 to 5"
    target: str = "teacher"  # what the student learns; or "click", or "mean teacher"
    cold_weight: float = 1.0
    non_clicks: int = 4
    weight_decay: float = 0.0
    rate: float = 1e-2
    fades: bool = False  # Older clicks count for less, by a learned power of their age.
    newcomer: str = "alone"  # or "added" to every reader, "shrunk" toward, or "taught" by all
    cosine_scale: float = 0.0


REMEDIES = {
    "BigFair": Remedy(),
    "No remedy": Remedy(student=None),
    "Three times the rate": Remedy(rate=3e-2),
    "Ten times the rate": Remedy(rate=1e-1),
    "The student keeps 0 to 5 clicks": Remedy(student="0 to 5"),
    "The student keeps the latest half": Remedy(student="latest half"),
    "The student learns the click": Remedy(target="click"),
    "Cold samples weigh 3, with no student": Remedy(student=None, cold_weight=3),
    "The running mean is the teacher": Remedy(target="mean teacher"),
    "Older clicks fade": Remedy(fades=True),
    "The newcomer's vector is added to all": Remedy(newcomer="added"),
    "Short histories shrink toward it": Remedy(newcomer="shrunk"),
    "It learns from all samples": Remedy(newcomer="taught"),
    "Weight decay": Remedy(weight_decay=0.3),
    "16 non-clicks": Remedy(non_clicks=16),
    "Cosine": Remedy(cosine_scale=6),
    "Cosine, at three times the rate": Remedy(cosine_scale=6, rate=3e-2),
    "Cosine, with no student": Remedy(cosine_scale=6, student=None),
    "Cosine, and the mean teaches": Remedy(cosine_scale=6, target="mean teacher"),
    "Cosine, and clicks fade": Remedy(cosine_scale=6, fades=True),
}


def product(sparse, dense):
    """Several times as fast as `sparse @ dense`."""
    columns, starts, values = sparse.col_indices(), sparse.crow_indices()[:-1], sparse.values()
    return F.embedding_bag(columns, dense, starts, mode="sum", per_sample_weights=values)


class MeanOfWords(torch.autograd.Function):
    """Of every title at once. torch's own gradient would sort all the words in each step."""

    @staticmethod
    def forward(context, words, shares, transposed):
        context.transposed = transposed
        return product(shares, words.detach())

    @staticmethod
    def backward(context, gradient):
        return product(context.transposed, gradient), None, None


class Split:
    def __init__(self, dataset, name):
        table = dataset.impressions(name).to_table()
        self.histories, self.shown, self.labels = (
            Ragged.from_arrow(table[column]) for column in ("history", "candidates", "labels")
        )
        assert self.labels.values.sum() == len(table), "it takes a log of clicks only"
        cold, clicks = table["cold"].to_numpy(), table["history_length"].to_numpy()
        self.buckets = [clicks >= 0, cold, ~cold, clicks == 0]
        shown, size = self.shown.values.astype(int), (len(table), dataset.manifest.articles)
        starts = np.append(self.shown.starts, len(shown))
        self.wanted = torch.sparse_csr_tensor(starts, shown, torch.zeros(len(shown)), size)

    @torch.no_grad()
    def aucs(self, model, log):
        """Of all, cold, heavy and no-click readers. Each impression has one click."""
        news, owners, others = model.news(log), self.shown.rows, self.shown.lengths - 1
        readers = model.readers(*news, self.histories)
        scores = torch.sparse.sampled_addmm(self.wanted, readers, news[0].T).values().numpy()
        beaten = np.bincount(owners, scores < scores[self.labels.values == 1][owners])
        auc = 100 * beaten / others.clip(1)
        return [auc[bucket & (others > 0)].mean() for bucket in self.buckets]


class Log:
    def __init__(self, dataset, splits):
        samples = days_to_train_on(dataset, TrainSettings(last_days=DAYS)).samples().to_table()
        self.clicks, self.cold = samples["click"].to_numpy(), samples["cold"].to_numpy()
        self.histories, self.others = (
            Ragged.from_arrow(samples[name]) for name in ("history", "non_clicks")
        )
        self.splits = [Split(dataset, name) for name in splits]
        titles = Ragged.from_arrow(dataset.tokens(dataset.word_table())["token_ids"])
        places = np.stack([titles.rows, np.unique(titles.values, return_inverse=True)[1]])
        shares = torch.sparse_coo_tensor(places, 1 / titles.lengths[titles.rows], dtype=torch.float)
        self.shares = shares.to_sparse_csr(), shares.T.to_sparse_csr()


class StandIn(nn.Module):
    def __init__(self, words, remedy):
        super().__init__()
        self.remedy = remedy
        self.words = nn.Parameter(0.1 * torch.randn(words, SIZE))
        self.text = nn.Sequential(CpuLinear(SIZE, SIZE), nn.ReLU(), CpuLinear(SIZE, SIZE))
        self.pooling = nn.Sequential(CpuLinear(SIZE, 32), nn.Tanh(), nn.Linear(32, 1, bias=False))
        self.newcomer = nn.Parameter(0.01 * torch.randn(SIZE))
        self.fading, self.log_k = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.tensor(0.0))

    def news(self, log):
        vectors = self.text(MeanOfWords.apply(self.words, *log.shares))
        vectors = F.normalize(vectors) if self.remedy.cosine_scale else vectors
        return vectors, self.pooling(vectors)[:, 0]

    def readers(self, vectors, logits, histories):
        clicks, owners = torch.tensor(histories.values), torch.tensor(histories.rows)
        lengths = torch.tensor(histories.lengths)
        logits = logits[clicks]
        if self.remedy.fades:
            logits = logits - self.fading * (lengths[owners] - torch.tensor(histories.places)).log()
        weights = logits.exp()
        weights = weights / torch.zeros(len(lengths)).index_add(0, owners, weights)[owners]
        weighted = weights[:, None] * vectors.index_select(0, clicks)
        users = torch.zeros(len(lengths), SIZE).index_add(0, owners, weighted)
        if self.remedy.cosine_scale:
            users = self.remedy.cosine_scale * F.normalize(users)
        if self.remedy.newcomer == "added":
            return users + self.newcomer
        if self.remedy.newcomer == "shrunk":
            return self.newcomer.lerp(users, (lengths / (lengths + self.log_k.exp()))[:, None])
        return torch.where(lengths[:, None] > 0, users, self.newcomer)

    def scores(self, news, histories, candidates):
        shown = news[0].index_select(0, candidates.ravel()).view(*candidates.shape, SIZE)
        return (shown * self.readers(*news, histories)[:, None]).sum(-1)


def thinned(histories, student, chance):
    lengths = histories.lengths
    kept = lengths - lengths // 2
    if student == "0 to 5":
        kept = np.minimum(lengths, chance.integers(0, 6, len(lengths)))
    turns = lengths[histories.rows] - 1 - histories.places
    if student != "latest half":
        turns[np.argsort(histories.rows + chance.random(len(turns)))] = histories.places
    return Ragged(histories.values[turns < kept[histories.rows]], kept)


def loss_of(model, mean, log, rows, draws, drops):
    remedy, histories, others = model.remedy, log.histories.take(rows), log.others.take(rows)
    places = (draws.random((len(rows), remedy.non_clicks)) * others.lengths[:, None]).astype(int)
    drawn = others.values[others.starts[:, None] + places]
    candidates, news = torch.tensor(np.column_stack([log.clicks[rows], drawn])), model.news(log)
    teacher = model.scores(news, histories, candidates)
    weights = torch.tensor(np.where(log.cold[rows], remedy.cold_weight, 1.0))
    loss = -(weights / weights.sum() * teacher.log_softmax(1)[:, 0]).sum()
    if remedy.newcomer == "taught":
        loss = loss - (news[0].detach()[candidates] @ model.newcomer).log_softmax(1)[:, 0].mean()
    if not remedy.student:
        return loss
    student = model.scores(news, thinned(histories, remedy.student, drops), candidates)
    if remedy.target == "click":
        return loss - student.log_softmax(1)[:, 0].mean()
    if remedy.target == "mean teacher":
        teacher = mean.scores(mean.news(log), histories, candidates)
    return loss + self_distillation_loss(teacher, student)


def best_aucs(log, remedy, seed):
    """[plain and mean weights, buckets] on the last split, at the epochs that the first chooses."""
    torch.manual_seed(seed)
    order, draws, drops = np.random.default_rng(seed).spawn(3)
    model = StandIn(log.shares[0].shape[1], remedy)
    mean = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(
        model.parameters(), remedy.rate, weight_decay=remedy.weight_decay, fused=True
    )
    curves, step = [], 0
    for epoch in range(EPOCHS):
        for rows in np.array_split(order.permutation(len(log.clicks)), len(log.clicks) // BATCH):
            optimizer.zero_grad()
            loss_of(model, mean, log, rows, draws, drops).backward()
            optimizer.step()
            step += 1
            for average, weights in zip(mean.parameters(), model.parameters(), strict=True):
                average.lerp_(weights.detach(), 4 / (3 + step))
        curves.append([[split.aucs(each, log) for split in log.splits] for each in (model, mean)])
        best = np.array(curves)[:, :, 0, 0].argmax(0)
        if epoch - best.max() >= PATIENCE:
            break
    return np.array(curves)[best, [0, 1], -1]


def main(dataset, seeds, *finalists):
    log = Log(Dataset.open(dataset), ["valid", "test"] if finalists else ["valid"])
    seeds, bigfair = range(int(seeds)), None
    print("Remedy | cold | heavy | no click | and with the running mean: cold | heavy | no click")
    for name in finalists or REMEDIES:
        found = np.array([best_aucs(log, REMEDIES[name], seed) for seed in seeds])[..., 1:]
        bigfair = found[:, :1] if bigfair is None else bigfair
        gains = (found - bigfair).reshape(len(seeds), -1)
        margins = stats.t.ppf(0.975, len(seeds) - 1) * stats.sem(gains)
        cells = (f"{gain:+.2f} ± {m:.2f}" for gain, m in zip(gains.mean(0), margins, strict=True))
        print(name, *cells, sep=" | ", flush=True)
    print("The first one's own:", bigfair.mean(0).round(2))


if __name__ == "__main__":
    main(*sys.argv[1:])
