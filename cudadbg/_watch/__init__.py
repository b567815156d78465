"""watch(), and how it shows errors in scripts and notebooks."""

from .api import Settings as Settings  # pickles of a Watch look for it here
