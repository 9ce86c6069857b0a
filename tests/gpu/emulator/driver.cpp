// A mock of libcuda, with the rules that the real one enforces. It is compiled against NVIDIA's
// own header, so the names, signatures and constants that the binding uses are the real ones.
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>

#include <string>
#include <vector>

#include "device.h"

struct CUfunc_st : emulator::KernelInfo {};

struct CUgraph_st {
  struct Node {
    CUfunction function;
    unsigned block_count;
    std::vector<char> argument;
  };
  std::vector<Node> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUstream_st {
  CUgraph capture = nullptr;
};

struct CUctx_st {
  std::vector<pthread_t> thread_stack;
};

namespace {

CUctx_st context;
const char* error_message = "";

CUresult report_error(const char* message) {
  return error_message = message, CUDA_ERROR_INVALID_VALUE;
}

CUresult run_node(const CUgraph_st::Node& node) {
  const char* fault_message = emulator::run_grid(node.function->kernel, node.argument.data(),
                                                 node.block_count, node.function->thread_count);
  return fault_message ? report_error(fault_message) : CUDA_SUCCESS;
}

}  // namespace

#define REQUIRE(condition) \
  if (!(condition)) return report_error("needs " #condition)
#define REQUIRE_CONTEXT \
  REQUIRE(!context.thread_stack.empty() && context.thread_stack.back() == pthread_self())

CUresult cuGetErrorString(CUresult, const char** text) {
  return *text = error_message, CUDA_SUCCESS;
}
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  strncpy(name, "Emulator", size);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return *value = 1, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return *value = 7, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return *value = 5, CUDA_SUCCESS;
    default:
      return report_error("the attribute is not emulated");
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice) {
  return *out = &context, CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext new_context) {
  REQUIRE(new_context == &context);
  context.thread_stack.push_back(pthread_self());
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* old_context) {
  REQUIRE_CONTEXT;
  context.thread_stack.pop_back();
  return *old_context = &context, CUDA_SUCCESS;
}

// The module is this library, whichever image is passed.
CUresult cuModuleLoadData(CUmodule* module, const void*) {
  REQUIRE_CONTEXT;
  Dl_info library_info;
  dladdr(&context, &library_info);
  return *module = (CUmodule)dlopen(library_info.dli_fname, RTLD_NOW), CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  REQUIRE_CONTEXT;
  REQUIRE(module);
  *function = (CUfunction)dlsym(module, (std::string("emulated_") + name).c_str());
  return *function ? CUDA_SUCCESS : report_error("no such kernel");
}

CUresult cuLaunchKernel(CUfunction function, unsigned block_count, unsigned blocks_y,
                        unsigned blocks_z, unsigned thread_count, unsigned threads_y,
                        unsigned threads_z, unsigned shared_bytes, CUstream stream,
                        void** arguments, void** extra) {
  REQUIRE_CONTEXT;
  REQUIRE(block_count > 0 && block_count < 1u << 31 && thread_count == function->thread_count);
  REQUIRE(blocks_y * blocks_z * threads_y * threads_z == 1 && !shared_bytes && !extra);
  const char* bytes = (const char*)arguments[0];
  const CUgraph_st::Node node = {function, block_count, {bytes, bytes + function->argument_bytes}};
  if (!stream || !stream->capture) return run_node(node);
  stream->capture->nodes.push_back(node);
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  REQUIRE_CONTEXT;
  REQUIRE(flags == CU_STREAM_NON_BLOCKING);
  return *stream = new CUstream_st, CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  REQUIRE(stream && !stream->capture);
  return delete stream, CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  REQUIRE(stream && !stream->capture && mode == CU_STREAM_CAPTURE_MODE_RELAXED);
  return stream->capture = new CUgraph_st, CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  REQUIRE(stream && stream->capture);
  return *graph = stream->capture, stream->capture = nullptr, CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* out, CUgraph graph, unsigned long long flags) {
  REQUIRE_CONTEXT;
  REQUIRE(!flags);
  return *out = new CUgraphExec_st{*graph}, CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream) {
  REQUIRE_CONTEXT;
  for (const auto& node : graph->nodes) {
    if (const CUresult status = run_node(node)) return status;
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return delete graph, CUDA_SUCCESS; }
