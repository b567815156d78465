#include "json.h"

#include <unistd.h>

void json_begin(Json *out, int file)
{
    out->file = file;
    out->failed = false;
    out->last = '\0';
    out->used = 0;
}

bool json_flush(Json *out)
{
    for (size_t done = 0; done < out->used && !out->failed;) {
        ssize_t count = write(out->file, out->buffer + done, out->used - done);
        out->failed = count <= 0;
        done += (size_t)count;
    }
    out->used = 0;
    return !out->failed;
}

static void put(Json *out, char byte)
{
    if (out->used == sizeof out->buffer)
        json_flush(out);
    out->buffer[out->used++] = out->last = byte;
}

void json_raw(Json *out, const char *text)
{
    while (*text)
        put(out, *text++);
}

void json_item(Json *out, const char *text)
{
    if (out->last != '[')
        json_raw(out, ", ");
    json_raw(out, text);
}

void json_number(Json *out, const char *before, long long value)
{
    char digits[24] = {0};
    char *first = digits + sizeof digits - 1;
    unsigned long long rest = value < 0 ? -(unsigned long long)value : (unsigned long long)value;
    do {
        *--first = (char)('0' + rest % 10);
    } while (rest /= 10);
    if (value < 0)
        *--first = '-';
    json_raw(out, before);
    json_raw(out, first);
}

static void put_escape(Json *out, uint32_t unit)
{
    json_raw(out, "\\u");
    for (int shift = 12; shift >= 0; shift -= 4)
        put(out, "0123456789abcdef"[unit >> shift & 0xF]);
}

void json_letter(Json *out, uint32_t letter)
{
    if (letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\') {
        put(out, (char)letter);
    } else if (letter < 0x10000) {
        put_escape(out, letter);
    } else {
        put_escape(out, 0xD800 | ((letter - 0x10000) >> 10 & 0x3FF));
        put_escape(out, 0xDC00 | (letter & 0x3FF));
    }
}

void json_string(Json *out, const char *text)
{
    const unsigned char *next = (const unsigned char *)text;
    put(out, '"');
    for (int count = 0; *next && count < JSON_LONGEST_STRING; count++) {
        uint32_t letter = *next++;
        int trailing = (letter >= 0xC0) + (letter >= 0xE0) + (letter >= 0xF0);
        if (trailing)
            letter &= 0x3FU >> trailing;
        for (; trailing && (*next & 0xC0) == 0x80; trailing--)
            letter = letter << 6 | (*next++ & 0x3F);
        json_letter(out, trailing ? '?' : letter);
    }
    put(out, '"');
}
