"""When a process leaves a report. Nothing here may change or hide the program's own error."""

import _signal  # type: ignore[import-not-found]
import atexit
import contextlib
import functools
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

from .._errors.types import DeviceFault
from .._faults import investigate
from .._native import core
from .._process import after_import
from .._process.patches import Patch
from . import classify, membership, writer
from . import switch as reports

_BY_SIGNAL = "-signal"
_C10D = "torch.distributed.distributed_c10d"

_folder: str | None = None
_folder_existed = False
_written: str | None = None  # the kind of this process's report
# The mark of the last error to leave a `with` block, and that block's folder.
_escaped: tuple[object, str] | None = None
_is_hooked = False


def _is_rank(process: dict[str, Any]) -> bool:
    return process["job"] is not None and not process["worker"]


def _is_worth_writing(kind: str, process: dict[str, Any]) -> bool:
    if _written is not None:
        only_waited = _written in ("peer", "terminated")
        return kind == "fault" or (kind == "check" and only_waited)
    if kind == "terminated":
        return _is_rank(process)
    # Whether a worker's ordinary error is a failure is for its parent to say.
    return kind in ("fault", "check") or not process["worker"]


def _write(error: BaseException, folder: str) -> None:
    global _written
    noticed = time.time()
    try:
        process = membership.describe()
        facts = classify.describe(error)
        if facts is None or not _is_worth_writing(facts["kind"], process):
            return
        report = {**writer.opening(process), "time": noticed, **facts}
        writer.write(writer.path_for(folder, process), report)
        _written = facts["kind"]
        _arm()
        if _written in ("fault", "check", "error"):
            writer.say_once(writer.written_notice(folder))
    except Exception as trouble:
        reason = getattr(trouble, "strerror", None) or repr(trouble)
        writer.say_once(writer.failure_notice(folder, reason))


def _mark(error: BaseException) -> object:
    """Knows an error again without keeping it, and its tensors, alive. An id alone gets reused."""
    innermost = list(traceback.walk_tb(error.__traceback__))[-1:]
    return id(error), type(error), [(frame.f_code, line) for frame, line in innermost]


def failed(error: BaseException | None) -> None:
    folder = _folder
    if _escaped and _escaped[0] in map(_mark, classify.chain(error)):
        folder = _escaped[1]
    if error is None or folder is None:
        return
    if not isinstance(error, DeviceFault):
        _look_for_fault(error)
    if _written != "fault":
        _write(error, folder)


def leaving_block(error: BaseException) -> None:
    """The block's folder is about to be forgotten, before anyone knows if the error is caught."""
    global _escaped
    if _folder is not None:
        _escaped = (_mark(error), _folder)


def _look_for_fault(error: BaseException | None = None) -> None:
    """Building the fault is what reports it."""
    with contextlib.suppress(Exception):
        if _written != "fault" and (dead := investigate.find_dead()):
            investigate.build(*dead, None, error)


def _arm() -> None:
    if _folder is None or _written is not None:
        core.disarm_signal_reports()
        return
    process = membership.describe()
    core.arm_signal_reports(
        os.fsencode(writer.path_for(_folder, process, _BY_SIGNAL)),
        json.dumps(writer.opening(process)).removesuffix("}").encode(),
        os.fsencode(writer.written_notice(_folder)),
        os.fsencode(writer.failure_notice(_folder)),
        _is_rank(process),
        _look_for_fault,
    )


def _error_that_ended_the_program() -> BaseException | None:
    """For when another excepthook has replaced ours. Test runners set last_value too."""
    error: BaseException | None = getattr(sys, "last_value", None)
    outermost = getattr(error, "__traceback__", None)
    if outermost is None or outermost.tb_frame.f_back is not None:
        return None
    started_by = outermost.tb_frame.f_globals.get("__name__")
    return error if started_by in ("__main__", "runpy") else None


def _withdraw_if_all_ended_well(folder: str) -> None:
    """The program handled a SIGTERM and has come to its end. Alone, that is no failure."""
    path = writer.path_for(folder, membership.describe(), _BY_SIGNAL)
    if not os.path.exists(path):
        return
    from . import reader
    from . import runs as grouping

    with contextlib.suppress(OSError, reader.Unreadable):
        own = reader.read(path)
        runs = grouping.split(reader.read_all(folder)[0])
        ours = [each for run in runs if own in run for each in run]
        if ours and all(each.kind == "terminated" for each in ours):
            os.unlink(path)
            if not _folder_existed:
                os.rmdir(folder)


def _at_exit() -> None:
    reports.uncaught(_error_that_ended_the_program(), in_main_thread=True)
    if _folder is not None:
        _look_for_fault()
        _withdraw_if_all_ended_well(_folder)


def _run_child(process: Any, run: Callable[[], None]) -> None:
    del process.run
    try:
        run()
    except SystemExit as leaving:
        # torch.multiprocessing.spawn catches the error, and exits from the except clause.
        if leaving.code and isinstance(leaving.__context__, Exception):
            failed(leaving.__context__)
        raise
    except BaseException as error:
        failed(error)
        raise
    finally:
        if _folder is not None:
            _look_for_fault()


def _hook_multiprocessing() -> None:
    """Its children call neither sys.excepthook nor atexit."""
    base = sys.modules["multiprocessing.process"].BaseProcess
    original = base._bootstrap

    @functools.wraps(original)
    def bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
        if _folder is not None:
            process.run = functools.partial(_run_child, process, process.run)
        return original(process, *args, **kwargs)

    base._bootstrap = bootstrap


def _note_group(original: Callable[[Any], None], group: Any) -> None:
    original(group)
    if hasattr(group, "rank"):
        membership.joined_group(group.rank(), group.size())
        _arm()


_after_signal_call = Patch("signal", core.call_and_rearm)
_after_group_change = Patch("_update_default_pg", _note_group)


def _hook_torch() -> None:
    _after_group_change.apply(sys.modules.get(_C10D))
    # The recorder starts it too, but may be off.
    if once_cuda_starts := getattr(sys.modules.get("torch.cuda"), "_lazy_call", None):
        once_cuda_starts(core.start_probe_thread)


def _after_fork() -> None:
    global _written, _escaped
    _written = _escaped = None
    membership.after_fork()
    _arm()


def start(folder: str) -> None:
    global _folder, _folder_existed, _is_hooked
    if folder != _folder:
        _folder, _folder_existed = folder, os.path.exists(folder)
    membership.introduce()
    _after_signal_call.apply(_signal)
    _arm()
    after_import.call("torch", _hook_torch)
    if not _is_hooked:
        _is_hooked = True
        atexit.register(_at_exit)
        os.register_at_fork(after_in_child=_after_fork)
        after_import.call("multiprocessing.process", _hook_multiprocessing)


def stop() -> None:
    global _folder
    if _folder is not None:
        _folder = None
        _arm()
        _after_signal_call.undo()
        _after_group_change.undo()
        after_import.cancel("torch", _hook_torch)
