#include "work.h"

#include <algorithm>
#include <cstring>

#include "kernels.h"

namespace sim
{

namespace
{

constexpr size_t kept_capacity = 4096;
constexpr size_t cache_line_bytes = 64;

class WorkList
{
  public:
    Work *first() const
    {
        return first_;
    }

    void append(Work &work)
    {
        work.previous = last_;
        work.next = nullptr;
        (last_ != nullptr ? last_->next : first_) = &work;
        last_ = &work;
    }

    void remove(Work &work)
    {
        if (work.previous == nullptr && first_ != &work) {
            return;
        }
        (work.previous != nullptr ? work.previous->next : first_) = work.next;
        (work.next != nullptr ? work.next->previous : last_) = work.previous;
        work.previous = work.next = nullptr;
    }

  private:
    Work *first_ = nullptr, *last_ = nullptr;
};

WorkList unapplied;
WorkList staged_for_host;
Work *spare = nullptr;

void copy_rows(const Transfer &transfer)
{
    for (size_t row = 0; row < transfer.rows; row++) {
        memmove(transfer.to + row * transfer.to_pitch, transfer.from + row * transfer.from_pitch,
                transfer.width);
    }
}

void stage(Work &work)
{
    Transfer &transfer = work.transfer;
    work.data.resize(transfer.width * transfer.rows);
    copy_rows({work.data.data(), transfer.from, transfer.width, transfer.rows, transfer.width,
               transfer.from_pitch});
    transfer.from = work.data.data();
    transfer.from_pitch = transfer.width;
    staged_for_host.append(work);
}

// A round trip through pinned memory must read what the host has not been shown yet.
void overlay_staged(const Transfer &upload)
{
    for (const Work *work = staged_for_host.first(); work != nullptr; work = work->next) {
        const Transfer &staged = work->transfer;
        for (size_t pair = 0; pair < upload.rows * staged.rows; pair++) {
            const size_t row = pair / staged.rows;
            const size_t staged_row = pair % staged.rows;
            const char *read = upload.from + row * upload.from_pitch;
            const char *written = staged.to + staged_row * staged.to_pitch;
            const char *begin = std::max(read, written);
            const char *end = std::min(read + upload.width, written + staged.width);
            if (begin < end) {
                memcpy(upload.to + row * upload.to_pitch + (begin - read),
                       staged.from + staged_row * staged.from_pitch + (begin - written),
                       end - begin);
            }
        }
    }
}

void fill(const Transfer &transfer, const std::vector<char> &pattern)
{
    if (pattern.size() == 1) {
        memset(transfer.to, pattern[0], transfer.width);
        return;
    }
    for (size_t offset = 0; offset < transfer.width; offset += pattern.size()) {
        memcpy(transfer.to + offset, pattern.data(), pattern.size());
    }
}

void apply(Work &work)
{
    unapplied.remove(work);
    work.applied = true;
    switch (work.kind) {
    case Work::Kind::kernel:
        work.fault = run_kernel(work);
        state.may_hold_a_fault |= work.fault != CUDA_SUCCESS;
        break;
    case Work::Kind::fill:
        fill(work.transfer, work.data);
        break;
    case Work::Kind::copy:
        copy_rows(work.transfer);
        break;
    case Work::Kind::copy_from_host:
        copy_rows(work.transfer);
        overlay_staged(work.transfer);
        break;
    case Work::Kind::copy_to_host:
        stage(work);
        break;
    }
}

} // namespace

Work *new_work(Work::Kind kind)
{
    Work *work = spare != nullptr ? spare : new Work;
    spare = work->next;
    if (spare != nullptr) {
        // In a long queue the next launch's buffer is cold, and the misses would be most of its
        // cost.
        for (size_t offset = 0; offset < spare->data.size(); offset += cache_line_bytes) {
            __builtin_prefetch(spare->data.data() + offset, 1);
        }
        __builtin_prefetch(spare->next);
    }
    work->next = nullptr;
    work->kind = kind;
    work->applied = false;
    work->needs = {};
    work->fault = CUDA_SUCCESS;
    return work;
}

void schedule(Work &work)
{
    unapplied.append(work);
}

CUresult finish(Work &work)
{
    if (work.kind == Work::Kind::copy_to_host) {
        copy_rows(work.transfer);
    } else if (!work.applied) {
        apply(work);
    }
    publish_stores(work);
    publish_text(work);
    return work.fault;
}

void discard(Work *work)
{
    (work->applied ? staged_for_host : unapplied).remove(*work);
    forget_output(*work);
    work->user_objects.clear();
    if (work->data.capacity() > kept_capacity) {
        work->data = std::vector<char>();
    }
    work->next = spare;
    spare = work;
}

void settle()
{
    while (Work *work = unapplied.first()) {
        apply(*work);
    }
}

} // namespace sim
