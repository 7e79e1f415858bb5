// The Python module. It checks every shape and index, so that the kernels need not.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "attention_plan.h"
#include "instruction_sets.h"
#include "kernels.h"

namespace nb = nanobind;

namespace octavo {
namespace {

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
void require(bool condition, const char* message) {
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
HiddenStates hidden_states(const AnyRows& array, size_t rows, size_t columns) {
  require_shape(array, rows, columns);
  const bool is_float32 = array.dtype() == nb::dtype<float>();
  require(is_float32 || array.dtype() == nb::dtype<uint16_t>(), "an array has the wrong type");
  return {array.data(), is_float32 ? DType::float32 : DType::bfloat16};
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : runnable_instruction_sets()) names.push_back(set.name);
  return names;
}

InstructionSet instruction_set_named(const std::string& name) {
  for (const InstructionSet& set : runnable_instruction_sets()) {
    if (set.name == name) return set;
  }
  throw std::invalid_argument("this processor cannot run that instruction set");
}

// One instruction set's kernels, the thread pool that runs them, and the time that they have taken.
struct Runtime {
  Runtime(const std::string& instruction_set, int threads)
      : table(instruction_set_named(instruction_set).table), pool(std::max(threads, 1)) {}

  // Calls a kernel of the table, and adds its time to `seconds`.
  template <class Kernel, class... Arguments>
  void run(double& seconds, Kernel kernel, const Arguments&... arguments) {
    const auto start = std::chrono::steady_clock::now();
    kernel(pool, arguments...);
    seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  const KernelTable* table;
  ThreadPool pool;
  double product_seconds = 0, attention_seconds = 0, sampling_seconds = 0;
};

// A kernel with its arguments bound, which Python can call again and again. That skips the
// conversion of arguments, which is most of the cost of a small call.
struct BoundKernel {
  void operator()(size_t rows) const { run(std::min(rows, max_rows)); }

  std::function<void(size_t rows)> run;  // computes the first rows of its arrays
  size_t max_rows;
  std::shared_ptr<void> arrays;  // keeps alive the memory that `run` points to
};

// `run` should hold plain pointers: it is read from main memory at each step, and arrays are large.
template <class Run, class... Arrays>
BoundKernel bind_kernel(const Run& run, size_t max_rows, const Arrays&... arrays) {
  return {run, max_rows, std::make_shared<std::tuple<Arrays...>>(arrays...)};
}

// Joins kernels into one, so that Python does not run between them.
BoundKernel chain(const std::vector<BoundKernel>& kernels) {
  const auto run = [=](size_t rows) {
    for (const BoundKernel& kernel : kernels) {
      kernel(rows);
      if (PyErr_CheckSignals()) throw nb::python_error();  // a large model's step takes seconds
    }
  };
  return bind_kernel(run, SIZE_MAX);
}

// A Matrix together with the arrays that hold its weights.
struct PackedMatrix {
  PackedMatrix(Runtime& runtime, Bytes panels, std::optional<Floats> bias, DType dtype,
               DType compute_dtype, int inputs, int outputs, Activation activation, bool gated)
      : runtime(runtime), panels(panels), bias(bias) {
    require(compute_dtype == DType::float32 ||
                (compute_dtype == DType::bfloat16 && dtype == compute_dtype),
            "the arithmetic is float32, or bfloat16 on bfloat16 weights");
    const int multiple = compute_dtype == DType::bfloat16 ? kBFloat16Depth : 1;
    const int padded_inputs = (inputs + multiple - 1) / multiple * multiple;
    const size_t columns = panels.size() / item_size(dtype) / std::max(padded_inputs, 1);
    const int num_panels = columns / (4 * runtime.table->lanes) * 2;
    require(num_panels * runtime.table->lanes * (gated ? 1 : 2) >= outputs, "too few panels");
    require(!bias || bias->size() == columns, "the bias does not match the panels");
    matrix = {panels.data(), data_or_null(bias), dtype, compute_dtype, num_panels, inputs,
              outputs,       activation,         gated};
  }

  BoundKernel multiply(AnyRows x, AnyRows y) {
    const HiddenStates inputs = hidden_states(x, y.shape(0), matrix.inputs);
    const HiddenStates outputs = hidden_states(y, x.shape(0), matrix.outputs);
    require(inputs.dtype == DType::float32 ||
                (matrix.compute_dtype == DType::bfloat16 && matrix.inputs % kBFloat16Depth == 0),
            "bfloat16 inputs need bfloat16 arithmetic, and a width that needs no padding");
    const auto run = [&runtime = runtime, matrix = matrix, inputs, outputs](size_t rows) {
      runtime.run(runtime.product_seconds, runtime.table->linear, matrix, inputs, rows, outputs);
    };
    return bind_kernel(run, x.shape(0), x, y);
  }

