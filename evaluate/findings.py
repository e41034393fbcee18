"""What an evaluation's figures mean. Each finding is made here once, with its remedy.

The headline, the warnings and the next step are all chosen from these.
"""

from collections.abc import Iterator, Sequence
from statistics import NormalDist

from bigfair.core.console import points
from bigfair.evaluate import bootstrap
from bigfair.evaluate.bootstrap import FEWEST_USERS, SMALLEST_CHANGE, SMALLEST_GAP, outcome_of
from bigfair.evaluate.results import (
    BucketResult,
    Comparison,
    Difference,
    Evaluation,
    JudgedDifference,
    RunEvaluation,
    SegmentValue,
    Unclicked,
)
from bigfair.report.findings import Finding, counted, listing

CHANCE, NEAR_CHANCE = 0.5, 0.55
USUAL_DROP, USUAL_SEGMENT_DROP = 0.005, 0.01  # the limits that are suggested, and warned of
READERS = {"overall": "all readers", "heavy": "heavy readers", "cold": "cold readers"}

_FAR_BEHIND = 0.1
_BELOW_CHANCE = "worse than chance"
_GRAVEST_FIRST = (
    *("overall chance", "overall change", "cold change", "heavy change", "cold chance"),
    *("heavy chance", "gap", "segment", "overall front page", "crowding", "what if", "thin data"),
)


class Remedy:
    """What a finding and the gate that looks for it both advise."""

    CROWDING = "Show your editors the articles in its top places, and rely less on popularity."
    CLICK_HARM = "Train it on more short histories, such as those of newer readers."
    FRONT_PAGE = "Show the most read stories for now, and {}."
    DROP = "Find what differs from {} in the training data or the settings."
    GROUP = "Check that {} is in the training data, and that its logging has not changed."
    UNCLICKED = "Score lists that hold each reader's click, and not only the model's top ones."
    REVERSED = "These scores look reversed. Check that the highest is the best, and a click is 1."


def findings_of(evaluation: Evaluation) -> Iterator[Finding]:
    for run, comparison in zip(evaluation.runs, [None, *evaluation.comparisons], strict=True):
        at_chance = _at_chance(run)
        found: list[Finding | None] = [_gap(run, evaluation.unclicked, may_warn=not at_chance)]
        found += [_unfairness(run), at_chance, *_popularity(run), *_front_page(run), _harm(run)]
        found.append(_crowding(run, evaluation.runs[0] if comparison else None))
        # If all readers are served at chance, that is the news, and not each group of them.
        may_warn = not at_chance or at_chance.topic != "overall chance"
        for name, values in run.segments.items():
            found += _segment(name, values, may_warn)
        found += _changes(run, comparison, evaluation) if comparison else []
        yield from (each.model_copy(update={"run": run.name}) for each in found if each)


def gravest_first(evaluation: Evaluation) -> list[Finding]:
    """Those on the run that is judged."""

    def place(finding: Finding) -> tuple[bool, bool, int]:
        places = [n for n, topic in enumerate(_GRAVEST_FIRST) if finding.topic.startswith(topic)]
        places.append(len(_GRAVEST_FIRST) + (finding.outcome == "unknown"))
        return not finding.is_warning, finding.outcome != "worse", places[0]

    own = (each for each in evaluation.verdicts if each.run == evaluation.candidate.name)
    return sorted(own, key=place)


def is_clear_loss(change: JudgedDifference) -> bool:
    return change.outcome == "worse" and change.loss > USUAL_DROP


def better_signals(run: RunEvaluation) -> str:
    """The remedy that has helped most, for a model that ranks poorly."""
    if not run.settings:  # Our training flags are no use to an audited model.
        return "add signals that need no history, such as each article's recent click rate"
    return "train on more days" if run.settings.get("ranker") else "train with --ranker"


def _served(
    topic: str,
    bucket: str,
    than: str,
    figures: str,
    change: Difference,
    readers: int,
    margin: float = SMALLEST_CHANGE,
) -> Finding:
    """Whether it serves a bucket better or worse `than` something, or how many readers would tell."""
    outcome, whom = outcome_of(change, readers, margin), READERS[bucket]
    if outcome != "unknown":
        how = "as well as" if outcome == "none" else f"{outcome} than"
        return Finding.of(topic, outcome, f"serves {whom} {how} {than}", figures)
    seen = f"its smallest group has only {counted(readers, 'reader')}"
    seen = f"{figures}, from {readers:,} readers" if readers >= FEWEST_USERS else seen
    seen += f". It would take about {bootstrap.users_needed(change, readers, margin):,}"
    return Finding.cannot_tell(topic, f"whether it serves {whom} worse than {than}", seen)


