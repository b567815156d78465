"""Looking, after a check has failed, for where a NaN or an infinity was born."""
