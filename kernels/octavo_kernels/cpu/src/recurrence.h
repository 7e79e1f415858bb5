// The gated delta rule. interface/recurrence.py has the equations.
//
// A task is one key head of one chunk. Lanes hold a matrix's columns, so every sum runs down the
// rows in order, and one pass over a strip serves a token: it updates the strip, sums the token's
// output, and sums what the next token's key reads. A decode's two passes round in the same way.
#pragma once

#include "activations.h"
#include "norm.h"
#include "state_blocks.h"

namespace octavo {
namespace {

// One value for each column of a strip.
struct StripRow {
  Vec first, second;
};

// key @ strip.
OCTAVO_NOINLINE StripRow read_strip(float* const* rows, int size, const float* key) {
  StripRow sums{};
  for (int k = 0; k < size; ++k) {
    const Vec factor = broadcast(key[k]);
    sums.first = multiply_add(load(rows[k]), factor, sums.first);
    sums.second = multiply_add(load(rows[k] + kLanes), factor, sums.second);
  }
  return sums;
}

// What one token does to a strip.
struct StripUpdate {
  const float *query, *key, *next_key;
  float* const* ahead;  // the rows to prefetch
  Vec decay;
  StripRow delta;
};

// Updates the strip. Sets `output` to query @ strip, and `read` to next key @ strip.
OCTAVO_NOINLINE void update_strip(float* const* rows, int size, const StripUpdate& update,
                                  StripRow& output, StripRow& read) {
  const auto [query, key, next_key, ahead, decay, delta] = update;
  StripRow outputs{}, reads{};
  for (int k = 0; k < size; ++k) {
    float* const row = rows[k];
    if (ahead) prefetch(ahead[k], kStrip * sizeof(float));
    const Vec factor = broadcast(key[k]), asked = broadcast(query[k]),
              next = broadcast(next_key[k]);
    const Vec first = multiply_add(factor, delta.first, load(row) * decay);
    const Vec second = multiply_add(factor, delta.second, load(row + kLanes) * decay);
    store(row, first);
    store(row + kLanes, second);
    outputs = {multiply_add(first, asked, outputs.first),
               multiply_add(second, asked, outputs.second)};
    reads = {multiply_add(first, next, reads.first), multiply_add(second, next, reads.second)};
  }
  output = outputs;
  read = reads;
}

class DeltaTask {
 public:
  DeltaTask(const Recurrence& r, const StateChunk& chunk, int key_head, const float* inputs)
      : r(r),
        chunk(chunk),
        key_head(key_head),
        inputs(inputs),
        own(r, chunk.table),
        first(minimum(chunk.start, chunk.position)),
        values_at(2 * r.key_size),
        betas_at(values_at + r.heads_per_key * r.value_size),
        stride(r.slot_floats + kGranule),
        recent(scratch<float>(Scratch::inputs, r.num_taps * stride)),
        tokens(scratch<float>(Scratch::outputs, size_t(chunk.end - first + 1) * stride)),
        rows(scratch<float*>(Scratch::row, 3 * r.key_size)) {}

  void run(HiddenStates y) {
    for (int position = first + 1 - r.num_taps; position < chunk.end; ++position) {
      fetch(position, recent_slot(position));
      if (position >= first) convolve(position);
    }
    for (int head = 0; head < r.heads_per_key; ++head) {
      for (int column = 0; column < r.value_size; column += kStrip) run_strip(head, column);
    }
    save_rings();
    for (int position = chunk.start; position < chunk.end; ++position) finish(position, y);
  }

 private:
  static constexpr int kRowsAhead = 4;  // for prefetching inputs

  size_t token_of(int position) const { return chunk.first_token + position - chunk.start; }
  const float* input(int position, int part) const {
    return inputs + token_of(position) * r.width + r.starts[part] + key_head * r.strides[part];
  }
  float* recent_slot(int position) const {
    return recent + (position + r.num_taps) % r.num_taps * stride;
  }
  // A token's query, key, values, betas and decays. Its outputs replace its values.
  float* token(int position) const { return tokens + size_t(position - first) * stride; }

  // Copies one token's inputs from the batch or from the ring, in the order of a slot.
  void fetch(int position, float* to) const {
    if (position < 0) return void(memset(to, 0, r.slot_floats * sizeof(float)));
    if (position < chunk.start) return own.read_slot(key_head, position, to);
    for (int part = 0; part < kGates; to += part_size(r, part++)) {
      const float* from = input(position, part);
      const int size = part_size(r, part);
      prefetch(from + kRowsAhead * r.width, size * sizeof(float));
      for (int i = 0; i < size; i += kLanes) store(to + i, load(from + i, size - i, 0), size - i);
    }
  }

  void convolve(int position) const {
    float* const to = token(position);
    for (int tap = 0; tap < r.num_taps; ++tap) {
      const float* weights = r.taps + size_t(key_head * r.num_taps + tap) * betas_at;
      const float* from = recent_slot(position + 1 + tap);
      for (int i = 0; i < betas_at; i += kLanes) {
        const Vec sum = multiply_add(load(from + i), load(weights + i, betas_at - i, 0),
                                     tap ? load(to + i) : Vec{});
        store(to + i, tap + 1 < r.num_taps ? sum : activate(Activation::silu, sum));
      }
    }
    scale_to_length(to, 1 / sqrtf(r.key_size));
    scale_to_length(to + r.key_size, 1);
    const float* raw = recent_slot(position) + betas_at;
    for (int i = 0; i < r.heads_per_key; ++i) {
      const int head = key_head * r.heads_per_key + i;
      const float step = raw[r.heads_per_key + i] + r.biases[head];
      const float softplus = step > 20 ? step : log1pf(expf(step));
      const bool is_new = position >= chunk.position;  // or else the matrix has taken the token
      to[betas_at + i] = is_new ? 1 / (1 + expf(-raw[i])) : 0;
      to[betas_at + r.heads_per_key + i] = is_new ? expf(-r.rates[head] * softplus) : 1;
    }
  }

