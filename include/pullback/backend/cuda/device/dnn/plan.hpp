// Choosing one of cuDNN's engines for a graph, remembering the choice, and running it.
#pragma once

#include <map>
#include <optional>
#include <pullback/backend/cuda/device/dnn/descriptor.hpp>

namespace pullback::cuda::dnn {

/// The GPU to plan for: the one behind a handle, or else one that is only described, which needs no driver.
struct Target {
  cudnnHandle_t handle = nullptr;
  const Descriptor* properties = nullptr;
};

/// What an engine may use.
struct Allowance {
  bool tensor_cores = false;  // which would round float factors
  bool compiling = false;     // a kernel for these very sizes, which takes about a second
};

/// Runs `f`, and keeps the message if it throws. cuDNN declines with statuses of every kind: a size may be a bad
/// parameter, and a kernel that does not compile is an internal error.
template <class F>
void attempt(std::string& refusal, const F& f) {
  try {
    f();
  } catch (const Error& error) {
    refusal = error.what();
  }
}

class Plan {
 public:
  /// Takes the first engine in cuDNN's ranking that repeats bit for bit and sums the true products in float. It
  /// throws if there is none.
  Plan(OpGraph graph, const Target& target, const Allowance& allowed) : graph_(std::move(graph)) {
    std::vector<cudnnBackendDescriptor_t> ops;
    for (const Descriptor* op : graph_.ops()) {
      op->finalize();
      ops.push_back(op->raw());
    }
    const Descriptor& whole = graph_.add(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    whole.set_all(CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, ops.size(), ops.data());
    if (target.handle != nullptr) whole.set(graph_handle, CUDNN_TYPE_HANDLE, target.handle);
    whole.finalize();
    std::string refusal;
    for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
      std::vector<Descriptor> configs;
      attempt(refusal, [&] { configs = ranked(whole, mode, target); });
      for (Descriptor& config : configs) {
        attempt(refusal, [&] {
          if (is_allowed(config, allowed)) take(config);
        });
        if (plan_) return;
      }
    }
    fail("cuda", "cuDNN has no engine that is allowed and works. ", refusal);
  }

  const Descriptor& descriptor() const { return *plan_; }
  std::size_t workspace_bytes() const { return to_size(workspace_bytes_); }

  /// The descriptor that binds the plan to memory. `arguments` are in the order that the graph declared them.
  Descriptor bind(std::span<void* const> arguments, void* workspace) const {
    std::vector<Index> ids = graph_.signature().arguments;
    if (ids.size() != arguments.size()) fail("cuda", "a plan of ", ids.size(), " tensors got ", arguments.size());
    std::vector<const void*> pointers(arguments.begin(), arguments.end());
    for (const auto& [id, value] : graph_.signature().constants) ids.push_back(id), pointers.push_back(&value);
    Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids);
    pack.set_all(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, pointers.size(), pointers.data());
    pack.set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace);
    pack.finalize();
    return pack;
  }

 private:
  // CUDNN_ATTR_OPERATIONGRAPH_HANDLE, which is marked as deprecated but is what cudnn-frontend sets.
  static constexpr auto graph_handle = static_cast<Descriptor::Name>(CUDNN_ATTR_OPERATIONGRAPH_OPS - 1);

  static std::vector<Descriptor> ranked(const Descriptor& whole, cudnnBackendHeurMode_t mode, const Target& target) {
    const Descriptor ranking(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    ranking.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, whole);
    ranking.set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
    if (target.properties != nullptr) ranking.set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, *target.properties);
    ranking.finalize();
    std::vector<Descriptor> configs;
    const auto results = [&](std::vector<cudnnBackendDescriptor_t>& into) {
      return ranking.get_all(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, into.size(), into.data());
    };
    std::vector<cudnnBackendDescriptor_t> raw;
    for (std::size_t left = results(raw); left > 0; --left)
      raw.push_back(configs.emplace_back(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).raw());
    for (const std::size_t filled = raw.empty() ? 0 : results(raw); configs.size() > filled;) configs.pop_back();
    return configs;
  }

  template <class Note>
  static std::vector<Note> notes_of(const Descriptor& engine, Descriptor::Name name, Descriptor::Type type) {
    std::vector<Note> notes(32);  // more than there are kinds
    notes.resize(engine.get_all(name, type, notes.size(), notes.data()));
    return notes;
  }

  static bool is_allowed(const Descriptor& config, const Allowance& allowed) {
    const Descriptor engine(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    cudnnBackendDescriptor_t raw = engine.raw();
    config.get_all(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &raw);
    for (const auto note :
         notes_of<cudnnBackendBehaviorNote_t>(engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE))
      if (note == CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION && !allowed.compiling) return false;
    return std::ranges::all_of(
        notes_of<cudnnBackendNumericalNote_t>(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE),
        [&](auto note) {
          return note == CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP ||
                 (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && allowed.tensor_cores);
        });
  }

  void take(Descriptor& config) {
    Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config);
    plan.finalize();
    plan.get_all(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &workspace_bytes_);
    config_ = std::move(config), plan_ = std::move(plan);
  }

  OpGraph graph_;
  std::optional<Descriptor> config_, plan_;
  Index workspace_bytes_ = 0;
};

/// A plan, or why there is none.
struct Outcome {
  std::optional<Plan> plan;
  std::string refusal;
};

struct Library {
  Target gpu;
  std::mutex mutex;  // a handle serves one thread at a time
  // Never dropped, as a graph may hold a plan's kernels.
  std::map<FlashAttention, Outcome> attentions;
  std::map<DenseConvolution, Outcome> convolutions;

  Library() {
    check(cudnnCreate(&gpu.handle), "cudnnCreate");
    check(cudnnSetStream(gpu.handle, stream()), "cudnnSetStream");
  }
};

PULLBACK_SHARED inline Library& library() {
  static Library* const made = new Library;
  return *made;
}

/// The plan for a problem, which `plan_for(problem, target)` makes the first time. Null if cuDNN has none.
template <class Problem, class Planner>
const Plan* find_plan(std::map<Problem, Outcome>& outcomes, const Problem& problem, const Planner& plan_for) {
  const std::lock_guard lock(library().mutex);
  auto known = outcomes.find(problem);
  if (known == outcomes.end()) {
    Outcome outcome;
    attempt(outcome.refusal, [&] { outcome.plan = plan_for(problem, library().gpu); });
    known = outcomes.emplace(problem, std::move(outcome)).first;
  }
  return known->second.plan ? &*known->second.plan : nullptr;
}

inline void run(const Plan& plan, std::span<void* const> arguments) {
  const Counted<Storage> workspace = allocate(plan.workspace_bytes());
  const Descriptor pack = plan.bind(arguments, workspace->data);
  const std::lock_guard lock(library().mutex);
  check(cudnnBackendExecute(library().gpu.handle, plan.descriptor().raw(), pack.raw()), "cudnnBackendExecute");
}

}  // namespace pullback::cuda::dnn
