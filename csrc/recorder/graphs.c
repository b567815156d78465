#include "graphs.h"
#include "os/system.h"

enum { HANDLE_BUCKETS = 4096, SLOTS_PER_BATCH = 1024, SLOTS_PER_CAPTURE = 128 };

typedef struct GraphHandle {
    const void *handle;
    GraphRecord *record;
    struct GraphHandle *next_in_bucket, *next_of_record;
} GraphHandle;

/* It grows to the most that was in use at once. */
typedef struct {
    const Device *device;
    ProgressSlot *free;
    size_t free_count;
} SlotStock;

static Lock lock = LOCK_INITIALIZER;
static GraphRecord *newest;
static GraphHandle *buckets[HANDLE_BUCKETS];
static SlotStock stocks[MAX_DEVICES];
static unsigned last_serial, lives_collected;
static atomic_int keepers;

void graphs_lock(void)
{
    lock_acquire(&lock);
}

void graphs_unlock(void)
{
    lock_release(&lock);
}

void graphs_keep(bool keep)
{
    keepers += keep ? 1 : -1;
}

static void put_back(ProgressSlot *slot)
{
    SlotStock *stock = &stocks[slot->device->ordinal];
    if (stock->device != slot->device)
        return; /* a reset has unpinned it */
    __atomic_store_n(slot->word, 0, __ATOMIC_RELAXED);
    slot->next_free = stock->free;
    stock->free = slot;
    stock->free_count++;
}

Status graphs_stock_slots(const Device *device)
{
    SlotStock *stock = &stocks[device->ordinal];
    graphs_lock();
    if (stock->device != device)
        *stock = (SlotStock){.device = device};
    bool has_enough = stock->free_count >= SLOTS_PER_CAPTURE;
    graphs_unlock();
    if (has_enough)
        return STATUS_OK;

    /* The slots follow their words, and so are never freed either. */
    struct {
        unsigned words[SLOTS_PER_BATCH];
        ProgressSlot slots[SLOTS_PER_BATCH];
    } *batch = NULL;
    CUdeviceptr on_device = 0;
    TRY(device_pin(sizeof *batch, (void **)&batch, &on_device));
    graphs_lock();
    for (size_t i = 0; i < SLOTS_PER_BATCH; i++) {
        batch->slots[i] =
            (ProgressSlot){&batch->words[i], on_device + i * sizeof(unsigned), device, NULL};
        put_back(&batch->slots[i]);
    }
    graphs_unlock();
    return STATUS_OK;
}

ProgressSlot *graphs_take_slot(const Device *device)
{
    SlotStock *stock = &stocks[device->ordinal];
    ProgressSlot *slot = stock->device == device ? stock->free : NULL;
    if (slot) {
        stock->free = slot->next_free;
        stock->free_count--;
    }
    return slot;
}

/* The link that holds the handle, or else the one that ends its bucket. */
static GraphHandle **link_to(const void *handle)
{
    GraphHandle **link =
        &buckets[((uintptr_t)handle * 0x9E3779B97F4A7C15ULL >> 40) % HANDLE_BUCKETS];
    while (*link && (*link)->handle != handle)
        link = &(*link)->next_in_bucket;
    return link;
}

static void forget_handle(const void *handle)
{
    GraphHandle **link = link_to(handle);
    GraphHandle *known = *link;
    if (!known)
        return;
    *link = known->next_in_bucket;
    for (link = &known->record->handles; *link != known;)
        link = &(*link)->next_of_record;
    *link = known->next_of_record;
    free(known);
}

void graphs_set_handle(const void *handle, GraphRecord *record)
{
    forget_handle(handle);
    GraphHandle *known = record ? malloc(sizeof *known) : NULL;
    if (!known)
        return;
    *known = (GraphHandle){handle, record, NULL, record->handles};
    *link_to(handle) = record->handles = known;
}

GraphRecord *graphs_with_handle(const void *handle)
{
    const GraphHandle *known = *link_to(handle);
    /* If it is over, it was destroyed unseen, and the handle is now another graph's. */
    return known && !known->record->life.is_over ? known->record : NULL;
}

GraphRecord *graphs_add(CUgraph graph, const Device *device)
{
    GraphRecord *record = calloc(1, sizeof *record);
    if (!record)
        return NULL;
    last_serial = last_serial + 1 ?: 1;
    record->serial = last_serial;
    record->device = device;
    record->older = newest;
    newest = record;
    /* If the driver refuses, the record serves all the same, and is kept for good. */
    (void)graph_watch(graph, &record->life);
    return record;
}

void graphs_add_child(GraphRecord *parent, GraphRecord *child)
{
    size_t bytes = (parent->child_count + 1) * sizeof *parent->children;
    unsigned *children = child ? realloc(parent->children, bytes) : NULL;
    if (child)
        child->times_embedded++;
    if (!children) {
        parent->has_gaps = true;
        return;
    }
    children[parent->child_count] = child->serial;
    parent->children = children;
    parent->child_count++;
}

GraphRecord *graphs_newest(void)
{
    return newest;
}

GraphRecord *graphs_with_serial(unsigned serial)
{
    GraphRecord *record = newest;
    while (record && record->serial != serial)
        record = record->older;
    return record;
}

unsigned graphs_note_replay(const void *executable, const StreamMarkers *stream)
{
    graphs_lock();
    GraphRecord *record = graphs_with_handle(executable);
    if (record && record->last_executable) {
        record->has_several_executables |= record->last_executable != executable;
        record->has_several_streams |= record->last_stream != stream;
    }
    if (record) {
        record->last_executable = executable;
        record->last_stream = stream;
    }
    unsigned serial = record ? record->serial : 0;
    graphs_unlock();
    return serial;
}

static void free_record(GraphRecord *record)
{
    for (GraphHandle *known = record->handles, *next = NULL; known; known = next) {
        next = known->next_of_record;
        *link_to(known->handle) = known->next_in_bucket;
        free(known);
    }
    for (Lane *lane = record->lanes, *next = NULL; lane; lane = next) {
        next = lane->next;
        for (size_t i = 0; i < lane->count; i++) {
            entry_release(&lane->launches[i].entry);
            free(lane->launches[i].addresses);
        }
        if (lane->slot)
            put_back(lane->slot);
        free(lane->launches);
        free(lane);
    }
    free(record->children);
    free(record);
}

void graphs_free_ended(void)
{
    if (lives_collected == graph_lives_ended || keepers || sticky_error_seen)
        return;
    lives_collected = graph_lives_ended;
    for (GraphRecord **link = &newest; *link;) {
        GraphRecord *record = *link;
        if (record->life.is_over) {
            *link = record->older;
            free_record(record);
        } else {
            link = &record->older;
        }
    }
}

void graphs_forget_progress(void)
{
    graphs_lock();
    for (const GraphRecord *record = newest; record; record = record->older) {
        for (const Lane *lane = record->lanes; lane; lane = lane->next) {
            if (lane->slot)
                __atomic_store_n(lane->slot->word, 0, __ATOMIC_RELAXED);
        }
    }
    graphs_unlock();
}

void graphs_forget_all(void)
{
    /* The parent's graphs are the parent's, and its pinned memory is not mapped here. */
    lock_reset(&lock);
    if (newest)
        memset((void *)buckets, 0, sizeof buckets);
    memset(stocks, 0, sizeof stocks);
    newest = NULL;
    keepers = 0;
}