  BoundKernel gather(Ints ids, Rows y) {
    require_shape(y, ids.size(), matrix.inputs);
    const auto run = [=](size_t rows) {
      require_in_range(ids, matrix.outputs, "an id is outside the table");
      runtime.table->gather(runtime.pool, matrix, ids.data(), rows, y.data());
    };
    return bind_kernel(run, ids.size());
  }

  Runtime& runtime;
  Bytes panels;  // keeps alive the memory that `matrix` points to
  std::optional<Floats> bias;
  Matrix matrix;
};

BoundKernel norm(Runtime& runtime, Floats weight, std::optional<Floats> bias, float epsilon, Rows x,
                 std::optional<Rows> update, AnyRows y) {
  const size_t width = weight.size();
  require(!bias || bias->size() == width, "the bias does not match the weight");
  for (const Rows& array : {x, update.value_or(x)}) require_shape(array, y.shape(0), width);
  const HiddenStates outputs = hidden_states(y, x.shape(0), width);
  const Norm norm{weight.data(), data_or_null(bias), int(width), epsilon};
  const auto run = [&runtime, norm, residual = x.data(), added = data_or_null(update),
                    outputs](size_t rows) {
    runtime.table->norm(runtime.pool, norm, residual, added, rows, outputs);
  };
  return bind_kernel(run, x.shape(0), weight, bias, x, update, y);
}

// A KV cache and its current batch, which is checked and tiled once for all layers.
struct PagedCache {
  PagedCache(Runtime& runtime, Bytes cache, DType dtype, int num_blocks, int block_size,
             int num_heads, int num_kv_heads, int head_size)
      : runtime(runtime), cache(cache) {
    common.dtype = dtype;
    common.num_blocks = num_blocks;
    common.block_size = block_size;
    common.num_heads = num_heads;
    common.num_kv_heads = num_kv_heads;
    common.head_size = head_size;
  }

  // Checks a batch, and cuts it into attention tiles.
  void set_batch(Ints positions, Slots slot_mapping, Ints query_starts, Ints table_starts,
                 Ints block_tables) {
    const int num_blocks = common.num_blocks;
    const int block_size = common.block_size;
    common.num_tokens = -1;  // if a check below throws, attend refuses to run
    batch = {positions, slot_mapping, block_tables};
    require(slot_mapping.size() == positions.size(), "each token needs one slot");
    require(query_starts.size() == table_starts.size(), "each sequence needs one block table");
    require_in_range(slot_mapping, int64_t(num_blocks) * block_size, "a slot is outside the cache");
    require_in_range(block_tables, num_blocks, "a block is outside the cache");
    require_in_range(query_starts, positions.size() + 1, "a sequence is outside the batch");
    require_in_range(table_starts, block_tables.size() + 1, "a block table is outside the batch");
    context_len = 0;
    for (size_t i = 0; i < positions.size(); ++i) {
      require(positions(i) >= 0, "a position is negative");
      context_len = std::max<size_t>(context_len, positions(i) + size_t{1});
    }
    std::vector<Chunk> chunks;
    for (size_t s = 0; s + 1 < query_starts.size(); ++s) {
      const int first = query_starts(s);
      const int count = query_starts(s + 1) - first;
      const int64_t capacity = int64_t(table_starts(s + 1) - table_starts(s)) * block_size;
      require(count > 0 && positions(first) + count <= capacity,
              "a block table is too short for its sequence");
      chunks.push_back({block_tables.data() + table_starts(s), first, positions(first), count});
    }
    common.positions = positions.data();
    common.slot_mapping = slot_mapping.data();
    plan.plan(common, chunks, runtime.pool.size());
    common.num_tokens = positions.size();
  }

