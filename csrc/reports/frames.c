#include "python/stacks.h"

#include "frames.h"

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
    /* The writer shares the thread-local storage of the thread that started it. */
    FrameKey found[STACK_MAX_DEPTH];
    int depth = prefer_own ? stack_peek(PyGILState_GetThisThreadState(), found) : 0;
    if (!depth)
        depth = stack_peek(main_thread(), found);
    while (depth--) {
        PyCodeObject *code = (PyCodeObject *)found[depth].code;
        json_item(out, "{\"filename\": ");
        put_text(out, code->co_filename);
        json_number(out, ", \"lineno\": ", PyCode_Addr2Line(code, (int)found[depth].offset));
        json_raw(out, ", \"function\": ");
        put_text(out, code->co_name);
        json_raw(out, "}");
    }
}
