"""Holding signal handlers back depends on the Python version, so it is tested without PyTorch."""

import pytest

from support import children

pytestmark = [pytest.mark.every_python, pytest.mark.sanitized]


def test_a_handler_runs_after_the_held_code_or_when_that_asks(tmp_path):
    source = """
        import os, signal, time
        from cudadbg import _core

        def held(asks):
            os.kill(os.getpid(), signal.SIGUSR1)
            for _ in range(3):
                time.sleep(0.001)
                _core.call_holding_signals(lambda: None)
            events.append("held")
            if asks:
                _core.handle_signals()
                os.kill(os.getpid(), signal.SIGUSR1)
                time.sleep(0.001)
                events.append("held again")

        signal.signal(signal.SIGUSR1, lambda *_: events.append("handler"))
        for asks in (False, True):
            events = []
            _core.call_holding_signals(lambda: held(asks))
            for _ in range(3):  # Python looks for signals as a loop turns
                pass
            events.append("next")
            print(*events, sep=", ")
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # only the main thread may
    """
    done = children.script(tmp_path, source)
    expected = ["held, handler, next", "held, handler, held again, handler, next"]
    assert (done.stdout.splitlines(), done.stderr) == (expected, "")
