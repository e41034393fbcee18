"""From scores to ship or hold. An evaluation passes through these files in this order:

    runs                     finds the scores for a dataset: a run's, or anyone's
    dataset, predictions     read them beside their impressions, by a `plan`
    score_table              does both for a table of scores that needs no dataset
    kernel, on workers       adds them up in one pass, which leaves small sums
    bootstrap, summary       turn the sums into `results`, with intervals
    findings, gates, report  say what those mean, decide, and show it

`experiment/` judges a live A/B test instead.
"""
