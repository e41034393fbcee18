"""From scores to ship or hold. An evaluation passes through these files in this order:

    runs, audit                         find the scores: a run's, or anyone's
    dataset, predictions, score_table   read them, beside their impressions, by a `plan`
    kernel, on workers or spark         adds them up in one pass, which leaves small sums
    counted, bootstrap, summary         turn the sums into `results`, with intervals
    findings, gates, report             say what those mean, decide, and show it

`experiment/` judges a live A/B test instead.
"""
