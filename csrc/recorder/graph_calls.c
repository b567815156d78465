#include "launches.h"

#include "graph_calls.h"

#include <fnmatch.h>

typedef struct {
    Symbol symbol; /* first, so that a hook's symbol leads here */
    int (*record)(const Hook *hook, const Arguments *arguments);
} GraphCall;

static int begin_capture(const Hook *hook, const Arguments *arguments)
{
    capture_start(call_stream(hook, arguments));
    int result = driver_note(call_forward(hook, arguments));
    if (result)
        capture_end(call_stream(hook, arguments));
    return result;
}

static int end_capture(const Hook *hook, const Arguments *arguments)
{
    int result = driver_note(call_forward(hook, arguments));
    capture_end(call_stream(hook, arguments));
    return result;
}

#define CALL(name, function) {{.pattern = (name), .role = ROLE_GRAPH_CALL}, function}

static const GraphCall calls[] = {
    CALL("cudaStreamBeginCapture*", begin_capture),
    CALL("cuStreamBeginCapture*", begin_capture),
    CALL("cuStreamEndCapture", end_capture),
    CALL("cudaStreamEndCapture", end_capture),
};

const Symbol *graph_call_find(const char *name)
{
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++) {
        if (fnmatch(calls[i].symbol.pattern, name, 0) == 0)
            return &calls[i].symbol;
    }
    return NULL;
}

int graph_call_record(const Hook *hook, const Arguments *arguments)
{
    return ((const GraphCall *)hook->symbol)->record(hook, arguments);
}
