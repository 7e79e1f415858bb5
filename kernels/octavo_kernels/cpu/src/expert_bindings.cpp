// A mixture of experts. It sorts a batch's rows by expert, so that a step reads each chosen
// expert's weights once, and reads no other expert's.
#include <nanobind/stl/vector.h>

#include <cstring>

#include "bindings.h"

namespace octavo {
namespace {

constexpr int kTasksPerThread = 8;  // at least, to even out the work
constexpr int kReadCost = 4;        // reading a matrix takes as long as multiplying this many rows

// One expert's MLP. `up` includes the gate, unless the gate has another weight type.
struct Expert {
  std::optional<MatrixSlicer> gate;
  MatrixSlicer up, down;
};

// A slice of one expert's outputs, for all the rows that chose it.
struct Task {
  const Expert* expert;
  int first_place, rows;
  Slice slice;
};

// A place is one (row, chosen expert) pair. One expert's places are consecutive.
struct Dispatch {
  std::vector<int32_t> ids, places;  // [rows][top_k]
  std::vector<float> weights;        // [rows][top_k]
  std::vector<int32_t> rows;         // each place's row
  std::vector<int> starts;           // each expert's first place, and then the end
  std::vector<Task> tasks;
};

class Experts {
 public:
  Experts(Runtime& runtime, Activation activation, int top_k, bool normalize,
          std::optional<Floats> scales)
      : runtime_(runtime),
        activation_(activation),
        scales_(scales),
        routing_{0, top_k, normalize, data_or_null(scales)} {}

  void add(const std::optional<MatrixSlicer>& gate, const MatrixSlicer& up,
           const MatrixSlicer& down) {
    if (experts_.empty()) width_ = up.inputs, inner_ = up.outputs;
    for (const MatrixSlicer& each : {gate.value_or(up), up})
      require(each.inputs == width_ && each.outputs == inner_, "an expert has the wrong shape");
    require(down.inputs == inner_ && down.outputs == width_, "an expert has the wrong shape");
    takes_bfloat16_ &= up.takes_bfloat16 && gate.value_or(up).takes_bfloat16;
    experts_.push_back({gate, up, down});
    ++routing_.num_experts;
  }

  // Binds the layer. `logits` are the router's.
  BoundKernel multiply(AnyRows x, ConstRows logits, Rows y) {
    const HiddenStates inputs = hidden_states(x, y.shape(0), width_);
    require_shape(y, x.shape(0), width_);
    require_shape(logits, x.shape(0), experts_.size());
    require(routing_.top_k > 0 && routing_.top_k <= routing_.num_experts, "too few experts");
    require(!scales_ || scales_->size() == experts_.size(), "each expert needs one scale");
    require(inputs.dtype == DType::float32 || takes_bfloat16_, "the experts take no bfloat16");
    const auto run = [this, inputs, scores = logits.data(), outputs = y.data()](size_t rows) {
      runtime_.run(runtime_.product_seconds,
                   [&](ThreadPool& pool) { compute(pool, inputs, scores, rows, outputs); });
    };
    return bind_kernel(run, x.shape(0), x, logits, y);
  }

 private:
  void compute(ThreadPool& pool, HiddenStates x, const float* logits, int rows, float* y) const {
    thread_local Dispatch reused;
    Dispatch& dispatch = reused;  // `reused` is thread-local, so tasks need this alias
    sort_by_expert(pool, logits, rows, dispatch);
    const size_t places = dispatch.rows.size();
    const size_t row_bytes = width_ * item_size(x.dtype);
    // The outputs overwrite the inputs, which are no longer needed by then.
    float* const outputs = scratch_array<float>(Scratch::expert_rows, places * width_);
    char* const inputs = reinterpret_cast<char*>(outputs);
    float* const hidden = scratch_array<float>(Scratch::expert_hidden, places * inner_);

    constexpr size_t kTaskPlaces = 32;
    pool.run((places + kTaskPlaces - 1) / kTaskPlaces, [&](size_t task) {
      for (size_t i = task * kTaskPlaces; i < std::min(places, (task + 1) * kTaskPlaces); ++i)
        memcpy(inputs + i * row_bytes, static_cast<char*>(x.data) + dispatch.rows[i] * row_bytes,
               row_bytes);
    });
    pool.run(dispatch.tasks.size(), [&](int index) {
      const Task& task = dispatch.tasks[index];
      widen(task, {inputs + task.first_place * row_bytes, x.dtype},
            hidden + size_t(task.first_place) * inner_);
    });
    pool.run(dispatch.tasks.size(), [&](int index) {
      const Task& task = dispatch.tasks[index];
      const HiddenStates own{hidden + size_t(task.first_place) * inner_, DType::float32};
      task.expert->down.multiply(own, task.rows, task.slice,
                                 outputs + size_t(task.first_place) * width_);
    });
    const ExpertOutputs all{outputs, dispatch.places.data(), dispatch.weights.data(), width_,
                            routing_.top_k};
    runtime_.table->add_experts(pool, all, rows, y);
  }

