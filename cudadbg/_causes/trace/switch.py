"""Turning the trace on and off."""


def start() -> None:
    pass


def stop() -> None:
    pass
