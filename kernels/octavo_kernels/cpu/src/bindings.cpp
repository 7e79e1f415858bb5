// The Python module. It checks every shape and index, so that the kernels need not.
#include "bindings.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "attention_plan.h"

namespace octavo {
namespace {

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : runnable_instruction_sets()) names.push_back(set.name);
  return names;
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
    const size_t bytes = block_bytes(s) * s.num_kv_heads * s.num_blocks;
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
      .value("bfloat16", DType::bfloat16)
      .value("int8", DType::int8);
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
      .def_prop_ro("byte_depth",
                   [](const Runtime& runtime) { return runtime.quantized_table->byte_depth; })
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
  bind_matrices(module);
  nb::class_<PagedCache>(module, "PagedCache")
      .def(nb::init<Runtime&, Bytes, DType, int, int, int, int, int>(), "runtime"_a,
           no_copy("cache"), "dtype"_a, "num_blocks"_a, "block_size"_a, "num_heads"_a,
           "num_kv_heads"_a, "head_size"_a, nb::keep_alive<1, 2>())
      .def("set_batch", &PagedCache::set_batch, "positions"_a, "slot_mapping"_a, "query_starts"_a,
           "table_starts"_a, "block_tables"_a)
      .def("attend", &PagedCache::attend, "layer"_a, "scale"_a, "rotary"_a.none(), "window"_a,
           "head_norms"_a.none(), "norm_epsilon"_a, no_copy("qkv"), no_copy("y"), keep_self_alive);
}
