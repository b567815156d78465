"""trace_nan=True: following every op, to name the one that makes a NaN."""
