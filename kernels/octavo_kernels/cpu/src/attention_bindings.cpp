// The Python class for paged attention.
#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include "attention_plan.h"
#include "bindings.h"
#include "prefault.h"

namespace octavo {
namespace {

// A KV cache and its current batch, which is checked and tiled once for each reader. A reader is
// the layers of one KV group that have the same heads.
class PagedAttention {
 public:
  PagedAttention(Runtime& runtime, Bytes cache, DType dtype, int num_blocks, int block_size,
                 size_t piece_bytes)
      : runtime(runtime),
        cache(cache),
        prefaulter(cache.data(), cache.size() - kCachePadding, num_blocks) {
    shape.dtype = dtype;
    shape.num_blocks = num_blocks;
    shape.block_size = block_size;
    shape.block_stride = piece_bytes;
    shape.head_stride = num_blocks * piece_bytes;
  }

  void add_reader(size_t group, int window, int num_heads, int num_kv_heads, int head_size) {
    Attention a = shape;
    a.num_heads = num_heads;
    a.num_kv_heads = num_kv_heads;
    a.head_size = head_size;
    readers.push_back({group, window, {}, a});
    num_groups = std::max(num_groups, group + 1);
  }

  // Checks a batch, and cuts it into attention tiles. See Batch in interface/cache.py.
  void set_batch(Ints positions, Ints rope_rows, Slots slot_mapping, Ints query_starts,
                 Ints table_starts, Ints block_tables) {
    const size_t tokens = positions.size();
    const size_t sequences = query_starts.size() - 1;
    num_tokens = -1;  // if a check below throws, attend refuses to run
    batch = {rope_rows, slot_mapping, block_tables};
    require(rope_rows.size() == tokens && slot_mapping.size() == num_groups * tokens,
            "each token needs one slot in each group");
    require(table_starts.size() == num_groups * sequences,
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
    for (auto& [group, window, plan, arguments] : readers) {
      for (size_t s = 0; s < sequences; ++s) {
        const int first = query_starts(s);
        const int count = query_starts(s + 1) - first;
        require(count > 0, "a sequence has no tokens");
        const int64_t position = positions(first);
        const int64_t start = table_starts(group * sequences + s);
        const int first_block =
            window ? std::max<int64_t>(0, position + 1 - window) / shape.block_size : 0;
        const int64_t last_block = (position + count - 1) / shape.block_size;
        require(start + first_block >= 0 && start + last_block < int64_t(block_tables.size()),
                "a block table is too short for its sequence");
        chunks[s] = {block_tables.data() + start, first_block, first, int(position), count};
      }
      arguments.num_tokens = tokens;
      arguments.rope_rows = rope_rows.data();
      arguments.slot_mapping = slot_mapping.data() + group * tokens;
      plan.plan(arguments, chunks, runtime.pool.size());
      prefaulter.fault(runtime.pool, arguments);
    }
    num_tokens = tokens;
  }

  // Binds one layer's attention. It runs on whichever batch is set when it is called. See
  // AttentionLayer in interface/cache.py, and Place in interface/block_layout.py.
  BoundKernel attend(size_t reader, size_t plane, size_t offset, std::array<int, 4> columns,
                     float scale, std::optional<ConstRows> rotary, int window,
                     std::optional<ConstRows> head_norms, float norm_epsilon,
                     bool normalizes_values, std::optional<Floats> sinks, float growth,
                     int growth_period, Rows qkv, AnyRows y) {
    Attention layer = readers.at(reader).arguments;
    const int size = layer.head_size, kv_width = layer.num_kv_heads * size;
    std::tie(layer.query_stride, layer.keys, layer.values, layer.width) = std::tuple_cat(columns);
    require((layer.query_stride == size || layer.query_stride == 2 * size) &&
                layer.keys == layer.num_heads * layer.query_stride && layer.values >= layer.keys &&
                (layer.width == layer.keys || layer.width == layer.values + kv_width),
            "the columns do not match the heads");
    require_shape(qkv, y.shape(0), layer.width);
    const HiddenStates outputs = hidden_states(y, qkv.shape(0), layer.num_heads * size);
    require(window >= 0 && growth_period > 0, "the window or the period is negative");
    const int kept = readers[reader].window;
    require(!kept || (window && window <= kept), "the layer reads past its group's window");
    if (head_norms) require_shape(*head_norms, 2, size);
    require(!sinks || int(sinks->size()) == layer.num_heads, "each head needs one sink");
    layer.rotary_size = rotary ? rotary->shape(1) : 0;
    require(layer.rotary_size <= size, "the rotary table is wider than a head");
    require((plane + layer.num_kv_heads) * layer.head_stride + kCachePadding <= cache.size() &&
                offset + block_bytes(layer) <= layer.block_stride,
            "a layer is outside the cache");
    layer.cache = cache.data() + plane * layer.head_stride + offset;
    layer.rotary = data_or_null(rotary);
    layer.head_norms = data_or_null(head_norms);
    layer.sinks = data_or_null(sinks);
    layer.scale = scale;
    layer.norm_epsilon = norm_epsilon;
    layer.normalizes_values = normalizes_values;
    layer.growth = growth;
    layer.growth_period = growth_period;
    layer.window = window;
    const auto run = [=, table_rows = rotary ? rotary->shape(0) : SIZE_MAX,
                      inputs = qkv.data()](size_t rows) mutable {
      require(num_tokens == int(rows), "the batch has another number of tokens");
      require(num_rope_rows <= table_rows, "a position is past the rotary table");
      static_cast<AttentionBatch&>(layer) = readers[reader].arguments;
      runtime.run(runtime.attention_seconds, runtime.table->attend, layer, inputs, outputs);
    };
    return bind_kernel(run, y.shape(0), rotary, head_norms, sinks, qkv, y);
  }

 private:
  struct Reader {
    size_t group;
    int window;
    AttentionPlan plan;
    Attention arguments;  // the arguments that all the reader's layers share
  };

  Runtime& runtime;
  Bytes cache;
  Prefaulter prefaulter;
  Attention shape{};
  std::vector<Reader> readers;
  size_t num_groups = 0;
  struct {
    Ints rope_rows;
    Slots slot_mapping;
    Ints block_tables;
  } batch;  // keeps alive the memory that the readers point to
  int num_tokens = -1;
  size_t num_rope_rows = 0;  // the rows of the RoPE table that the batch needs
};

}  // namespace

void bind_attention(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<PagedAttention>(module, "PagedAttention")
      .def(nb::init<Runtime&, Bytes, DType, int, int, size_t>(), "runtime"_a, no_copy("cache"),
           "dtype"_a, "num_blocks"_a, "block_size"_a, "piece_bytes"_a, nb::keep_alive<1, 2>())
      .def("add_reader", &PagedAttention::add_reader, "group"_a, "window"_a, "num_heads"_a,
           "num_kv_heads"_a, "head_size"_a)
      .def("set_batch", &PagedAttention::set_batch, "positions"_a, "rope_rows"_a, "slot_mapping"_a,
           "query_starts"_a, "table_starts"_a, "block_tables"_a)
      .def("attend", &PagedAttention::attend, "reader"_a, "plane"_a, "offset"_a, "columns"_a,
           "scale"_a, "rotary"_a.none(), "window"_a, "head_norms"_a.none(), "norm_epsilon"_a,
           "normalizes_values"_a, "sinks"_a.none(), "growth"_a, "growth_period"_a, no_copy("qkv"),
           no_copy("y"), nb::keep_alive<0, 1>());
}

}  // namespace octavo
