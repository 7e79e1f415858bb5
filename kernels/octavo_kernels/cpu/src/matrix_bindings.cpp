// The Python classes for packed weight matrices, unquantised and quantised.
#include "adapter_bindings.h"
#include "bindings.h"

namespace octavo {
namespace {

// An unquantised or quantised matrix, together with the arrays that hold it.
template <class Kind, class Table>
struct Packed {
  // Binds the product, which is written to the columns of `y` from `first_column` on.
  BoundKernel multiply(AnyRows x, AnyRows y, size_t first_column, const MatrixAdapters* adapters) {
    const HiddenStates inputs = hidden_states(x, y.shape(0), matrix.inputs);
    HiddenStates outputs = hidden_states(y, x.shape(0), y.shape(1));
    require(first_column + matrix.outputs <= y.shape(1), "the outputs do not fit");
    require(inputs.dtype == DType::float32 || takes_bfloat16,
            "bfloat16 inputs need bfloat16 arithmetic, and a width that needs no padding");
    require(!adapters || (adapters->inputs == matrix.inputs &&
                          adapters->outputs == matrix.outputs * (matrix.gated ? 2 : 1)),
            "the adapters are of another matrix");
    outputs.data = static_cast<char*>(outputs.data) + first_column * item_size(outputs.dtype);
    Kind strided = matrix;
    strided.output_stride = y.shape(1);
    const auto run = [&runtime = runtime, kernel = table->linear, strided, inputs, outputs,
                      adapters](size_t rows) mutable {
      strided.addends = adapters ? adapters->addends(inputs, rows) : nullptr;
      runtime.run(runtime.product_seconds, kernel, strided, inputs, rows, outputs);
    };
    return bind_kernel(run, x.shape(0), x, y);
  }

  MatrixSlicer slicer() {
    const int64_t pairs = matrix.num_panels / 2;
    const size_t pair_bytes = std::get<Bytes>(arrays).size() / pairs;
    const int pair_biases = 4 * runtime.table->lanes;
    const int pair_outputs = pair_biases / (matrix.gated ? 2 : 1);
    const auto run = [=, &serial = runtime.serial, kernel = table->linear, whole = matrix](
                         HiddenStates x, int rows, Slice share, float* y) {
      const int first = pairs * share.begin / kWhole;
      const int end = pairs * share.end / kWhole;
      const Slice columns{first * pair_outputs, std::min(end * pair_outputs, whole.outputs)};
      Kind part = whole;
      part.panels = static_cast<const char*>(whole.panels) + first * pair_bytes;
      if (whole.bias) part.bias += first * pair_biases;
      part.num_panels = 2 * (end - first);
      part.outputs = columns.end - columns.begin;
      if (first < end) kernel(serial, part, x, rows, {y + columns.begin, DType::float32});
      return columns;
    };
    return {run, matrix.inputs, matrix.outputs, takes_bfloat16};
  }

  BoundKernel gather(Ints ids, Rows y) {
    require_shape(y, ids.size(), matrix.inputs);
    const auto run = [=](size_t rows) {
      require_in_range(ids, matrix.outputs, "an id is outside the table");
      table->gather(runtime.pool, matrix, ids.data(), rows, y.data());
    };
    return bind_kernel(run, ids.size());
  }

