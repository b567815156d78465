/* Just enough JSON for a signal handler: no allocation, no stdio. */
#ifndef CUDADBG_JSON_H
#define CUDADBG_JSON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { JSON_LONGEST_STRING = 1024 }; /* letters; the rest is left out */

typedef struct {
    int file;
    bool failed;
    char last;
    size_t used;
    char buffer[4096];
} Json;

void json_begin(Json *out, int file);

/* Returns whether everything so far has been written. */
bool json_flush(Json *out);

void json_raw(Json *out, const char *text);

/* As json_raw, after a comma unless an array has only just been opened. */
void json_item(Json *out, const char *text);

void json_number(Json *out, const char *before, long long value);

/* One letter of a string, escaped. */
void json_letter(Json *out, uint32_t letter);

/* A whole string from UTF-8, which may be cut short or hold lone surrogates. */
void json_string(Json *out, const char *text);

#endif
