// Copies and fills, with the real rules on when the host waits for them.
#pragma once

#include "streams.h"

namespace sim
{

enum class Side : uint8_t { host, device, either };

struct CopyRequest {
    const char *name;
    Transfer transfer;
    Side to, from;
    bool is_async;
};

inline Transfer flat(void *to, const void *from, size_t bytes)
{
    return {static_cast<char *>(to), static_cast<const char *>(from), bytes, 1, bytes, bytes};
}

CUresult copy(const void *stream, const CopyRequest &request);
// Writes `count` copies of the pattern's low `width` bytes.
CUresult fill(const void *stream, const char *name, void *to, uint32_t pattern, size_t width,
              size_t count);
// For a captured copy or fill, whose memory may be gone by the time of a replay.
bool needs_freed_memory(const Work &work);

} // namespace sim
