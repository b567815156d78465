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
UNSUPPORTED(cuLaunchCooperativeKernel)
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
