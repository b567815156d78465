#define Py_BUILD_CORE_MODULE
#include "errors.h"

#include "frames.h"

#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#else
#include <internal/pycore_frame.h>
#endif

enum { MAX_DEPTH = 256 };

static _PyInterpreterFrame *innermost_frame(const PyThreadState *thread)
{
#if PY_VERSION_HEX >= 0x030D0000
    return thread ? thread->current_frame : NULL;
#else
    return thread ? thread->cframe->current_frame : NULL;
#endif
}

/* New threads are put in front, and a fork leaves only the thread that called it. */
static PyThreadState *main_thread(void)
{
    PyThreadState *thread = PyInterpreterState_ThreadHead(PyInterpreterState_Main());
    while (thread && PyThreadState_Next(thread))
        thread = PyThreadState_Next(thread);
    return thread;
}

static void put_text(Json *out, PyObject *text)
{
    json_raw(out, "\"");
    for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text) && i < JSON_LONGEST_STRING; i++)
        json_letter(out, PyUnicode_READ_CHAR(text, i));
    json_raw(out, "\"");
}

void frames_put(Json *out, bool prefer_own)
{
    if (!Py_IsInitialized())
        return;
    /* The scribe shares the thread-local storage of the thread that started it. */
    _PyInterpreterFrame *frame =
        prefer_own ? innermost_frame(PyGILState_GetThisThreadState()) : NULL;
    if (!frame)
        frame = innermost_frame(main_thread());

    struct {
        PyCodeObject *code;
        int offset;
    } found[MAX_DEPTH];
    int depth = 0;
    for (; frame && depth < MAX_DEPTH; frame = frame->previous) {
        if (_PyFrame_IsIncomplete(frame))
            continue;
#if PY_VERSION_HEX >= 0x030D0000
        found[depth].code = _PyFrame_GetCode(frame);
#else
        found[depth].code = frame->f_code;
#endif
        found[depth++].offset = (int)(_PyInterpreterFrame_LASTI(frame) * sizeof(_Py_CODEUNIT));
    }
    while (depth--) {
        PyCodeObject *code = found[depth].code;
        json_item(out, "{\"filename\": ");
        put_text(out, code->co_filename);
        json_number(out, ", \"lineno\": ", PyCode_Addr2Line(code, found[depth].offset));
        json_raw(out, ", \"function\": ");
        put_text(out, code->co_name);
        json_raw(out, "}");
    }
}
