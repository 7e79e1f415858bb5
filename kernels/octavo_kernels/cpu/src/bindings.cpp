// The Python module. It checks every shape and index, so that the kernels need not.
#include "bindings.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "attention_plan.h"
#include "prefault.h"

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

// A KV cache and its current batch, which is checked and tiled once for each KV group.
class PagedCache {
 public:
  PagedCache(Runtime& runtime, Bytes cache, DType dtype, int num_blocks, int block_size,
             int num_heads, int num_kv_heads, int head_size, std::vector<int> windows)
      : runtime(runtime), cache(cache), prefaulter(cache.data(), cache.size(), num_blocks) {
    shape.dtype = dtype;
    shape.num_blocks = num_blocks;
    shape.block_size = block_size;
    shape.num_heads = num_heads;
    shape.num_kv_heads = num_kv_heads;
    shape.head_size = head_size;
    for (int window : windows) groups.push_back({window, {}, shape});
  }

  // Checks a batch, and cuts it into attention tiles. See Batch in interface/cache.py.
  void set_batch(Ints positions, Ints rope_rows, Slots slot_mapping, Ints query_starts,
                 Ints table_starts, Ints block_tables) {
    const size_t tokens = positions.size();
    const size_t sequences = query_starts.size() - 1;
    num_tokens = -1;  // if a check below throws, attend refuses to run
    batch = {rope_rows, slot_mapping, block_tables};
    require(rope_rows.size() == tokens && slot_mapping.size() == groups.size() * tokens,
            "each token needs one slot in each group");
    require(table_starts.size() == groups.size() * sequences,
            "each sequence needs one block table in each group");
    require_in_range(slot_mapping, int64_t(shape.num_blocks) * shape.block_size,
                     "a slot is outside the cache");
    require_in_range(block_tables, shape.num_blocks, "a block is outside the cache");
    require_in_range(query_starts, tokens + 1, "a sequence is outside the batch");
    num_rope_rows = 0;
    for (size_t i = 0; i < tokens; ++i) {
      require(positions(i) >= 0 && rope_rows(i) >= 0, "a position is negative");
      num_rope_rows = std::max<size_t>(num_rope_rows, rope_rows(i) + size_t{1});
    }
    std::vector<Chunk> chunks(sequences);
    for (size_t g = 0; g < groups.size(); ++g) {
      auto& [window, plan, arguments] = groups[g];
      for (size_t s = 0; s < sequences; ++s) {
        const int first = query_starts(s);
        const int count = query_starts(s + 1) - first;
        require(count > 0, "a sequence has no tokens");
        const int64_t position = positions(first);
        const int64_t start = table_starts(g * sequences + s);
        const int first_block =
            window ? std::max<int64_t>(0, position + 1 - window) / shape.block_size : 0;
        const int64_t last_block = (position + count - 1) / shape.block_size;
        require(start + first_block >= 0 && start + last_block < int64_t(block_tables.size()),
                "a block table is too short for its sequence");
        chunks[s] = {block_tables.data() + start, first_block, first, int(position), count};
      }
      arguments.num_tokens = tokens;
      arguments.rope_rows = rope_rows.data();
      arguments.slot_mapping = slot_mapping.data() + g * tokens;
      plan.plan(arguments, chunks, runtime.pool.size());
      prefaulter.fault(runtime.pool, arguments);
    }
    num_tokens = tokens;
  }