  // Binds one layer's attention. It runs on whichever batch is set when it is called.
  BoundKernel attend(size_t layer, float scale, std::optional<ConstRows> rotary, int window,
                     std::optional<ConstRows> head_norms, float norm_epsilon, Rows qkv, AnyRows y) {
    const Attention& s = common;
    require_shape(qkv, y.shape(0), (s.num_heads + 2 * s.num_kv_heads) * s.head_size);
    const HiddenStates outputs = hidden_states(y, qkv.shape(0), s.num_heads * s.head_size);
    require(window >= 0, "the window is negative");
    if (head_norms) require_shape(*head_norms, 2, s.head_size);
    if (rotary) require_shape(*rotary, rotary->shape(0), s.head_size);
    const size_t bytes =
        item_size(s.dtype) * s.num_kv_heads * s.num_blocks * 2 * s.block_size * s.head_size;
    require((layer + 1) * bytes + kCachePadding <= cache.size(), "a layer is outside the cache");
    const auto run = [=, data = cache.data() + layer * bytes, table = data_or_null(rotary),
                      table_rows = rotary ? rotary->shape(0) : SIZE_MAX,
                      norms = data_or_null(head_norms), inputs = qkv.data()](size_t rows) {
      Attention a = common;
      require(a.num_tokens == int(rows), "the batch has another number of tokens");
      require(context_len <= table_rows, "a position is past the rotary table");
      a.cache = data;
      a.rotary = table;
      a.head_norms = norms;
      a.scale = scale;
      a.norm_epsilon = norm_epsilon;
      a.window = window;
      runtime.run(runtime.attention_seconds, runtime.table->attend, a, inputs, outputs);
    };
    return bind_kernel(run, y.shape(0), rotary, head_norms, qkv, y);
  }

