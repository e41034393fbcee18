"""The counts that the ETL would give an impression now, kept up as events arrive."""
