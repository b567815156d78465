#include "view.h"

/* No address space is larger, and sums of such sizes cannot overflow. */
#define MAX_SPAN (1ULL << 57)

/* Linux maps nothing below this, so such an address is null plus an offset. */
enum { LOWEST_ADDRESS = 4096 };

void view_make_contiguous(View *view)
{
    u64 stride = (u64)view->dtype->bytes;
    for (int i = view->rank - 1; i >= 0; i--) {
        view->strides[i] = (i64)stride;
        stride *= (u64)view->shape[i]; /* an overflow is caught by view_measure */
    }
}

static u64 magnitude(i64 value)
{
    return value < 0 ? 0 - (u64)value : (u64)value;
}

int view_measure(View *view)
{
    bool empty = false;
    for (int i = 0; i < view->rank; i++) {
        if (view->shape[i] < 0)
            return refuse("negative_size", "%lld", view->shape[i]);
        empty |= view->shape[i] == 0;
    }
    view->start = view->data;
    view->count = view->span = 0;
    if (empty)
        return 0;

    i64 count = 1;
    view->span = (u64)view->dtype->bytes;
    for (int i = 0; i < view->rank; i++) {
        u64 reach = 0;
        if (__builtin_mul_overflow(count, view->shape[i], &count) ||
            __builtin_mul_overflow(magnitude(view->strides[i]), view->shape[i] - 1, &reach) ||
            reach > MAX_SPAN - view->span)
            return refuse("too_large", "");
        view->span += reach;
        view->start -= view->strides[i] < 0 ? reach : 0;
    }
    view->count = (u64)count;
    if (view->data < LOWEST_ADDRESS)
        return refuse("null", "");
    if (view->start > view->data || view->start + view->span < view->start)
        return refuse("too_large", "");
    return 0;
}

typedef struct {
    unsigned memory_type; /* 0 if the driver does not know the address */
    CUcontext context;    /* NULL for memory that belongs to none, such as a pool's */
    CUdeviceptr start;
    size_t size;
} Allocation;

static Status find_allocation(u64 address, Allocation *found)
{
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_CONTEXT,
                                   CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                   CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    void *values[] = {&found->memory_type, (void *)&found->context, &found->start, &found->size};
    *found = (Allocation){0};
    Status status = CU(cuPointerGetAttributes, 4, names, values, address);
    /* cuda.h gives both this error and zeroed attributes as the answer for a foreign address. */
    return status.code == CUDA_ERROR_INVALID_CONTEXT ? STATUS_OK : status;
}

Status view_verify_on_device(const View *view, CUcontext context, const char **reason)
{
    Allocation allocation;
    TRY(find_allocation(view->start, &allocation));
    if (!allocation.memory_type) {
        *reason = "not_device_memory";
        return STATUS_OK;
    }
    if (allocation.memory_type == CU_MEMORYTYPE_DEVICE && allocation.context &&
        allocation.context != context) {
        *reason = "other_context";
        return STATUS_OK;
    }
    u64 end = view->start + view->span;
    if (!allocation.context) {
        /* Its range is what was reserved, which can be far more than is mapped. */
        Allocation last;
        TRY(find_allocation(end - 1, &last));
        if (!last.memory_type)
            *reason = "past_allocation";
    }
    /* An array may run on through allocations that are mapped side by side. */
    for (u64 reached = view->start; allocation.start + allocation.size < end;) {
        /* A driver that gives no range cannot be asked more than whether the last byte is known. */
        bool has_range = allocation.start + allocation.size > reached;
        reached = has_range ? allocation.start + allocation.size : end - 1;
        TRY(find_allocation(reached, &allocation));
        if (!allocation.memory_type)
            *reason = "past_allocation";
        if (!allocation.memory_type || !has_range)
            break;
    }
    return STATUS_OK;
}

static void insert_by_stride(Axis *axes, int count, Axis axis)
{
    for (; count > 0 && axes[count - 1].stride > axis.stride; count--)
        axes[count] = axes[count - 1];
    axes[count] = axis;
}

/* Merges neighbours that are one longer axis, both in memory and in row-major order. */
static int merge_axes(Axis *axes, int count)
{
    int last = 0;
    for (int i = 1; i < count; i++) {
        Axis *inner = &axes[last];
        if (axes[i].stride == inner->stride * (i64)inner->size &&
            axes[i].weight == inner->weight * (i64)inner->size)
            inner->size *= axes[i].size;
        else
            axes[++last] = axes[i];
    }
    return last + 1;
}

int view_to_layout(const View *view, bool keep_repeats, Layout *layout)
{
    Axis axes[64]; /* each has a size of 2 or more, and their product fits an i64 */
    int rank = 0;
    i64 weight = 1;
    layout->data = view->start;
    layout->count = 1;
    layout->first_position = 0;
    for (int i = view->rank - 1; i >= 0; weight *= view->shape[i--]) {
        i64 stride = view->strides[i];
        if (view->shape[i] == 1 || (stride == 0 && !keep_repeats))
            continue;
        if (stride < 0)
            layout->first_position += (view->shape[i] - 1) * weight;
        layout->count *= (u64)view->shape[i];
        Axis axis = {(u64)view->shape[i], (i64)magnitude(stride), stride < 0 ? -weight : weight};
        insert_by_stride(axes, rank++, axis);
    }
    if (rank == 0)
        axes[rank++] = (Axis){1, view->dtype->bytes, 1};
    layout->rank = merge_axes(axes, rank);
    if (layout->rank > LAYOUT_MAX_AXES)
        return refuse("too_large", "");

    u64 gapless_stride = (u64)view->dtype->bytes;
    layout->dense = true;
    for (int i = 0; i < layout->rank; i++) {
        layout->axes[i] = axes[i];
        layout->dense &= (u64)axes[i].stride == gapless_stride;
        gapless_stride *= axes[i].size;
    }
    return 0;
}

PyObject *sizes_to_python(const i64 *sizes, int count)
{
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *size = PyLong_FromLongLong(sizes[i]);
        if (size)
            PyTuple_SET_ITEM(tuple, i, size);
        else
            Py_CLEAR(tuple);
    }
    return tuple;
}
