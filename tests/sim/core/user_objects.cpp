#include "user_objects.h"

#include <semaphore.h>

#include <climits>
#include <deque>
#include <utility>

#include "pool.h"

namespace sim
{

struct UserObject {
    bool alive;
    void *subject;
    CUhostFn destroy;
    std::weak_ptr<UserObject> self;
    std::vector<UserReference> owned; // by the program, and not by a graph
};

namespace
{

auto &objects = *new Pool<UserObject, 1U << 20U>;
auto &due = *new std::deque<std::pair<CUhostFn, void *>>;
sem_t due_count;

void *run_destructors(void * /*unused*/)
{
    for (;;) {
        if (sem_wait(&due_count) == 0) {
            const Lock lock;
            const auto [destroy, subject] = due.front();
            due.pop_front();
            const Unlock unlock;
            destroy(subject);
        }
    }
}

bool start_thread()
{
    pthread_t runner{};
    return sem_init(&due_count, 0, 0) == 0 &&
           pthread_create(&runner, nullptr, run_destructors, nullptr) == 0 &&
           pthread_detach(runner) == 0;
}

void end(UserObject *object)
{
    due.emplace_back(object->destroy, object->subject);
    objects.give_back(object);
    sem_post(&due_count);
}

} // namespace

CUresult create_user_object(void **handle, void *subject, CUhostFn destroy, unsigned count,
                            unsigned flags)
{
    if (handle == nullptr || destroy == nullptr || count == 0 || count > INT_MAX ||
        flags != CU_USER_OBJECT_NO_DESTRUCTOR_SYNC) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    static const bool has_thread = start_thread();
    UserObject *object = has_thread ? objects.take() : nullptr;
    if (object == nullptr) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    const UserReference reference(object, end);
    object->subject = subject;
    object->destroy = destroy;
    object->self = reference;
    object->owned.assign(count, reference);
    *handle = object;
    return CUDA_SUCCESS;
}

UserReference find_user_object(const void *handle)
{
    const UserObject *object = objects.find(handle);
    return object != nullptr ? object->self.lock() : nullptr;
}

CUresult release_user_object(const void *handle, unsigned count)
{
    const UserReference object = find_user_object(handle);
    if (object == nullptr || count == 0 || count > object->owned.size()) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    object->owned.resize(object->owned.size() - count);
    return CUDA_SUCCESS;
}

} // namespace sim
