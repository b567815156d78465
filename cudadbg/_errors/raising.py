"""Errors on their way to be raised, and the chains that raising them makes."""

from collections.abc import Iterator


class Problem:
    """Carries an error to the function that will `raise problem.take()`.

    That function's frame ends up in the traceback. If it still held the error, the two would keep
    each other alive, and the caller's tensors with them.
    """

    def __init__(self, error: Exception) -> None:
        self._errors = [error]

    def take(self) -> Exception:
        return self._errors.pop()


class _FromTheCaller:
    """A block whose error leaves this function's frame out of its traceback, as if C had raised it.

    A debugger then starts in the caller, and the frame keeps none of the caller's tensors alive.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            error.__traceback__ = None  # Python adds no entry when a `with` raises it again


from_the_caller = _FromTheCaller()


def chain(
    error: BaseException | None, *, hidden: bool = False, stop: BaseException | None = None
) -> Iterator[BaseException]:
    """Yields the error, then those that it was raised from or during, short of `stop`.

    With `hidden`, that includes the ones that `raise ... from` leaves out of a traceback.
    """
    seen, waiting = {id(None), id(stop)}, [error]
    while waiting:
        if (error := waiting.pop()) is not None and id(error) not in seen:
            seen.add(id(error))
            yield error
            is_shown = hidden or not error.__suppress_context__
            waiting += [error.__context__ if is_shown else None, error.__cause__]