  Runtime& runtime;
  const Table* table;
  Kind matrix;
  bool takes_bfloat16;
  std::tuple<Bytes, std::optional<Floats>, std::optional<Ints>> arrays;  // that `matrix` points to
};

using PackedMatrix = Packed<Matrix, KernelTable>;
using PackedQuantizedMatrix = Packed<QuantizedMatrix, QuantizedKernelTable>;

Panels checked_panels(const Runtime& runtime, const Bytes& panels, size_t panel_bytes,
                      const std::optional<Floats>& bias, int inputs, int outputs,
                      Activation activation, bool gated) {
  require(panel_bytes > 0 && panels.size() % (2 * panel_bytes) == 0, "the panels are not whole");
  const int count = panels.size() / panel_bytes;
  const int lanes = runtime.table->lanes;
  require(count * lanes * (gated ? 1 : 2) >= outputs, "too few panels");
  require(!bias || bias->size() == size_t(count) * 2 * lanes, "the bias does not match the panels");
  return {panels.data(), data_or_null(bias), count, inputs, outputs,
          outputs,       activation,         gated, nullptr};
}

void make_unquantized(PackedMatrix* self, Runtime& runtime, Bytes panels,
                      std::optional<Floats> bias, int inputs, int outputs, Activation activation,
                      bool gated, DType dtype, DType compute_dtype) {
  const bool in_bfloat16 = compute_dtype == DType::bfloat16;
  require(in_bfloat16 ? dtype == compute_dtype
                      : compute_dtype == DType::float32 && dtype != DType::int8,
          "the arithmetic is float32, or bfloat16 on bfloat16 weights");
  const int multiple = in_bfloat16 ? kBFloat16Depth : 1;
  const size_t padded_inputs = (inputs + multiple - 1) / multiple * multiple;
  const size_t panel_bytes = padded_inputs * 2 * runtime.table->lanes * item_size(dtype);
  const Matrix matrix{
      checked_panels(runtime, panels, panel_bytes, bias, inputs, outputs, activation, gated), dtype,
      compute_dtype};
  const bool takes_bfloat16 = in_bfloat16 && inputs % kBFloat16Depth == 0;
  new (self) PackedMatrix{runtime, runtime.table, matrix, takes_bfloat16, {panels, bias, {}}};
}

// Each `has_` argument says whether the panels have that field. Each field starts on a cache line.
void make_quantized(PackedQuantizedMatrix* self, Runtime& runtime, Bytes panels,
                    std::optional<Floats> bias, int inputs, int outputs, Activation activation,
                    bool gated, int bits, bool is_float, DType scale_dtype, int group_size,
                    std::optional<Ints> order, bool has_zeros, bool has_mins, bool has_sub_scales,
                    bool has_sub_mins) {
  const int stored = order ? order->size() : inputs;
  require(bits == 8 || bits == 4 || (bits >= 2 && bits <= 6 && !is_float),
          "no kernel has that many bits");
  require(has_mins ? !has_zeros && has_sub_scales == has_sub_mins
                   : !has_sub_mins && !(has_zeros && has_sub_scales),
          "no kernel has those fields together");
  require(!is_float || !(has_zeros || has_mins), "floats have no zero points");
  require(scale_dtype != DType::int8, "the scales are not floats");
  require(group_size > 0 && group_size % kUnit == 0 && stored % group_size == 0,
          "the groups are not whole");
  for (int i = 0; order && i < stored; ++i)
    require((*order)(i) >= -1 && (*order)(i) < inputs, "the order names no input");

  size_t end = 0;
  const auto add_field = [&](bool is_present, size_t bytes_of_output) {
    const size_t start = end;
    if (is_present) end += (bytes_of_output * 2 * runtime.table->lanes + 63) / 64 * 64;
    return is_present ? start : 0;
  };
  const size_t groups = stored / group_size;
  QuantizedMatrix matrix{};
  add_field(true, groups * item_size(scale_dtype));
  matrix.zeros = add_field(has_zeros, groups);
  matrix.mins = add_field(has_mins, groups * item_size(scale_dtype));
  matrix.sub_scales = add_field(has_sub_scales, stored / sub_group_size(bits));
  matrix.sub_mins = add_field(has_sub_mins, stored / sub_group_size(bits));
  matrix.codes = add_field(true, stored / 8 * bits);
  matrix.panel_bytes = end;
  matrix.bits = bits;
  matrix.is_float = is_float;
  matrix.scale_dtype = scale_dtype;
  matrix.stored_inputs = stored;
  matrix.group_size = group_size;
  matrix.order = data_or_null(order);
  static_cast<Panels&>(matrix) =
      checked_panels(runtime, panels, end, bias, inputs, outputs, activation, gated);
  new (self)
      PackedQuantizedMatrix{runtime, runtime.quantized_table, matrix, true, {panels, bias, order}};
}

template <class Class, class Make, class... Arguments>
void bind_class(nb::module_& module, const char* name, Make make, Arguments... arguments) {
  using namespace nb::literals;
  const auto keep_self_alive = nb::keep_alive<0, 1>();
  nb::class_<Class>(module, name)
      .def("__init__", make, "runtime"_a, "panels"_a, "bias"_a.none(), "inputs"_a, "outputs"_a,
           "activation"_a, "gated"_a, arguments..., nb::keep_alive<1, 2>())
      .def("multiply", &Class::multiply, no_copy("x"), no_copy("y"), "first_column"_a,
           "adapters"_a.none(), keep_self_alive, nb::keep_alive<0, 5>())
      .def("slicer", &Class::slicer, keep_self_alive)
      .def("gather", &Class::gather, no_copy("ids"), no_copy("y"), keep_self_alive);
}

}  // namespace

void bind_matrices(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<MatrixSlicer>(module, "MatrixSlicer");
  bind_class<PackedMatrix>(module, "PackedMatrix", make_unquantized, "dtype"_a, "compute_dtype"_a);
  bind_class<PackedQuantizedMatrix>(module, "PackedQuantizedMatrix", make_quantized, "bits"_a,
                                    "is_float"_a, "scale_dtype"_a, "group_size"_a, "order"_a.none(),
                                    "has_zeros"_a, "has_mins"_a, "has_sub_scales"_a,
                                    "has_sub_mins"_a);
}

}  // namespace octavo
