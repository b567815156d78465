#include "wait.h"
#include "os/system.h"

enum {
    /* Spin at first, as CUDA's own waits do: a sleep costs more than most checks. */
    SPIN_NS = 2000000,
    NAP_NS = 50000,
    SIGNAL_INTERVAL_NS = 20000000,
    LONG_WAIT_NS = 1000000000,
};

static _Thread_local LongWait during_long_wait;

LongWait wait_leave_signals_to(LongWait during)
{
    LongWait previous = during_long_wait;
    during_long_wait = during;
    return previous;
}

static int pause_for_signals(int64_t waited_ns)
{
    if (!during_long_wait)
        return PyErr_CheckSignals();
    return waited_ns < LONG_WAIT_NS ? 0 : during_long_wait((double)waited_ns / 1e9);
}

int64_t deadline_after(double seconds)
{
    return seconds < 1e9 ? system_now_ns() + (int64_t)(Py_MAX(seconds, 0) * 1e9) : WAIT_FOREVER;
}

static Status poll_until(Poll poll, void *subject, int64_t started, int64_t pause_at)
{
    for (;;) {
        Status status = poll(subject);
        int64_t now = system_now_ns();
        if (status.code != CUDA_ERROR_NOT_READY || now >= pause_at)
            return status;
        if (now - started > SPIN_NS)
            system_sleep_ns(NAP_NS);
    }
}

int wait_until(int ordinal, Poll poll, void *subject, int64_t deadline_ns)
{
    int64_t started = system_now_ns();
    for (int64_t now = started;; now = system_now_ns()) {
        Status status;
        Py_BEGIN_ALLOW_THREADS
        ContextScope scope;
        status = device_enter(&scope, ordinal, 0);
        if (!status.code)
            status = poll_until(poll, subject, started, now + SIGNAL_INTERVAL_NS);
        status = device_leave(&scope, status);
        Py_END_ALLOW_THREADS
        if (!status.code)
            return 1;
        if (status.code != CUDA_ERROR_NOT_READY)
            return raise_driver_error(status, ordinal);
        if (pause_for_signals(system_now_ns() - started) < 0)
            return -1;
        if (system_now_ns() >= deadline_ns)
            return 0;
    }
}

typedef struct {
    CUstream stream;
    CUevent event;
} StreamEnd;

static Status poll_stream_end(void *subject)
{
    StreamEnd *end = subject;
    if (!end->event) {
        TRY(CU(cuEventCreate, &end->event, CU_EVENT_DISABLE_TIMING));
        TRY(CU(cuEventRecord, end->event, end->stream));
    }
    return CU(cuEventQuery, end->event);
}

int wait_for_stream(int ordinal, CUstream stream, int64_t deadline_ns)
{
    StreamEnd end = {stream, NULL};
    int done = wait_until(ordinal, poll_stream_end, &end, deadline_ns);
    if (!end.event)
        return done;
    Status status;
    Py_BEGIN_ALLOW_THREADS
    ContextScope scope;
    status = device_enter(&scope, ordinal, 0);
    if (!status.code)
        status = CU(cuEventDestroy_v2, end.event);
    status = device_leave(&scope, status);
    Py_END_ALLOW_THREADS
    return status.code && done >= 0 ? raise_driver_error(status, ordinal) : done;
}