  void widen(const Task& task, HiddenStates x, float* y) const {
    const Slice columns = task.expert->up.multiply(x, task.rows, task.slice, y);
    if (!task.expert->gate) return;
    float* const gates = scratch_array<float>(Scratch::expert_gates, size_t(task.rows) * inner_);
    task.expert->gate->multiply(x, task.rows, task.slice, gates);
    if (columns.begin >= columns.end) return;
    float* const ups = y + columns.begin;
    const Pointwise gating{
        gates + columns.begin, ups, ups,  columns.end - columns.begin, inner_, inner_, inner_,
        activation_,           1,   false};
    runtime_.table->pointwise(runtime_.serial, gating, task.rows);
  }

  // Routes the rows, sorts their places by expert, and cuts each expert's work into tasks.
  void sort_by_expert(ThreadPool& pool, const float* logits, int rows, Dispatch& to) const {
    const size_t places = size_t(rows) * routing_.top_k;
    for (auto* each : {&to.ids, &to.places, &to.rows}) each->resize(places);
    to.weights.resize(places);
    runtime_.table->route(pool, routing_, logits, rows, to.ids.data(), to.weights.data());

    to.starts.assign(experts_.size() + 1, 0);
    for (int id : to.ids) ++to.starts[id];
    size_t cost = places;
    for (size_t id = 0; id < experts_.size(); ++id) cost += to.starts[id] ? kReadCost : 0;
    for (size_t id = 1; id <= experts_.size(); ++id) to.starts[id] += to.starts[id - 1];
    for (size_t i = places; i-- > 0;) {
      to.places[i] = --to.starts[to.ids[i]];
      to.rows[to.places[i]] = i / routing_.top_k;
    }

    to.tasks.clear();
    const size_t wanted = pool.size() > 1 ? kTasksPerThread * pool.size() : 1;
    for (size_t id = 0; id < experts_.size(); ++id) {
      const int count = to.starts[id + 1] - to.starts[id];
      const int parts = count ? ((count + kReadCost) * wanted + cost - 1) / cost : 0;
      for (int part = 0; part < parts; ++part) {
        const Slice slice{part * kWhole / parts, (part + 1) * kWhole / parts};
        to.tasks.push_back({&experts_[id], to.starts[id], count, slice});
      }
    }
  }

  Runtime& runtime_;
  const Activation activation_;  // for an expert whose gate is a matrix of its own
  const std::optional<Floats> scales_;
  int width_ = 0, inner_ = 0;
  Routing routing_;
  std::vector<Expert> experts_;
  bool takes_bfloat16_ = true;
};

}  // namespace

void bind_experts(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Experts>(module, "Experts")
      .def(nb::init<Runtime&, Activation, int, bool, std::optional<Floats>>(), "runtime"_a,
           "activation"_a, "top_k"_a, "normalize"_a, "scales"_a.none(), nb::keep_alive<1, 2>())
      .def("add", &Experts::add, "gate"_a.none(), "up"_a, "down"_a, nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>())
      .def("multiply", &Experts::multiply, no_copy("x"), no_copy("logits"), no_copy("y"),
           nb::keep_alive<0, 1>());
}

}  // namespace octavo
