// The Python module. It checks every shape and index, so that the kernels need not.
#include "bindings.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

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

BoundKernel section_norm(Runtime& runtime, Floats weights, std::vector<int> sizes, float epsilon,
                         Rows x) {
  std::vector<Norm> sections;
  size_t end = 0;
  for (int size : sizes) {
    require(size > 0, "a section is empty");
    sections.push_back({weights.data() + end, nullptr, size, epsilon});
    end += size;
  }
  require(end == weights.size() && end <= x.shape(1), "the sections do not fit");
  const auto run = [&runtime, sections, data = x.data(), width = x.shape(1)](size_t rows) {
    runtime.table->section_norm(runtime.pool, sections.data(), sections.size(), data, width, rows);
  };
  return bind_kernel(run, x.shape(0), weights, x);
}

BoundKernel pointwise(Runtime& runtime, Activation activation, float scale, size_t first_factor,
                      Rows x, std::optional<Rows> factors, bool adds, Rows y) {
  const int width = y.shape(1);
  require_shape(x, y.shape(0), x.shape(1) == 1 ? 1 : width);
  require(
      !factors || (factors->shape(0) == y.shape(0) && first_factor + width <= factors->shape(1)),
      "the factors do not fit");
  const Pointwise p{x.data(),        factors ? factors->data() + first_factor : nullptr,
                    y.data(),        width,
                    int(x.shape(1)), factors ? int(factors->shape(1)) : 0,
                    width,           activation,
                    scale,           adds};
  const auto run = [&runtime, p](size_t rows) { runtime.table->pointwise(runtime.pool, p, rows); };
  return bind_kernel(run, y.shape(0), x, factors, y);
}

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
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("sigmoid", Activation::sigmoid)
      .value("tanh", Activation::tanh)
      .value("clamped_silu", Activation::clamped_silu);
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
      .def_ro("recurrence_seconds", &Runtime::recurrence_seconds)
      .def_ro("sampling_seconds", &Runtime::sampling_seconds)
      .def("norm", octavo::norm, "weight"_a, "bias"_a.none(), "epsilon"_a, no_copy("x"),
           no_copy("update").none(), no_copy("y"), keep_self_alive)
      .def("section_norm", octavo::section_norm, "weights"_a, "sizes"_a, "epsilon"_a, no_copy("x"),
           keep_self_alive)
      .def("pointwise", octavo::pointwise, "activation"_a, "scale"_a, "first_factor"_a,
           no_copy("x"), no_copy("factors").none(), "adds"_a, no_copy("y"), keep_self_alive)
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
  bind_attention(module);
  bind_recurrence(module);
}
