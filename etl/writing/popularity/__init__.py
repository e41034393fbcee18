"""Each candidate's popularity, from events strictly earlier than its impression.

An event is *reported* a delay after it happened, and an impression sees the reports of all whole
minutes before its own. Days and minutes here are those of reports.
"""