  Runtime& runtime;
  Bytes cache;
  struct {
    Ints positions;
    Slots slot_mapping;
    Ints block_tables;
  } batch;                 // keeps alive the memory that `common` points to
  size_t context_len = 0;  // the longest in the batch
  AttentionPlan plan;
  Attention common{};  // the arguments that are the same for all layers
};

Logits checked_logits(const Rows& logits, int vocab_size) {
  require(vocab_size > 0 && size_t(vocab_size) <= logits.shape(1), "too few logits");
  return {logits.data(), int(logits.shape(0)), int(logits.shape(1)), vocab_size};
}

void require_distinct_rows(const Ints& rows, const Rows& logits) {
  require_in_range(rows, logits.shape(0), "a row is outside the logits");
  std::vector<bool> is_edited(logits.shape(0));
  for (size_t i = 0; i < rows.size(); ++i) {
    require(!is_edited[rows(i)], "a row is edited twice");  // two threads would race on it
    is_edited[rows(i)] = true;
  }
}

void edit_logits(Runtime& runtime, Rows logits, Ints rows, Ints count_rows, Ints bias_rows,
                 Floats repetition_penalty, Floats presence_penalty, Floats frequency_penalty,
                 Array<const int32_t, 2> token_counts, ConstRows biases) {
  const size_t vocab_size = token_counts.shape(1);
  require(vocab_size <= logits.shape(1), "too few logits");
  require_shape(biases, biases.shape(0), vocab_size);
  for (size_t size : {count_rows.size(), bias_rows.size(), repetition_penalty.size(),
                      presence_penalty.size(), frequency_penalty.size()}) {
    require(size == rows.size(), "each edit needs its rows and its penalties");
  }
  require_distinct_rows(rows, logits);
  require_in_range(count_rows, token_counts.shape(0), "a row is outside the token counts");
  require_in_range(bias_rows, biases.shape(0), "a row is outside the biases");
  const LogitEdits edits{int(rows.size()),
                         int(vocab_size),
                         rows.data(),
                         count_rows.data(),
                         bias_rows.data(),
                         repetition_penalty.data(),
                         presence_penalty.data(),
                         frequency_penalty.data(),
                         token_counts.data(),
                         biases.data()};
  runtime.table->edit_logits(runtime.pool, edits, logits.data(), logits.shape(1));
}

void mask_logits(Runtime& runtime, Rows logits, Ints rows, Ints mask_rows,
                 Array<const int32_t, 2> bits) {
  require(mask_rows.size() == rows.size(), "each masked row needs its mask");
  require_distinct_rows(rows, logits);
  require_in_range(mask_rows, bits.shape(0), "a row is outside the masks");
  const TokenMasks masks{int(rows.size()), int(bits.shape(1)), rows.data(), mask_rows.data(),
                         bits.data()};
  runtime.table->mask_logits(runtime.pool, masks, logits.data(), logits.shape(1));
}

void sample(Runtime& runtime, Rows logits, int vocab_size, Floats temperature, Ints top_k,
            Floats top_p, Floats min_p, Floats draw, Array<int32_t, 1> tokens) {
  for (size_t size :
       {temperature.size(), top_k.size(), top_p.size(), min_p.size(), draw.size(), tokens.size()}) {
    require(size == logits.shape(0), "each row needs its sampling values");
  }
  const Sampling sampling{temperature.data(), top_k.data(), top_p.data(), min_p.data(),
                          draw.data()};
  runtime.run(runtime.sampling_seconds, runtime.table->sample, checked_logits(logits, vocab_size),
              sampling, tokens.data());
}

void logprobs(Runtime& runtime, Rows logits, int vocab_size, Ints tokens, Array<int32_t, 2> ids,
              Rows values) {
  const int top = int(ids.shape(1)) - 1;
  require(top >= 0 && top <= vocab_size, "more alternatives than tokens");
  require_in_range(tokens, vocab_size, "a token is outside the vocabulary");
  require_shape(ids, logits.shape(0), 1 + top);
  require_shape(values, tokens.size(), 1 + top);
  require(tokens.size() == logits.shape(0), "each row needs one token");
  runtime.table->logprobs(runtime.pool, checked_logits(logits, vocab_size), tokens.data(), top,
                          ids.data(), values.data());
}

}  // namespace
}  // namespace octavo

NB_MODULE(_native, module) {
  using namespace octavo;
  using namespace nb::literals;
  // For an array that is written, or read again by a BoundKernel: it must not be a converted copy.
  const auto no_copy = [](const char* name) { return nb::arg(name).noconvert(); };

  module.attr("CACHE_PADDING") = kCachePadding;
  module.attr("BFLOAT16_DEPTH") = kBFloat16Depth;
  module.def("instruction_sets", instruction_sets);
  module.def(
      "has_fast_bfloat16",
      [](const std::string& name) { return instruction_set_named(name).has_fast_bfloat16; },
      "instruction_set"_a);
  nb::enum_<DType>(module, "DType")
      .value("float32", DType::float32)
      .value("float16", DType::float16)
      .value("bfloat16", DType::bfloat16);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("relu", Activation::relu)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh);
  nb::class_<BoundKernel>(module, "BoundKernel")
      .def("__call__", &BoundKernel::operator(), "rows"_a);
  const auto keep_self_alive = nb::keep_alive<0, 1>();
  module.def("chain", chain, "kernels"_a, nb::keep_alive<0, 1>());
  nb::class_<Runtime>(module, "Runtime")
      .def(nb::init<const std::string&, int>(), "instruction_set"_a, "threads"_a)
      .def_prop_ro("lanes", [](const Runtime& runtime) { return runtime.table->lanes; })
      .def_ro("product_seconds", &Runtime::product_seconds)
      .def_ro("attention_seconds", &Runtime::attention_seconds)
      .def_ro("sampling_seconds", &Runtime::sampling_seconds)
      .def("norm", octavo::norm, "weight"_a, "bias"_a.none(), "epsilon"_a, no_copy("x"),
           no_copy("update").none(), no_copy("y"), keep_self_alive)
      .def("edit_logits", edit_logits, no_copy("logits"), "rows"_a, "count_rows"_a, "bias_rows"_a,
           "repetition_penalty"_a, "presence_penalty"_a, "frequency_penalty"_a, "token_counts"_a,
           "biases"_a)
      .def("mask_logits", mask_logits, no_copy("logits"), "rows"_a, "mask_rows"_a, "bits"_a)
      .def("sample", sample, "logits"_a, "vocab_size"_a, "temperature"_a, "top_k"_a, "top_p"_a,
           "min_p"_a, "draw"_a, no_copy("tokens"))
      .def("logprobs", logprobs, "logits"_a, "vocab_size"_a, "tokens"_a, no_copy("ids"),
           no_copy("values"));
  nb::class_<PackedMatrix>(module, "PackedMatrix")
      .def(nb::init<Runtime&, Bytes, std::optional<Floats>, DType, DType, int, int, Activation,
                    bool>(),
           "runtime"_a, "panels"_a, "bias"_a.none(), "dtype"_a, "compute_dtype"_a, "inputs"_a,
           "outputs"_a, "activation"_a, "gated"_a, nb::keep_alive<1, 2>())
      .def("multiply", &PackedMatrix::multiply, no_copy("x"), no_copy("y"), keep_self_alive)
      .def("gather", &PackedMatrix::gather, no_copy("ids"), no_copy("y"), keep_self_alive);
  nb::class_<PagedCache>(module, "PagedCache")
      .def(nb::init<Runtime&, Bytes, DType, int, int, int, int, int>(), "runtime"_a,
           no_copy("cache"), "dtype"_a, "num_blocks"_a, "block_size"_a, "num_heads"_a,
           "num_kv_heads"_a, "head_size"_a, nb::keep_alive<1, 2>())
      .def("set_batch", &PagedCache::set_batch, "positions"_a, "slot_mapping"_a, "query_starts"_a,
           "table_starts"_a, "block_tables"_a)
      .def("attend", &PagedCache::attend, "layer"_a, "scale"_a, "rotary"_a.none(), "window"_a,
           "head_norms"_a.none(), "norm_epsilon"_a, no_copy("qkv"), no_copy("y"), keep_self_alive);
}
