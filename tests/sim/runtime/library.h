// The handle of a stand-in for cuBLAS or cuDNN.
#pragma once

namespace sim
{

struct Work;

struct LibraryHandle {
    void *stream;
    int math_mode;
    int pointer_mode;
};

// Null if the context is dead or cannot be made.
LibraryHandle *new_library_handle();
// Queues work by name. Like the real libraries, it passes no launch function that can be hooked.
bool library_launch(const void *stream, const char *name, Work *work = nullptr);

} // namespace sim