def _gap(run: RunEvaluation, unclicked: Unclicked | None, may_warn: bool) -> Finding:
    cold, heavy, gap = run.selected.cold, run.selected.heavy, run.gap.negated()
    if unclicked:
        claim = "serves cold readers worse than heavy ones"
        return Finding.of("gap", "worse", claim, str(unclicked)).warning(Remedy.UNCLICKED)
    figures = f"AUC {points(cold.auc)} against {points(heavy.auc)}, {gap}"
    if cold.logged_out_impressions:
        figures += f". {cold.logged_out_impressions:,} of the cold impressions are logged out"
    fewest = min(cold.users, heavy.users)
    found = _served("gap", "cold", "heavy ones", figures, gap, fewest, SMALLEST_GAP)
    if may_warn and found.outcome == "worse" and _is_far_behind(cold.auc, gap):
        found = Finding.of("gap", "worse", "serves cold readers far worse than heavy ones", figures)
        return found.warning(f"To serve them better, {better_signals(run)}.", "--min-cold-auc")
    return found


def _at_chance(run: RunEvaluation) -> Finding | None:
    """For the first bucket that is."""
    buckets = run.selected.buckets
    gap = outcome_of(run.gap, min(buckets["cold"].users, buckets["heavy"].users), SMALLEST_GAP)
    for name, is_behind in {
        "overall": False,
        "cold": gap == "better",
        "heavy": gap == "worse",
    }.items():
        own, standing = buckets[name], _against_chance(buckets[name], is_behind)
        if name == "overall" and own.readers >= FEWEST_USERS and (own.auc or 0) < NEAR_CHANCE:
            standing = standing or "about as well as chance"
        if standing:
            claim = f"ranks {standing}" + ("" if name == "overall" else f" for {READERS[name]}")
            figures = f"AUC {points(own.auc)}, where chance is 50"
            remedy = better_signals(run)
            remedy = Remedy.REVERSED if standing == _BELOW_CHANCE else f"To mend it, {remedy}."
            gate = f"--min-cold-auc {NEAR_CHANCE:g}" if name == "cold" else ""
            return Finding.of(f"{name} chance", "worse", claim, figures).warning(remedy, gate)
    return None


def _unfairness(run: RunEvaluation) -> Finding:
    held_out, step = run.held_out, run.selected_step
    if not held_out or held_out.unfairness is None:
        lack = "that takes cold readers, and two checkpoints or more"
        if run.unfairness is not None:
            lack = (
                f"the paper's unfairness is {points(run.unfairness)} points, but noise alone makes "
                "it positive, and there are no validation scores of cold readers to check it with"
            )
        question = "whether the choice of checkpoint costs cold readers anything"
        return Finding.cannot_tell("unfairness", question, lack)
    gain = Difference(difference=held_out.unfairness, interval=held_out.interval).negated()
    than = "the checkpoint chosen for them would"
    figures = f"step {step:,} against step {held_out.best_cold_step:,} is {gain}"
    if held_out.best_cold_step == step:
        # Held-out unfairness is then zero by construction, so the paper's bounds the loss.
        most = run.unfairness_interval[1] if run.unfairness_interval else None
        gain = Difference(difference=0, interval=None if most is None else (-most, most))
        than = "its other checkpoints would"
        figures = f"validation chose the judged step, {step:,}, for them too"
    return _served("unfairness", "cold", than, figures, gain, run.selected.cold.users)


