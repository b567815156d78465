"""Failed checks: those that are pending, and their messages."""
