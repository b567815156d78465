// User objects, through which a program learns that a graph and its replays are over.
#pragma once

#include <memory>

#include "state.h"

namespace sim
{

struct UserObject;

// Once the last reference has gone, the destructor runs on a thread of the driver's.
using UserReference = std::shared_ptr<UserObject>;

CUresult create_user_object(void **handle, void *subject, CUhostFn destroy, unsigned count,
                            unsigned flags);
// Null if the handle is stale.
UserReference find_user_object(const void *handle);
// Drops references that the program owns.
CUresult release_user_object(const void *handle, unsigned count);

} // namespace sim