def _changes(
    run: RunEvaluation, comparison: Comparison, evaluation: Evaluation
) -> Iterator[Finding]:
    """Against the baseline. One warning will do for all buckets."""
    than, metric, may_warn = f"{comparison.baseline} does", evaluation.metric_name, True
    for bucket in ("overall", "cold", "heavy"):
        change, readers = comparison.buckets[bucket], run.selected.buckets[bucket].readers
        found = _served(f"{bucket} change", bucket, than, f"{metric} is {change}", change, readers)
        if may_warn and is_clear_loss(change):
            gate, may_warn = f"{evaluation.drop_gate} {USUAL_DROP:g}", False
            found = found.warning(Remedy.DROP.format(comparison.baseline), gate)
        yield found
    for name, values in run.segments.items():
        losing = [(v, c) for v in values if (c := v.against_baseline) and c.outcome == "worse"]
        losing.sort(key=lambda pair: -pair[1].loss)
        for value, change in losing[:1]:
            group, others = f"{name} {value.label}", _and_others([v for v, _ in losing[1:]])
            claim = f"serves {group} worse than {than}"
            found = Finding.of(f"segment {name}", "worse", claim, f"{metric} is {change}{others}")
            # It is a warning only if the group loses clearly more than all readers do.
            if change.loss > max(USUAL_SEGMENT_DROP, 1.5 * comparison.overall.loss):
                gate = f"--max-segment-drop {USUAL_SEGMENT_DROP:g}"
                found = found.warning(Remedy.GROUP.format(group), gate)
            yield found


def _popularity(run: RunEvaluation) -> Iterator[Finding]:
    for bucket, change in (run.against_popularity or {}).items():
        if bucket != "heavy":
            topic, readers = f"{bucket} popularity", run.selected.buckets[bucket].users
            yield _served(topic, bucket, "popularity alone", f"AUC is {change}", change, readers)


def _front_page(run: RunEvaluation) -> Iterator[Finding]:
    if not run.front_page:
        return
    for bucket in ("overall", "cold"):
        hits, topic = run.front_page.buckets[bucket], f"{bucket} front page"
        gain = Difference(difference=hits.gain, interval=hits.interval)
        outcome, figures = outcome_of(gain, hits.users, SMALLEST_GAP), f"its hit rate is {gain}"
        does = {"worse": "is worse than", "none": "equals"}.get(outcome, "beats")
        claim = f"has a front page that {does} most read for {READERS[bucket]}"
        found = Finding.of(topic, outcome, claim, figures)
        if outcome == "unknown":
            found = Finding.cannot_tell(topic, f"whether it {claim}", counted(hits.clicks, "click"))
        elif outcome == "worse" and bucket == "overall":
            remedy = Remedy.FRONT_PAGE.format(better_signals(run))
            found = found.warning(remedy, "--min-front-page-gain 0")
        yield found


def _harm(run: RunEvaluation) -> Finding | None:
    if not (run.what_if and (harm := run.what_if.harm)):
        return None
    claim = "ranks worse for knowing more of a reader's clicks"
    figures = f"with {harm.clicks} against {harm.fewer_clicks}, AUC is {harm.loss.negated()}"
    found = Finding.of("what if", "worse", claim, figures)
    return found.warning(Remedy.CLICK_HARM, "--max-click-harm 0")


def _crowding(run: RunEvaluation, baseline: RunEvaluation | None) -> Finding | None:
    if not (own := run.variety):
        return None
    claim = f"gives ten articles {own.concentration:.0%} of its top-{own.top} places"
    figures = f"coverage, the share of articles that ever get such a place, is {own.coverage:.0%}"
    if not (baseline and (earlier := baseline.variety)):
        return Finding.of("crowding", "unknown", claim, figures)
    for bucket in ("overall", "cold"):
        now, before = own.buckets[bucket], earlier.buckets[bucket]
        if not (now and before) or run.selected.buckets[bucket].readers < FEWEST_USERS:
            continue
        if (share := now.concentration) >= 2 * (was := before.concentration):
            claim = f"crowds {READERS[bucket]} onto a few articles"
            figures = f"ten take {share:.0%} of the top-{own.top} places, up from {was:.0%}"
            # The gate looks only at all readers together.
            limit = f" {(was + share) / 2:.2g}" if bucket == "overall" else ""
            found = Finding.of("crowding", "worse", claim, figures)
            return found.warning(Remedy.CROWDING, f"--max-concentration{limit}")
    figures += f". {baseline.name} has {earlier.concentration:.0%} and {earlier.coverage:.0%}"
    return Finding.of("crowding", "none", claim, figures)


