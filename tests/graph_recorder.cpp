// Records a queue into a SYCL graph and replays it, as torch's XPUGraph does.
#include <sycl/sycl.hpp>

namespace syclex = sycl::ext::oneapi::experimental;
using Graph = syclex::command_graph<syclex::graph_state::modifiable>;

extern "C" Graph* begin_recording(sycl::queue* queue) {
  if (!queue->get_device().has(sycl::aspect::ext_oneapi_limited_graph)) return nullptr;
  auto* graph = new Graph(queue->get_context(), queue->get_device());
  graph->begin_recording(*queue);
  return graph;
}

extern "C" void end_recording(Graph* graph) { graph->end_recording(); }

extern "C" void replay(sycl::queue* queue, Graph* graph) {
  auto executable = graph->finalize();
  queue->ext_oneapi_graph(executable).wait();
}
