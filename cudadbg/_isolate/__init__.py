"""isolated(): running a function in a fresh process."""
