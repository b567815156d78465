"""explain(): what a saved log or a traceback says went wrong."""
