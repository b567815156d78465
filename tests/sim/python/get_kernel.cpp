// What torch.library.get_kernel does, for PyTorch 2.8, which lacks it. The dispatch table is
// private, so this is compiled with -fno-access-control.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/jit/python/pybind_utils.h>

namespace
{

struct Kernel {
    c10::OperatorHandle op;
    c10::KernelFunction function; // a copy, which outlives an override of the table's entry
};

Kernel get_kernel(const std::string &name, const std::string &key)
{
    const size_t dot = name.find('.');
    const std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.substr(0, dot).c_str(),
                                                                   overload.c_str());
    return {op, op.operatorDef_->op.lookup(c10::DispatchKeySet(c10::parseDispatchKey(key)))};
}

py::object call_boxed(const Kernel &kernel, c10::DispatchKeySet keys, const py::args &args,
                      const py::kwargs &kwargs)
{
    auto stack = torch::jit::createStackForSchema(kernel.op.schema(), args, kwargs, std::nullopt);
    kernel.function.callBoxed(kernel.op, keys, &stack);
    return torch::jit::createPyObjectForStack(std::move(stack));
}

} // namespace

PYBIND11_MODULE(cudasim_get_kernel, module)
{
    py::class_<Kernel>(module, "Kernel").def("call_boxed", &call_boxed);
    module.def("get_kernel", &get_kernel);
}
