#include "parameter_types.h"
#include "os/libraries.h"
#include "os/system.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

typedef char *(*Demangle)(const char *, char *, size_t *, int *);

/* The caller frees the result. It loads nothing: a library with C++ kernels has done so. */
static char *demangle(const char *name)
{
    static _Atomic(Demangle) function;
    if (!function) {
        void *library = system_library("libstdc++.so.6", false);
        function = library ? (Demangle)system_symbol(library, "__cxa_demangle") : NULL;
        libraries_clear_error();
    }
    Demangle found = function;
    return found ? found(name, NULL, NULL, NULL) : NULL;
}

/* Gives what is between the brackets that end `text`, which is cut there; or NULL. */
static char *parameter_list(char *text)
{
    size_t length = strlen(text);
    if (!length || text[length - 1] != ')')
        return NULL;
    text[--length] = '\0';
    for (int depth = 1; length--;) {
        depth += (text[length] == ')') - (text[length] == '(');
        if (!depth)
            return text + length + 1;
    }
    return NULL;
}

/* The comma or the zero that ends the first type, or NULL if its brackets do not match. Inside
 * round ones, < and > may be operators. */
static char *end_of_type(char *type)
{
    int round = 0;
    int other = 0;
    for (; *type && (*type != ',' || round || other) && other >= 0; type++) {
        round += (*type == '(') - (*type == ')');
        if (!round)
            other += (strchr("<{[", *type) != NULL) - (strchr(">}]", *type) != NULL);
    }
    return round || other ? NULL : type;
}

/* A reference is not counted: PyTorch passes empty functors so, from the host's stack. */
static bool is_pointer(const char *type)
{
    const char *last = strrchr(type, '*');
    if (!last || (last > type && last[-1] == ':')) /* a pointer to a member is an offset */
        return false;
    /* Only qualifiers may follow. A pointer to a function ends with a bracket. */
    return last[1 + strspn(last + 1, " _abcdefghijklmnopqrstuvwxyz")] == '\0';
}

static bool is_pointer_array(char *type)
{
    static const char prefix[] = "std::array<";
    if (strncmp(type, prefix, strlen(prefix)) != 0 || type[strlen(type) - 1] != '>')
        return false;
    char *end = end_of_type(type + strlen(prefix));
    return end && end[-1] == '*';
}

static bool read_list(char *list, ParameterTypes *types)
{
    for (bool is_last = false; !is_last;) {
        char *end = end_of_type(list);
        if (!end)
            return false;
        is_last = !*end;
        *end = '\0';
        list += strspn(list, " ");
        if (*list) { /* an empty pack of parameters leaves its comma */
            uint64_t bit = types->count < TYPED_PARAMETERS ? 1ULL << types->count : 0;
            types->pointers |= is_pointer(list) ? bit : 0;
            types->pointer_arrays |= is_pointer_array(list) ? bit : 0;
            types->count++;
        }
        list = end + 1;
    }
    return true;
}

ParameterTypes parameter_types_of(const char *name)
{
    if (strncmp(name, "_Z", 2) != 0)
        return (ParameterTypes){.is_untyped = true, .count = -1};
    char *text = demangle(name);
    /* Numba's tag. Its names hold Python's types, of which an array takes several parameters. */
    bool is_untyped = text && strstr(text, "[abi:v");
    char *list = text && !is_untyped ? parameter_list(text) : NULL;
    ParameterTypes types = {0};
    if (!list || !read_list(list, &types))
        types = (ParameterTypes){.is_untyped = is_untyped, .count = -1};
    free(text);
    return types;
}