def _segment(name: str, values: Sequence[SegmentValue], may_warn: bool) -> Iterator[Finding]:
    """The lowest value that is badly served, and the lowest that seems so but is too small to tell."""
    values = sorted((each for each in values if each.auc is not None), key=lambda v: v.auc or 0)
    if len(values) < 2:
        return
    topic = f"segment {name}"
    behind = [
        each
        for each in values
        if each.against_rest.outcome == "worse" or (may_warn and _against_chance(each, False))
    ]
    behind.sort(key=lambda each: not _is_badly_served(each))
    for value in behind[:1]:
        group, gap = f"{name} {value.label}", value.against_rest
        standing = _against_chance(value, is_behind=gap.outcome == "worse")
        far = "far " if _is_far_behind(value.auc, gap) else ""
        claim = f"serves {group} {far}worse than the rest"
        claim = f"ranks {standing} for {group}" if standing else claim
        figures = f"{_against_the_rest(value)}, {gap}{_share_of_cold_readers(value)}"
        found = Finding.of(topic, "worse", claim, figures + _and_others(behind[1:]))
        remedy = Remedy.REVERSED if standing == _BELOW_CHANCE else Remedy.GROUP.format(group)
        yield found.warning(remedy) if may_warn and _is_badly_served(value) else found

    suspects = [each for each in values if _seems_far_behind(each, among=len(values))]
    for value in suspects[:1]:
        group = f"{name} {value.label}"
        claim = f"seems to serve {group} far worse than the rest"
        figures = f"{_against_the_rest(value)}, "
        figures += f"though {counted(value.readers, 'reader')} cannot make that sure"
        found = Finding.of(topic, "unknown", claim, figures + _and_others(suspects[1:]))
        yield found.warning(Remedy.GROUP.format(group)) if may_warn else found

    if all(value.against_rest.outcome == "none" for value in values):
        figures = f"each AUC is within {points(SMALLEST_GAP)} points of the rest"
        yield Finding.of(topic, "none", f"serves all values of {name} alike", figures)
    elif not (behind or suspects):
        lowest, question = values[0], f"whether any value of {name} is behind the rest"
        figures = f"the lowest AUC is {points(lowest.auc)}, for {lowest.label}, "
        yield Finding.cannot_tell(
            topic, question, f"{figures}with {counted(lowest.readers, 'reader')}"
        )


def _is_badly_served(value: SegmentValue) -> bool:
    gap = value.against_rest
    return bool(_against_chance(value, gap.outcome == "worse")) or _is_far_behind(value.auc, gap)


def _against_chance(readers: BucketResult | SegmentValue, is_behind: bool) -> str | None:
    """A wide interval includes chance too, so it must also be narrow, or the readers behind."""
    if readers.auc is None or readers.auc_interval is None or readers.readers < FEWEST_USERS:
        return None
    low, high = readers.auc_interval
    if not (is_behind or high < NEAR_CHANCE):
        return None
    if low > CHANCE:
        return "barely better than chance" if readers.auc < NEAR_CHANCE else None
    return _BELOW_CHANCE if high < CHANCE else "no better than chance"


def _is_far_behind(auc: float | None, gap: Difference) -> bool:
    """By ten points, or by half of the others' lead over chance."""
    return gap.loss >= max(SMALLEST_GAP, min(_FAR_BEHIND, (auc or 0) - CHANCE))


def _seems_far_behind(value: SegmentValue, among: int) -> bool:
    """Too few readers have no interval to trust, so this goes by the widest spread of an AUC."""
    gap, errors = value.against_rest, NormalDist().inv_cdf(1 - 0.025 / among)
    is_beyond_luck = gap.loss > errors * bootstrap.SPREAD_OF_ONE_AUC / value.impressions**0.5
    return value.readers < FEWEST_USERS and is_beyond_luck and _is_far_behind(value.auc, gap)


def _against_the_rest(value: SegmentValue) -> str:
    return f"AUC {points(value.auc)} against {points((value.auc or 0) + value.against_rest.loss)}"


def _and_others(values: Sequence[SegmentValue]) -> str:
    return f". Also behind: {listing([value.label for value in values], 3)}" if values else ""


def _share_of_cold_readers(value: SegmentValue) -> str:
    """Whether this group scores lower only because more of its readers are cold."""
    like = value.like_for_like
    if like.difference is None or (value.cold_share or 0) <= (value.rest_cold_share or 0):
        return ""
    explains, half = "may explain part of", value.against_rest.loss / 2
    if like.outcome != "worse" and like.loss < half:
        explains = "explains most of"
    elif like.outcome == "worse" and like.loss >= half:
        explains = "does not explain"
    return f". Its larger share of cold readers {explains} that"