  // Binds one layer's attention. It runs on whichever batch is set when it is called.
  BoundKernel attend(size_t group, size_t layer, float scale, std::optional<ConstRows> rotary,
                     int window, std::optional<ConstRows> head_norms, float norm_epsilon, Rows qkv,
                     AnyRows y) {
    const Attention& s = shape;
    require_shape(qkv, y.shape(0), (s.num_heads + 2 * s.num_kv_heads) * s.head_size);
    const HiddenStates outputs = hidden_states(y, qkv.shape(0), s.num_heads * s.head_size);
    require(window >= 0, "the window is negative");
    const int kept = groups.at(group).window;
    require(!kept || (window && window <= kept), "the layer reads past its group's window");
    if (head_norms) require_shape(*head_norms, 2, s.head_size);
    const int rotary_size = rotary ? rotary->shape(1) : 0;
    require(rotary_size <= s.head_size, "the rotary table is wider than a head");
    const size_t bytes = block_bytes(s) * s.num_kv_heads * s.num_blocks;
    require((layer + 1) * bytes + kCachePadding <= cache.size(), "a layer is outside the cache");
    const auto run = [=, data = cache.data() + layer * bytes, table = data_or_null(rotary),
                      table_rows = rotary ? rotary->shape(0) : SIZE_MAX,
                      norms = data_or_null(head_norms), inputs = qkv.data()](size_t rows) {
      require(num_tokens == int(rows), "the batch has another number of tokens");
      require(num_rope_rows <= table_rows, "a position is past the rotary table");
      Attention a = groups[group].arguments;
      a.cache = data;
      a.rotary = table;
      a.rotary_size = rotary_size;
      a.head_norms = norms;
      a.scale = scale;
      a.norm_epsilon = norm_epsilon;
      a.window = window;
      runtime.run(runtime.attention_seconds, runtime.table->attend, a, inputs, outputs);
    };
    return bind_kernel(run, y.shape(0), rotary, head_norms, qkv, y);
  }

 private:
  struct KVGroup {
    int window;
    AttentionPlan plan;
    Attention arguments;  // the arguments that all the KV group's layers share
  };

  Runtime& runtime;
  Bytes cache;
  Prefaulter prefaulter;
  Attention shape{};
  std::vector<KVGroup> groups;
  struct {
    Ints rope_rows;
    Slots slot_mapping;
    Ints block_tables;
  } batch;  // keeps alive the memory that the KV groups point to
  int num_tokens = -1;
  size_t num_rope_rows = 0;  // the rows of the RoPE table that the batch needs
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
                 Ints drafted_tokens, Array<const int32_t, 2> token_counts, ConstRows biases) {
  const size_t vocab_size = token_counts.shape(1);
  require(vocab_size <= logits.shape(1), "too few logits");
  require_shape(biases, biases.shape(0), vocab_size);
  for (size_t size : {count_rows.size(), bias_rows.size(), repetition_penalty.size(),
                      presence_penalty.size(), frequency_penalty.size(), drafted_tokens.size()}) {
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
                         drafted_tokens.data(),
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

void sample(Runtime& runtime, Rows logits, int vocab_size, Ints samples, Array<int32_t, 1> tokens) {
  const size_t rows = logits.shape(0);
  require(samples.nbytes() == rows * runtime.table->sample_bytes && tokens.size() == rows,
          "each row needs one Sample and one token");
  runtime.run(runtime.sampling_seconds, runtime.table->sample, checked_logits(logits, vocab_size),
              reinterpret_cast<const Sample*>(samples.data()), tokens.data());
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
           "repetition_penalty"_a, "presence_penalty"_a, "frequency_penalty"_a, "drafted_tokens"_a,
           "token_counts"_a, "biases"_a)
      .def("mask_logits", mask_logits, no_copy("logits"), "rows"_a, "mask_rows"_a, "bits"_a)
      .def("sample", sample, "logits"_a, "vocab_size"_a, "samples"_a, no_copy("tokens"))
      .def("logprobs", logprobs, "logits"_a, "vocab_size"_a, "tokens"_a, no_copy("ids"),
           no_copy("values"));
  bind_adapters(module);
  bind_matrices(module);
  bind_experts(module);
  nb::class_<PagedCache>(module, "PagedCache")
      .def(nb::init<Runtime&, Bytes, DType, int, int, int, int, int, std::vector<int>>(),
           "runtime"_a, no_copy("cache"), "dtype"_a, "num_blocks"_a, "block_size"_a, "num_heads"_a,
           "num_kv_heads"_a, "head_size"_a, "windows"_a, nb::keep_alive<1, 2>())
      .def("set_batch", &PagedCache::set_batch, "positions"_a, "rope_rows"_a, "slot_mapping"_a,
           "query_starts"_a, "table_starts"_a, "block_tables"_a)
      .def("attend", &PagedCache::attend, "group"_a, "layer"_a, "scale"_a, "rotary"_a.none(),
           "window"_a, "head_norms"_a.none(), "norm_epsilon"_a, no_copy("qkv"), no_copy("y"),
           keep_self_alive);
}
