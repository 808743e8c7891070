// The Python face of the kernels. _cpu.pyi gives the signatures.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "adapter.h"
#include "cpu.h"
#include "matrix.h"
#include "program.h"
#include "quantised_binding.h"
#include "sampler_binding.h"

namespace nb = nanobind;
using namespace infer;

namespace {

using Tensor = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;
using Floats = std::vector<float>;
using Ids = std::vector<int32_t>;
using Vectors = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using RopeOffsets = nb::ndarray<const int32_t, nb::shape<-1, kRopeAxes>, nb::c_contig, nb::device::cpu>;
using ChunkFields = std::tuple<Index, Ids, std::vector<Ids>, std::vector<std::pair<Index, Vectors>>, nb::handle>;

MatrixPart part_of(const Tensor& tensor, Index inputs, Storage storage) {
  require(Index(tensor.shape(1)) == inputs && tensor.itemsize() == (storage == Storage::f32 ? 4 : 2),
          "a matrix's parts must share their inputs and storage");
  return {tensor.data(), storage, Index(tensor.shape(0)), Index(tensor.stride(0)), Index(tensor.stride(1))};
}

Matrix& make_matrix(Runtime& runtime, const std::vector<Tensor>& tensors, Storage storage, bool gated,
                    const Floats& bias, bool is_exact) {
  require(!tensors.empty(), "a matrix needs weights");
  std::vector<MatrixPart> parts;
  for (const Tensor& tensor : tensors) parts.push_back(part_of(tensor, tensors[0].shape(1), storage));
  const nb::gil_scoped_release unlocked;
  return pack_matrix(runtime, parts, tensors[0].shape(1), gated, bias, is_exact);
}

void write_norm(const Norm& norm, const Floats& values, bool is_bias) {
  float* to = const_cast<float*>(is_bias ? norm.bias : norm.weight);
  require(to && Index(values.size()) == norm.width, "a norm has no such weights");
  std::copy(values.begin(), values.end(), to);
}

void write_vector(const Vector& vector, const Floats& values) {
  require(Index(values.size()) == vector.size, "a vector has another size");
  std::copy(values.begin(), values.end(), const_cast<float*>(vector.data));
}

void add_delta(Adapter& adapter, const Matrix& matrix, const Vectors& down, const Vectors& up) {
  require(Index(down.shape(1)) == matrix.inputs && Index(up.shape(0)) == matrix.outputs * (1 + matrix.gated) &&
              down.shape(0) == up.shape(1),
          "an adapter does not fit its matrix");
  const nb::gil_scoped_release unlocked;
  adapter.add(matrix, down.data(), up.data(), down.shape(0));
}

// A chunk's adapter is None, or a key of `adapters`.
void run_program(Program& program, std::vector<ChunkFields> fields, const std::vector<Index>& selected,
                 const nb::dict& adapters, const std::vector<std::pair<Index, RopeOffsets>>& rope_offsets) {
  std::vector<Chunk> chunks;
  for (auto& [position, tokens, tables, embedded, adapter] : fields) {
    chunks.push_back({position, std::move(tokens), std::move(tables)});
    if (!adapter.is_none()) chunks.back().adapter = nb::cast<const Adapter*>(adapters[adapter]);
    for (const auto& [first, vectors] : embedded) {
      chunks.back().embedded.push_back({first, Index(vectors.shape(0)), Index(vectors.shape(1)), vectors.data()});
    }
  }
  const nb::gil_scoped_release unlocked;
  ForwardBatch batch(chunks, selected);
  for (const auto& [row, offsets] : rope_offsets) {
    require(0 <= row && row + offsets.shape(0) <= batch.rows.size(), "RoPE's offsets do not fit their step");
    batch.rope_offsets.resize(batch.rows.size() * kRopeAxes);
    std::copy_n(offsets.data(), offsets.size(), batch.rope_offsets.begin() + row * kRopeAxes);
  }
  program.run(batch);
}

}  // namespace

