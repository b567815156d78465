// NCCL without a network. Each collective is queued by name. With one rank it also copies its input
// to its output, which is the right answer; with more, nothing is exchanged. A non-blocking
// communicator queues its work only when the same thread has asked twice for its progress.
#include <nccl.h>

#include <utility>
#include <vector>

#include "../core/copies.h"
#include "library.h"

using namespace sim;

struct ncclComm {
    int ranks, rank;
    bool blocks;
};

namespace
{

struct Postponed {
    const char *name;
    cudaStream_t stream;
    Work *work;
};

thread_local std::vector<Postponed> postponed;
thread_local int group_depth = 0;
thread_local bool has_been_asked = false;

ncclResult_t progress()
{
    return postponed.empty() || group_depth != 0 ? ncclSuccess : ncclInProgress;
}

size_t element_bytes(ncclDataType_t type)
{
    if (type == ncclInt64 || type == ncclUint64 || type == ncclFloat64) {
        return 8;
    }
    if (type == ncclInt32 || type == ncclUint32 || type == ncclFloat32) {
        return 4;
    }
    return type == ncclFloat16 || type == ncclBfloat16 ? 2 : 1;
}

ncclResult_t collective(const char *name, const void *from, void *to, size_t count,
                        ncclDataType_t type, ncclComm_t group, cudaStream_t stream)
{
    Work *work = nullptr;
    if (group->ranks == 1 && from != to) {
        const Lock lock;
        work = new_work(Work::Kind::copy);
        work->transfer = flat(to, from, count * element_bytes(type));
    }
    if (!group->blocks) {
        postponed.push_back({name, stream, work});
        return progress();
    }
    return library_launch(stream, name, work) ? ncclSuccess : ncclUnhandledCudaError;
}

} // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    *id = {};
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *group, int ranks, ncclUniqueId, int rank)
{
    *group = new ncclComm{ranks, rank, true};
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *group, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    const ncclResult_t result = ncclCommInitRank(group, ranks, id, rank);
    (*group)->blocks = config == nullptr || config->blocking != 0;
    return result;
}

ncclResult_t ncclCommFinalize(ncclComm_t)
{
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t group)
{
    delete group;
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t group)
{
    return ncclCommDestroy(group);
}

ncclResult_t ncclCommCount(ncclComm_t group, int *ranks)
{
    *ranks = group->ranks;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t group, int *rank)
{
    *rank = group->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *error)
{
    *error = progress();
    if (*error == ncclInProgress && std::exchange(has_been_asked, !has_been_asked)) {
        *error = ncclSuccess;
        for (const Postponed &each : std::exchange(postponed, {})) {
            if (!library_launch(each.stream, each.name, each.work)) {
                *error = ncclUnhandledCudaError;
            }
        }
    }
    return ncclSuccess;
}

ncclResult_t ncclGroupStart()
{
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd()
{
    group_depth--;
    return progress();
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t, ncclComm_t group, cudaStream_t stream)
{
    return collective("ncclAllReduce", from, to, count, type, group, stream);
}

ncclResult_t ncclReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t,
                        int /*root*/, ncclComm_t group, cudaStream_t stream)
{
    return collective("ncclReduce", from, to, count, type, group, stream);
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type,
                               ncclRedOp_t, ncclComm_t group, cudaStream_t stream)
{
    return collective("ncclReduceScatter", from, to, count, type, group, stream);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclComm_t group, cudaStream_t stream)
{
    return collective("ncclAllGather", from, to, count, type, group, stream);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type,
                           int /*root*/, ncclComm_t group, cudaStream_t stream)
{
    return collective("ncclBroadcast", from, to, count, type, group, stream);
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int /*root*/,
                       ncclComm_t group, cudaStream_t stream)
{
    return collective("ncclBcast", buffer, buffer, count, type, group, stream);
}

ncclResult_t ncclSend(const void *, size_t count, ncclDataType_t type, int /*peer*/,
                      ncclComm_t group, cudaStream_t stream)
{
    return collective("ncclSend", nullptr, nullptr, count, type, group, stream);
}

ncclResult_t ncclRecv(void *, size_t count, ncclDataType_t type, int /*peer*/, ncclComm_t group,
                      cudaStream_t stream)
{
    return collective("ncclRecv", nullptr, nullptr, count, type, group, stream);
}
