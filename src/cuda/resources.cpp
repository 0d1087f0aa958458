// Memory, events and graphs, each released with its last owner.
#include "cuda/check.h"
#include "cuda/runtime.h"

namespace mxfour::cuda {
namespace {

cudaStream_t stream_of(const Context& context) { return static_cast<cudaStream_t>(context.stream); }

std::shared_ptr<void> allocate(int64_t bytes, Device device) {
  const Stream current(device, {});
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), "allocating " + std::to_string(bytes) + " bytes");
  return {memory, cudaFree};
}

std::shared_ptr<void> allocate_staging(int64_t bytes, Device device) {
  const Stream current(device, {});
  void* memory = nullptr;
  check(cudaMallocHost(&memory, bytes), "pinning " + std::to_string(bytes) + " bytes");
  return {memory, cudaFreeHost};
}

void copy(void* to, const void* from, int64_t bytes, Device device, const Context& context) {
  const Stream current(device, context);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(context)), "copying");
}

std::function<void()> mark(Device device, const Context& context) {
  const Stream current(device, context);
  cudaEvent_t created = nullptr;
  check(cudaEventCreateWithFlags(&created, cudaEventDisableTiming), "creating an event");
  const std::shared_ptr<CUevent_st> event(created, cudaEventDestroy);
  check(cudaEventRecord(created, stream_of(context)), "recording an event");
  return [event] { check(cudaEventSynchronize(event.get()), "waiting for the device"); };
}

/// On a stream of its own, since the default stream cannot be captured.
Work record(const Work& work, Device device, const Context& context) {
  const Stream current(device, context);
  cudaStream_t created = nullptr;
  check(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking), "creating a stream");
  const std::shared_ptr<CUstream_st> stream(created, cudaStreamDestroy);
  const auto end = [&] {
    cudaGraph_t graph = nullptr;
    cudaStreamEndCapture(created, &graph);
    return std::shared_ptr<CUgraph_st>(graph, cudaGraphDestroy);
  };
  Context capturing = context;
  capturing.stream = created;
  check(cudaStreamBeginCapture(created, cudaStreamCaptureModeRelaxed), "starting a capture");
  try {
    work(capturing);
  } catch (...) {
    end();
    throw;
  }
  cudaGraphExec_t instance = nullptr;
  check(cudaGraphInstantiate(&instance, end().get()), "making a graph");
  return [device, graph = std::shared_ptr<CUgraphExec_st>(instance, cudaGraphExecDestroy)](
             const Context& replaying) {
    const Stream selected(device, replaying);
    check(cudaGraphLaunch(graph.get(), stream_of(replaying)), "launching a graph");
  };
}

}  // namespace

const Runtime kRuntime{allocate, allocate_staging, copy, copy_staged, mark, record};

}  // namespace mxfour::cuda
