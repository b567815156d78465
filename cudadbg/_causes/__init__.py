"""From a failed check to its cause: the sample, the op that made a NaN, and keeping the run."""
