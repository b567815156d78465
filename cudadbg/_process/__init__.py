"""This process: its identity, threads, notebook cells, patches, forks and exit."""
