// The Python class for the gated delta rule.
#include <nanobind/stl/array.h>

#include "bindings.h"

namespace octavo {
namespace {

// The recurrent states in a cache, and its current batch. See interface/recurrence.py.
class PagedRecurrence {
 public:
  PagedRecurrence(Runtime& runtime, Array<float, 3> pieces, size_t num_layers, int num_key_heads,
                  int heads_per_key, int key_size, int value_size, int num_taps, int num_slots,
                  int slot_floats, int matrix_floats, size_t layer_floats)
      : runtime(runtime), pieces(pieces), num_layers(num_layers) {
    static_cast<StateShape&>(shape) = {num_key_heads, heads_per_key, key_size,
                                       value_size,    num_taps,      num_slots,
                                       slot_floats,   matrix_floats, layer_floats};
    shape.cache = pieces.data();
    shape.num_planes = pieces.shape(0);
    shape.num_blocks = pieces.shape(1);
    shape.piece_floats = pieces.shape(2);
    require(shape.piece_floats % kGranule == 0, "a piece has part of a granule");
  }

  void set_batch(Ints states, Ints block_tables) {
    num_tokens = -1;  // if a check below throws, recur refuses to run
    arrays = {states, block_tables};
    require_in_range(block_tables, shape.num_blocks, "a block is outside the cache");
    require(states.size() && size_t(states(0)) < states.size(), "the states are cut short");
    const int32_t* records = states.data() + 1;
    batch = {block_tables.data(), reinterpret_cast<const StateChunk*>(records),
             reinterpret_cast<const Save*>(records + states(0)),
             int(states(0) * sizeof(int32_t) / sizeof(StateChunk))};
    const int num_saves = (states.size() - 1 - states(0)) * sizeof(int32_t) / sizeof(Save);
    const auto require_table = [&](int64_t table) {
      const int64_t block_floats = shape.num_planes * shape.piece_floats;
      require(table >= 0 && (int64_t(block_tables.size()) - table) * block_floats >=
                                int64_t(num_layers * shape.layer_floats),
              "a state's table is too short");
    };
    int tokens = 0;
    for (int i = 0; i < batch.num_chunks; ++i) {
      const StateChunk& chunk = batch.chunks[i];
      require(chunk.first_token == tokens && chunk.start >= 0 && chunk.end > chunk.start,
              "the chunks are not end to end");
      require(chunk.position >= std::max(0, chunk.start - shape.num_slots + shape.num_taps) &&
                  chunk.position <= chunk.start + 1,
              "a state is too far from its chunk");
      require(chunk.first_save >= 0 && chunk.end_save <= num_saves, "a save is missing");
      require_table(chunk.table);
      for (int save = chunk.first_save; save < chunk.end_save; ++save) {
        const auto [position, table] = batch.saves[save];
        require(position >= chunk.position && position <= chunk.end, "a save is outside its chunk");
        require_table(table);
      }
      tokens += chunk.end - chunk.start;
    }
    num_tokens = tokens;
  }

  // Binds one layer. It runs on whichever batch is set when it is called.
  BoundKernel recur(size_t index, std::array<std::array<int, 2>, kNumParts> parts,
                    Array<const float, 3> taps, Floats rates, Floats biases, Floats norm,
                    float norm_epsilon, Rows inputs, AnyRows y) {
    Recurrence layer = shape;
    const int values = layer.heads_per_key * layer.value_size;
    const size_t heads = layer.num_key_heads * layer.heads_per_key;
    const HiddenStates outputs = hidden_states(y, inputs.shape(0), layer.num_key_heads * values);
    require(index < num_layers, "a layer is outside the state");
    require_shape(taps, layer.num_key_heads, layer.num_taps);
    require(int(taps.shape(2)) == 2 * layer.key_size + values && rates.size() == heads &&
                biases.size() == heads && int(norm.size()) == layer.value_size,
            "the weights do not match the heads");
    layer.width = inputs.shape(1);
    for (int part = 0; part < kNumParts; ++part) {
      const auto [start, stride] = parts[part];
      require(
          start >= 0 && stride >= 0 &&
              start + (layer.num_key_heads - 1) * stride + part_size(layer, part) <= layer.width,
          "a part is outside the inputs");
      layer.starts[part] = start;
      layer.strides[part] = stride;
    }
    layer.layer = index;
    layer.taps = taps.data();
    layer.rates = rates.data();
    layer.biases = biases.data();
    layer.norm = norm.data();
    layer.norm_epsilon = norm_epsilon;
    const auto run = [=, data = inputs.data()](size_t rows) mutable {
      require(num_tokens == int(rows), "the batch has another number of tokens");
      static_cast<StateBatch&>(layer) = batch;
      runtime.run(runtime.recurrence_seconds, runtime.table->recur, layer, data, outputs);
    };
    return bind_kernel(run, y.shape(0), taps, rates, biases, norm, inputs, y);
  }

 private:
  Runtime& runtime;
  Array<float, 3> pieces;
  size_t num_layers;
  Recurrence shape{};
  StateBatch batch{};
  std::array<Ints, 2> arrays;  // keeps alive the memory that `batch` points to
  int num_tokens = -1;
};

}  // namespace

void bind_recurrence(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<PagedRecurrence>(module, "PagedRecurrence")
      .def(nb::init<Runtime&, Array<float, 3>, size_t, int, int, int, int, int, int, int, int,
                    size_t>(),
           "runtime"_a, no_copy("pieces"), "num_layers"_a, "num_key_heads"_a, "heads_per_key"_a,
           "key_size"_a, "value_size"_a, "num_taps"_a, "num_slots"_a, "slot_floats"_a,
           "matrix_floats"_a, "layer_floats"_a, nb::keep_alive<1, 2>())
      .def("set_batch", &PagedRecurrence::set_batch, "states"_a, "block_tables"_a)
      .def("recur", &PagedRecurrence::recur, "index"_a, "parts"_a, "taps"_a, "rates"_a, "biases"_a,
           "norm"_a, "norm_epsilon"_a, no_copy("inputs"), no_copy("y"), nb::keep_alive<0, 1>());
}

}  // namespace octavo
