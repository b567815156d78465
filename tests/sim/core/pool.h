// Objects whose addresses serve as handles. Any pointer can be validated without reading through
// it.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <new>

namespace sim
{

// Zeroed pages that cost nothing until they are touched.
inline char *map_pages(size_t bytes)
{
    void *pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return pages == MAP_FAILED ? nullptr : static_cast<char *>(pages);
}

// Items are never destroyed, and a reused one keeps its fields.
template <class T, size_t Capacity>
class Pool
{
  public:
    T *take()
    {
        // Reuse is put off so that a stale handle is usually refused.
        constexpr size_t quarantine = 64;
        T *item = nullptr;
        if (spare_.size() > quarantine) {
            item = spare_.front();
            spare_.pop_front();
        } else {
            if (items_ == nullptr) {
                items_ = reinterpret_cast<T *>(map_pages(Capacity * sizeof(T)));
            }
            if (items_ == nullptr || used_ == Capacity) {
                return nullptr;
            }
            item = new (items_ + used_++) T();
        }
        item->alive = true;
        return item;
    }

    void give_back(T *item)
    {
        item->alive = false;
        spare_.push_back(item);
    }

    T *find(const void *handle) const
    {
        const size_t offset =
            reinterpret_cast<uintptr_t>(handle) - reinterpret_cast<uintptr_t>(items_);
        if (offset >= used_ * sizeof(T) || offset % sizeof(T) != 0) {
            return nullptr;
        }
        T *item = static_cast<T *>(const_cast<void *>(handle));
        return item->alive ? item : nullptr;
    }

    T *begin() const
    {
        return items_;
    }
    T *end() const
    {
        return items_ + used_;
    }

  private:
    T *items_ = nullptr;
    size_t used_ = 0;
    std::deque<T *> spare_;
};

} // namespace sim
