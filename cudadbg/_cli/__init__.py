"""The command line."""

from .main import main as main  # the installed script calls cudadbg._cli:main
