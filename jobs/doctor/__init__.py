"""`doctor`: finding what would fail a job, before the job is paid for."""
