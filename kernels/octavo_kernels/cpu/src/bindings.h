// What the parts of the Python module share: array types, their checks, and bound kernels.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "instruction_sets.h"
#include "kernels.h"

namespace nb = nanobind;

namespace octavo {

// Marks an argument that must not be a converted copy, because a kernel writes it or keeps it.
inline auto no_copy(const char* name) { return nb::arg(name).noconvert(); }

template <class T, size_t Dimensions>
using Array = nb::ndarray<nb::numpy, T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Bytes = Array<uint8_t, 1>;
using Ints = Array<const int32_t, 1>;
using Slots = Array<const int64_t, 1>;
using Floats = Array<const float, 1>;
using ConstRows = Array<const float, 2>;
using Rows = Array<float, 2>;
using AnyRows = nb::ndarray<nb::numpy, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

// Raises ValueError in Python unless `condition` is true.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class A>
void require_shape(const A& array, size_t rows, size_t columns) {
  require(array.shape(0) == rows && array.shape(1) == columns, "an array has the wrong shape");
}

// Requires 0 <= index < limit of every index.
template <class T>
void require_in_range(const Array<T, 1>& indices, int64_t limit, const char* message) {
  const auto fits = [&](int64_t index) { return index >= 0 && index < limit; };
  require(std::all_of(indices.data(), indices.data() + indices.size(), fits), message);
}

template <class A>
auto data_or_null(const std::optional<A>& array) {
  return array ? array->data() : nullptr;
}

// Checks an array that holds float32 values, or the bits of bfloat16 ones.
inline HiddenStates hidden_states(const AnyRows& array, size_t rows, size_t columns) {
  require_shape(array, rows, columns);
  const bool is_float32 = array.dtype() == nb::dtype<float>();
  require(is_float32 || array.dtype() == nb::dtype<uint16_t>(), "an array has the wrong type");
  return {array.data(), is_float32 ? DType::float32 : DType::bfloat16};
}

inline InstructionSet instruction_set_named(const std::string& name) {
  for (const InstructionSet& set : runnable_instruction_sets()) {
    if (set.name == name) return set;
  }
  throw std::invalid_argument("this processor cannot run that instruction set");
}

// One instruction set's kernels, the thread pool that runs them, and the kernels' total times.
struct Runtime {
  Runtime(const std::string& instruction_set, int threads)
      : table(instruction_set_named(instruction_set).table),
        quantized_table(instruction_set_named(instruction_set).quantized_table),
        pool(std::max(threads, 1)) {}

  // Calls a kernel of the table, and adds its time to `seconds`.
  template <class Kernel, class... Arguments>
  void run(double& seconds, Kernel kernel, const Arguments&... arguments) {
    const auto start = std::chrono::steady_clock::now();
    kernel(pool, arguments...);
    seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  const KernelTable* table;
  const QuantizedKernelTable* quantized_table;
  ThreadPool pool;
  ThreadPool serial{1};  // for a kernel that runs within one of `pool`'s tasks
  double product_seconds = 0, attention_seconds = 0, recurrence_seconds = 0, sampling_seconds = 0;
};

// A kernel with its arguments bound, which Python can call repeatedly. Such a call skips the
// conversion of arguments, which is most of the cost of a small call.
struct BoundKernel {
  void operator()(size_t rows) const { run(std::min(rows, max_rows)); }

  std::function<void(size_t rows)> run;  // computes the first rows of its arrays
  size_t max_rows;
  std::shared_ptr<void> arrays;  // keeps alive the memory that `run` points to
};

// `run` should capture raw pointers, not array objects. The objects are large, and each step reads
// the closure from main memory.
template <class Run, class... Arrays>
BoundKernel bind_kernel(const Run& run, size_t max_rows, const Arrays&... arrays) {
  return {run, max_rows, std::make_shared<std::tuple<Arrays...>>(arrays...)};
}

template <class T>
T* scratch_array(Scratch buffer, size_t count) {
  return static_cast<T*>(thread_scratch(buffer, count * sizeof(T)));
}

// The range from `begin` up to `end`.
struct Slice {
  int begin, end;
};

constexpr int kWhole = 1 << 12;

// An unquantised or quantised matrix. One task can compute a slice of its outputs.
struct MatrixSlicer {
  // Computes the `share` of y's columns, in units of 1 / kWhole. Returns the columns computed.
  std::function<Slice(HiddenStates x, int rows, Slice share, float* y)> multiply;
  int inputs, outputs;
  bool takes_bfloat16;
};

// Each of these adds the classes of one *_bindings.cpp to the module.
void bind_adapters(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_recurrence(nb::module_& module);
void bind_experts(nb::module_& module);
void bind_matrices(nb::module_& module);

}  // namespace octavo
