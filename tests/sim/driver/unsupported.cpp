// Functions that must be found, but serve only features that are not simulated. They ignore
// their arguments, so this file leaves out cuda.h and its prototypes.
namespace
{
constexpr int not_supported = 801;
}

#define UNSUPPORTED(name)                                                                          \
    extern "C" int name()                                                                          \
    {                                                                                              \
        return not_supported;                                                                      \
    }

UNSUPPORTED(cuGetExportTable) // NVRTC calls it, for its cache, without checking that it was found
UNSUPPORTED(cuLinkAddData_v2)
UNSUPPORTED(cuLinkComplete)
UNSUPPORTED(cuLinkCreate_v2)
UNSUPPORTED(cuMemAddressFree)
UNSUPPORTED(cuMemAddressReserve)
UNSUPPORTED(cuMemCreate)
UNSUPPORTED(cuMemExportToShareableHandle)
UNSUPPORTED(cuMemGetAllocationGranularity)
UNSUPPORTED(cuMemGetAllocationPropertiesFromHandle)
UNSUPPORTED(cuMemImportFromShareableHandle)
UNSUPPORTED(cuMemMap)
UNSUPPORTED(cuMemRelease)
UNSUPPORTED(cuMemRetainAllocationHandle)
UNSUPPORTED(cuMemSetAccess)
UNSUPPORTED(cuMemUnmap)
UNSUPPORTED(cuOccupancyMaxActiveClusters)
UNSUPPORTED(cuTensorMapEncodeTiled)

// cuda.core, which Numba uses, refuses a driver that lacks any of these.
UNSUPPORTED(cuArray3DCreate_v2)
UNSUPPORTED(cuArrayDestroy)
UNSUPPORTED(cuCtxFromGreenCtx)
UNSUPPORTED(cuDevResourceGenerateDesc)
UNSUPPORTED(cuDeviceGetMemPool)
UNSUPPORTED(cuGraphInstantiateWithParams)
UNSUPPORTED(cuGraphNodeFindInClone)
UNSUPPORTED(cuGraphNodeSetParams)
UNSUPPORTED(cuGraphReleaseUserObject)
UNSUPPORTED(cuGraphicsUnmapResources)
UNSUPPORTED(cuGraphicsUnregisterResource)
UNSUPPORTED(cuGreenCtxCreate)
UNSUPPORTED(cuGreenCtxDestroy)
UNSUPPORTED(cuGreenCtxStreamCreate)
UNSUPPORTED(cuIpcOpenEventHandle)
UNSUPPORTED(cuLaunchHostFunc)
UNSUPPORTED(cuLibraryLoadFromFile)
UNSUPPORTED(cuLinkDestroy)
UNSUPPORTED(cuMemAllocAsync)
UNSUPPORTED(cuMemAllocFromPoolAsync)
UNSUPPORTED(cuMemAllocHost_v2)
UNSUPPORTED(cuMemFreeAsync)
UNSUPPORTED(cuMemPoolCreate)
UNSUPPORTED(cuMemPoolDestroy)
UNSUPPORTED(cuMemPoolImportFromShareableHandle)
UNSUPPORTED(cuMemPoolImportPointer)
UNSUPPORTED(cuMemPoolSetAccess)
UNSUPPORTED(cuMipmappedArrayCreate)
UNSUPPORTED(cuMipmappedArrayDestroy)
UNSUPPORTED(cuMipmappedArrayGetLevel)
UNSUPPORTED(cuSurfObjectCreate)
UNSUPPORTED(cuSurfObjectDestroy)
UNSUPPORTED(cuTexObjectCreate)
UNSUPPORTED(cuTexObjectDestroy)
