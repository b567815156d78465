#include "from_dlpack.h"

/* Made once: Python's attribute cache goes by address, and would keep every fresh copy. */
static PyObject *exchange_api_name;

int from_dlpack_init(void)
{
    exchange_api_name = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
    return exchange_api_name ? 0 : -1;
}

static int read_device(DLDevice device, View *view)
{
    if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost)
        view->device = ON_HOST;
    else if ((device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged) &&
             device.device_id >= 0)
        view->device = device.device_id;
    else
        return refuse("device", "type %d, number %d", (int)device.device_type, device.device_id);
    return 0;
}

/* CuPy divides a negative stride by the element's size as an unsigned number (cupy#10172).
 * Multiplying back in the same way restores it, and no real stride is that close to 2**64. */
static bool stride_in_bytes(i64 stride, int element_bytes, i64 *bytes)
{
    const u64 longest = 1ULL << 48;
    u64 product = 0;
    if (!__builtin_mul_overflow(stride, element_bytes, bytes))
        return true;
    return !__builtin_mul_overflow(stride, element_bytes, &product) && -product < longest;
}

static int read_tensor(const DLTensor *tensor, View *view)
{
    if (read_device(tensor->device, view) < 0)
        return -1;
    DLDataType type = tensor->dtype;
    view->dtype = type.lanes == 1 ? dtype_from_dlpack(type.code, type.bits) : NULL;
    if (!view->dtype)
        return refuse("dtype", "DLPack code %d with %d bits and %d lanes", type.code, type.bits,
                      type.lanes);
    if (tensor->ndim < 0 || tensor->ndim > VIEW_MAX_RANK)
        return refuse("rank", "%d", tensor->ndim);
    if (tensor->ndim > 0 && !tensor->shape)
        return refuse("no_shape", "");

    view->data = tensor->data ? (uintptr_t)tensor->data + tensor->byte_offset : 0;
    view->swapped = false;
    view->rank = tensor->ndim;
    for (int i = 0; i < view->rank; i++) {
        view->shape[i] = tensor->shape[i];
        /* The stride of an axis that is never stepped along may be anything. */
        i64 stride = tensor->strides && tensor->shape[i] > 1 ? tensor->strides[i] : 0;
        if (!stride_in_bytes(stride, view->dtype->bytes, &view->strides[i]))
            return refuse("too_large", "");
    }
    if (!tensor->strides)
        view_make_contiguous(view);
    return view_measure(view);
}

const DLPackExchangeAPI *exchange_api_of(PyObject *type)
{
    enum { MAX_OLDER_TABLES = 16 };
    PyObject *capsule = PyObject_GetAttr(type, exchange_api_name);
    if (!capsule) {
        if (PyErr_ExceptionMatches(PyExc_AttributeError))
            PyErr_Clear();
        return NULL;
    }
    /* DLPack requires the table to live as long as the process. */
    const DLPackExchangeAPIHeader *header = NULL;
    if (PyCapsule_IsValid(capsule, "dlpack_exchange_api"))
        header = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    Py_DECREF(capsule);
    for (int i = 0; header && i < MAX_OLDER_TABLES; i++, header = header->prev_api) {
        if (header->version.major == DLPACK_MAJOR_VERSION) {
            const DLPackExchangeAPI *api = (const DLPackExchangeAPI *)header;
            return api->dltensor_from_py_object_no_sync && api->current_work_stream ? api : NULL;
        }
    }
    return NULL;
}

static int producer_failed(void)
{
    return PyErr_Occurred() ? -1 : refuse("silent_producer", "");
}

int exchange_view(const DLPackExchangeAPI *api, PyObject *object, bool with_stream, View *view)
{
    DLTensor tensor = {0};
    if (api->dltensor_from_py_object_no_sync(object, &tensor) != 0)
        return producer_failed();
    if (read_tensor(&tensor, view) < 0)
        return -1;
    void *stream = NULL;
    if (with_stream && view->device != ON_HOST &&
        api->current_work_stream(kDLCUDA, view->device, &stream) != 0)
        return producer_failed();
    view->stream = stream;
    return 0;
}

int capsule_view(PyObject *capsule, CUstream stream, View *view)
{
    view->stream = stream;
    if (PyCapsule_IsValid(capsule, "dltensor")) {
        const DLManagedTensor *managed = PyCapsule_GetPointer(capsule, "dltensor");
        return managed ? read_tensor(&managed->dl_tensor, view) : -1;
    }
    if (!PyCapsule_IsValid(capsule, "dltensor_versioned"))
        return refuse("capsule", "%.100R", capsule);
    const DLManagedTensorVersioned *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (!managed)
        return -1;
    if (managed->version.major != DLPACK_MAJOR_VERSION)
        return refuse("version", "%u.%u", managed->version.major, managed->version.minor);
    return read_tensor(&managed->dl_tensor, view);
}