NB_MODULE(_cpu, module) {
  // An engine may outlive the interpreter's clean-up, in a daemon thread or a forked child.
  nb::set_leak_warnings(false);

  module.def("instruction_sets", [] {
    std::vector<std::pair<std::string, bool>> found;
    for (const Isa* isa : supported_isas()) found.emplace_back(isa->name, has_bf16_dot(*isa));
    return found;
  });

  nb::enum_<Storage>(module, "Storage")
      .value("float32", Storage::f32)
      .value("float16", Storage::f16)
      .value("bfloat16", Storage::bf16)
      .value("int8", Storage::int8)
      .value("quantised", Storage::quantised)
      .value("mixed", Storage::mixed);
  nb::enum_<Codes>(module, "Codes")
      .value("int4", Codes::int4)
      .value("int5", Codes::int5)
      .value("int6", Codes::int6)
      .value("int8", Codes::int8)
      .value("e4m3", Codes::e4m3)
      .value("table", Codes::table);
  nb::class_<Scheme>(module, "Scheme").def(nb::init<Codes, Index, int, Floats, float, Ids>());
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu)
      .value("relu2", Activation::relu2)
      .value("gelu", Activation::gelu)
      .value("clamped_swiglu", Activation::clamped_swiglu);

  nb::class_<Matrix>(module, "Matrix")
      .def_ro("inputs", &Matrix::inputs)
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("gated", &Matrix::gated)
      .def_ro("storage", &Matrix::storage);
  nb::class_<Norm>(module, "Norm").def("write", write_norm);
  nb::class_<Vector>(module, "Vector").def("write", write_vector);
  nb::class_<Rows>(module, "Rows")
      .def(
          "array",
          [](const Rows& rows) {
            return nb::ndarray<nb::numpy, float>(rows.data, {size_t(rows.capacity), size_t(rows.width)}, nb::handle(),
                                                 {rows.stride, 1});
          },
          nb::rv_policy::reference_internal);

  // Matrices, norms, vectors and rows point into the runtime's memory, so each keeps it alive.
  nb::class_<Runtime>(module, "Runtime")
      .def(nb::init<const std::string&, int, bool, bool>())
      .def("matrix", make_matrix, nb::rv_policy::reference_internal)
      .def("quantised", make_quantised, nb::rv_policy::reference_internal)
      .def("join", join_matrices, nb::rv_policy::reference_internal)
      .def("widen", widen_matrix, nb::call_guard<nb::gil_scoped_release>())
      .def("release", [](Runtime&, const Matrix& matrix) { release_matrix(matrix); })
      .def_rw("logs_routes", &Runtime::logs_routes)
      .def("take_routes", [](Runtime& runtime) { return std::exchange(runtime.routes, {}); })
      .def("write_weights",
           [](Runtime& runtime, const Matrix& matrix, Index first, const Tensor& tensor, Storage storage) {
             const MatrixPart part = part_of(tensor, matrix.inputs, storage);
             const nb::gil_scoped_release unlocked;
             write_weights(runtime, matrix, first, part);
           })
      .def("write_bias", [](Runtime& runtime, const Matrix& matrix, Index first,
                            const Floats& bias) { write_bias(runtime.isa, matrix, first, bias); })
      .def(
          "norm",
          [](Runtime& runtime, const Floats& weight, const Floats& bias, float epsilon, bool centered) {
            return Norm{runtime.copy_of(weight), runtime.copy_of(bias), epsilon, centered, Index(weight.size())};
          },
          nb::keep_alive<0, 1>())
      .def(
          "vector",
          [](Runtime& runtime, const Floats& values) {
            return Vector{runtime.copy_of(values), Index(values.size())};
          },
          nb::keep_alive<0, 1>())
      .def("rows", &Runtime::rows, nb::keep_alive<0, 1>())
      .def("sample", sample_rows);

  nb::class_<Adapter>(module, "Adapter").def(nb::init<const Runtime&>()).def("add", add_delta);

  nb::class_<CacheMemory>(module, "CacheMemory")
      .def(nb::init<Index, Index>())
      .def("copy_block", &CacheMemory::copy_block)
      .def("release", &CacheMemory::release);
  nb::class_<KvCache>(module, "KvCache")
      .def(nb::init<const Runtime&, const CacheMemory&, Index, Index, Index, Index, Index, Index>(),
           nb::keep_alive<1, 3>())
      .def_ro("head_dim", &KvCache::head_dim);
  nb::class_<StateCache>(module, "StateCache")
      .def(nb::init<const CacheMemory&, Index, Index, Index>(), nb::keep_alive<1, 2>());

  nb::class_<Program>(module, "Program")
      .def(nb::init<Runtime&>(), nb::keep_alive<1, 2>())
      .def("embed",
           [](Program& program, Rows output, const Matrix& tokens, std::optional<const Matrix*> positions,
              std::optional<Index> first_token, float scale, std::optional<Index> stand_in) {
             program.embed(output, tokens, positions.value_or(nullptr), first_token, scale, stand_in);
           })
      .def("add_embedded", &Program::add_embedded)
      .def("angles", &Program::angles)
      .def("linear",
           [](Program& program, Rows output, Rows input, const Matrix& matrix, std::optional<Norm> norm,
              Activation activation, std::optional<Rows> residual) {
             program.linear(output, input, matrix, norm.value_or(Norm{}), activation, residual.value_or(Rows{}));
           })
      .def("normalise",
           [](Program& program, Rows output, Rows input, const Norm& norm, std::optional<Rows> residual) {
             program.normalise(output, input, norm, residual.value_or(Rows{}));
           })
      .def(
          "write_kv",
          [](Program& program, Rows qkv, const KvCache& cache, Index layer, std::optional<Rows> angles,
             Index query_heads, std::optional<Norm> query_norm, std::optional<Norm> key_norm) {
            program.write_kv({qkv, angles.value_or(Rows{}), &cache, layer, query_heads, query_norm.value_or(Norm{}),
                              key_norm.value_or(Norm{})});
          },
          nb::keep_alive<1, 3>())
      .def(
          "write_latent",
          [](Program& program, Rows output, const KvCache& cache, Index layer, Rows absorbed, Rows rotary, Rows latents,
             Rows angles, bool interleaved) {
            program.write_latent({output, absorbed, rotary, latents, angles, &cache, layer, interleaved});
          },
          nb::keep_alive<1, 3>())
      .def(
          "attend",
          [](Program& program, Rows output, const KvCache& cache, Index layer, Rows queries, Index query_heads,
             Index window, float scale, float softcap, std::optional<Vector> sinks, Index latent, bool bidirectional,
             bool only_selected) {
            program.attend({output, queries, &cache, layer, query_heads, window, scale, softcap, only_selected,
                            sinks.value_or(Vector{}), latent, bidirectional});
          },
          nb::keep_alive<1, 3>())
      .def(
          "short_conv",
          [](Program& program, Rows output, const StateCache& cache, Index layer, Rows input, Vector weights,
             std::optional<Vector> bias) {
            program.short_conv({output, input, &cache, layer, weights, bias.value_or(Vector{})});
          },
          nb::keep_alive<1, 3>())
      .def("experts",
           [](Program& program, Rows output, Rows input, Rows scores, std::optional<Norm> norm, Index first,
              std::vector<const Matrix*> mlp_in, std::vector<const Matrix*> mlp_out, Activation activation,
              Index chosen, bool normalised, std::optional<Vector> choice_bias, Index groups, Index chosen_groups,
              float scale, std::optional<Vector> expert_scales) {
             program.experts({output, input, scores, norm.value_or(Norm{}), first, mlp_in, mlp_out, activation, chosen,
                              normalised, choice_bias.value_or(Vector{}), groups, chosen_groups, scale,
                              expert_scales.value_or(Vector{})});
           })
      .def("linear_per_head",
           [](Program& program, Rows output, Rows input, std::vector<const Matrix*> matrices) {
             program.linear_per_head({output, input, matrices});
           })
      .def("position_scales", &Program::position_scales)
      .def("scale",
           [](Program& program, Rows output, Rows input, Vector factor, std::optional<Rows> residual) {
             program.scale(output, input, factor, residual.value_or(Rows{}));
           })
      .def("multiply", &Program::multiply)
      .def("norm_columns", &Program::norm_columns)
      .def("columns", &Program::columns)
      .def("unselect", &Program::unselect)
      .def("fold", [](Program& program, Rows output, Rows input,
                      std::optional<Rows> residual) { program.fold(output, input, residual.value_or(Rows{})); })
      .def(
          "recur",
          [](Program& program, Rows output, const StateCache& cache, Index layer, Rows input, Index key_heads,
             Index key_dim, Vector conv_weights, std::optional<Vector> conv_bias, Vector log_decay_rates,
             Vector step_bias, std::optional<Vector> skip, std::optional<Vector> norm, float epsilon) {
            program.recur({output, input, &cache, layer, key_heads, key_dim, conv_weights, conv_bias.value_or(Vector{}),
                           log_decay_rates, step_bias, skip.value_or(Vector{}), norm.value_or(Vector{}), epsilon});
          },
          nb::keep_alive<1, 3>())
      .def("group_norm", &Program::group_norm)
      .def("gate", &Program::gate)
      .def("cap", &Program::cap)
      .def("select", &Program::select)
      .def("call", &Program::call)
      .def("run", run_program, nb::arg(), nb::arg(), nb::arg(), nb::arg("rope_offsets") = nb::tuple());
}
