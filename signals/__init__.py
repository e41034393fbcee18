"""What is known of a candidate from past events, for the ETL and the service alike.

`definitions.py` names every signal. `reports.py` and `replay.py` gather what they are computed
from out of a dataset, and `live/` does so as events arrive.
"""