  void scale_to_length(float* x, float length) const {
    const int size = r.key_size;
    Vec squares{};
    for (int i = 0; i < size; i += kLanes)
      squares = multiply_add(load(x + i, size - i, 0), load(x + i, size - i, 0), squares);
    const float scale = length / sqrtf(sum_lanes(squares) + 1e-6f);
    for (int i = 0; i < size; i += kLanes) store(x + i, load(x + i, size - i, 0) * scale, size - i);
  }

  // Takes one strip through the chunk, in place until the chunk's own save, and then in scratch.
  void run_strip(int head, int column) const {
    const int size = r.key_size, matrix = key_head * r.heads_per_key + head;
    own.find_strip(matrix, column, rows);
    for (int k = 0; k < size && !chunk.position; ++k) memset(rows[k], 0, kStrip * sizeof(float));
    float** ahead = next_strip(matrix, column);
    StripRow read = read_strip(rows, size, token(first) + size), output;
    const Save* save = r.saves + chunk.first_save;
    for (int position = first;; ++position, ahead = nullptr) {
      for (; save < r.saves + chunk.end_save && save->position == position; ++save) {
        if (save->table != chunk.table || position < chunk.end) save_strip(*save, matrix, column);
      }
      if (position == chunk.end) return;
      float* const now = token(position);
      float* const values = now + values_at + head * r.value_size + column;
      const Vec beta = broadcast(now[betas_at + head]);
      const Vec decay = broadcast(now[betas_at + r.heads_per_key + head]);
      const int count = r.value_size - column;
      const StripRow delta{(load(values, count, 0) - decay * read.first) * beta,
                           (load(values + kLanes, count - kLanes, 0) - decay * read.second) * beta};
      const float* next = token(minimum(position + 1, chunk.end - 1));
      update_strip(rows, size, {now, now + size, next + size, ahead, decay, delta}, output, read);
      store(values, output.first, count);
      store(values + kLanes, output.second, count - kLanes);
    }
  }

  // The rows of the strip after this one, which is usually this thread's next. Null after the last.
  float** next_strip(int matrix, int column) const {
    column += kStrip;
    if (column >= r.value_size) column = 0, ++matrix;
    if (matrix == r.num_key_heads * r.heads_per_key) return nullptr;
    own.find_strip(matrix, column, rows + r.key_size);
    return rows + r.key_size;
  }

  // The chunk's own strip is saved by moving the remaining work off it.
  void save_strip(const Save& save, int matrix, int column) const {
    float** const targets = rows + 2 * r.key_size;
    float* const spare = scratch<float>(Scratch::values, r.key_size * kStrip);
    const bool is_own = save.table == chunk.table;
    if (!is_own) StateBlocks(r, save.table).find_strip(matrix, column, targets);
    for (int k = 0; k < r.key_size; ++k) {
      float* const to = is_own ? spare + k * kStrip : targets[k];
      memcpy(to, rows[k], kStrip * sizeof(float));
      if (is_own) rows[k] = to;
    }
  }

  // The chunk's own ring comes last, since the other rings may copy from it.
  void save_rings() const {
    const auto copy = [&](const StateBlocks& target, int begin, int end) {
      for (int position = begin; position < end; ++position) {
        fetch(position, recent);
        target.write_slot(key_head, position, recent);
      }
    };
    for (int i = chunk.first_save; i < chunk.end_save; ++i) {
      const auto [position, table] = r.saves[i];
      if (table != chunk.table) copy({r, table}, maximum(0, position + 1 - r.num_taps), position);
    }
    copy(own, maximum(chunk.start, chunk.end - r.num_slots), chunk.end);
  }

  // Applies the norm and the gates to one token's outputs.
  void finish(int position, HiddenStates y) const {
    float* const outputs = token(position) + values_at;
    const float* gates = input(position, kGates);
    const int size = part_size(r, kGates);
    prefetch(gates + kRowsAhead * r.width, size * sizeof(float));
    for (float* head = outputs; head < outputs + size; head += r.value_size)
      norm_row({r.norm, nullptr, r.value_size, r.norm_epsilon}, head, nullptr,
               {head, DType::float32}, 0);
    const size_t start = (token_of(position) * r.num_key_heads + key_head) * size;
    for (int i = 0; i < size; i += kLanes) {
      const Vec gate = load(gates + i, size - i, 0);
      store(y, start + i, activate(Activation::silu, gate, load(outputs + i)), size - i);
    }
  }

  const Recurrence& r;
  const StateChunk& chunk;
  const int key_head;
  const float* const inputs;
  const StateBlocks own;
  const int first;                // the first position to run, which may be a replayed one
  const int values_at, betas_at;  // within a slot
  const int stride;               // of `recent` and `tokens`, with room for a vector past the end
  float* const recent;            // the inputs that the convolution is reading
  float* const tokens;
  float** const rows;  // of this strip, of the next, and of a save's target
};

void recur(ThreadPool& pool, const Recurrence& r, const float* inputs, HiddenStates y) {
  pool.run(r.num_chunks * r.num_key_heads, [&](int task) {
    DeltaTask(r, r.chunks[task / r.num_key_heads], task % r.num_key_heads, inputs).run(y);
  });
}

}  // namespace
}  // namespace octavo
