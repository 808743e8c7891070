#include "program.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "adapter.h"
#include "cpu.h"
#include "exact_math.h"
#include "matrix.h"

namespace infer {
namespace {

void add_to(Rows rows, Index row, const float* addend) {
  std::transform(rows[row], rows[row] + rows.width, addend, rows[row], std::plus());
}

void require_residual(Rows output, Rows residual) {
  require(!residual.data || (residual.width == output.width && residual.capacity >= output.capacity),
          "a residual does not fit its output");
}

}  // namespace

void Program::add(Rows output, std::function<void(const ForwardBatch&, Index)> operation) {
  operations.push_back([output, operation = std::move(operation)](const ForwardBatch& batch) {
    const Index rows = output.selected ? batch.selected.size() : batch.rows.size();
    require(rows <= output.capacity, "a step has more rows than its buffers");
    if (rows > 0) operation(batch, rows);
  });
}

void Program::run(const ForwardBatch& batch) {
  const StandardFloats floats;
  for (const auto& operation : operations) operation(batch);
}

void Program::embed(Rows output, const Matrix& tokens, const Matrix* positions, std::optional<Index> first_token,
                    float scale, std::optional<Index> stand_in) {
  require(!output.selected && tokens.inputs == output.width && (!positions || positions->inputs == output.width),
          "an embedding does not fit its output");
  require(!tokens.pieces && !(positions && positions->pieces), "an embedding must have one format");
  add(output, [=, this, &tokens](const ForwardBatch& batch, Index rows) {
    for (const Chunk& chunk : batch.chunks) {
      for (const Embedded& each : chunk.embedded)
        require(stand_in || (each.width > 0 && each.width % output.width == 0), "an embedding has another width");
    }
    for (const ForwardBatch::Row& row : batch.rows) {
      require(0 <= row.token && (first_token || row.token < tokens.outputs || row.chunk->vector_at(row.position)),
              "a token has no embedding");
      require(0 <= row.position && (!positions || row.position < positions->outputs), "a position has no embedding");
    }
    runtime.pool.for_each(rows, [&](Index row, int) {
      std::fill_n(output[row], output.width, 0.0f);
      const float* vector = batch.rows[row].chunk->vector_at(batch.rows[row].position);
      const Index token = (vector && stand_in ? *stand_in : batch.rows[row].token) - first_token.value_or(0);
      if (vector && !stand_in) {
        if (first_token.value_or(0) == 0) std::copy_n(vector, output.width, output[row]);
      } else if (0 <= token && token < tokens.outputs) {
        add_matrix_row(runtime.isa, tokens, token, output[row]);
        for (Index at = 0; at < output.width; at++) output[row][at] *= scale;
      }
      if (positions) add_matrix_row(runtime.isa, *positions, batch.rows[row].position, output[row]);
    });
  });
}

void Program::angles(Rows output, const std::vector<float>& frequencies, float scale, const std::vector<Index>& axes) {
  const Index half = frequencies.size();
  require(!output.selected && output.width == 2 * half, "the frequencies do not fit their output");
  require(axes.empty() || Index(axes.size()) == half, "each frequency needs an axis");
  for (Index axis : axes) require(0 <= axis && axis < kRopeAxes, "an axis does not exist");
  add(output, [=, this](const ForwardBatch& batch, Index rows) {
    runtime.pool.for_each(rows, [&](Index row, int) {
      const bool is_moved = !axes.empty() && !batch.rope_offsets.empty();
      for (Index at = 0; at < half; at++) {
        const Index offset = is_moved ? batch.rope_offsets[row * kRopeAxes + axes[at]] : 0;
        // The angle is rounded to float, as it was when the model was trained.
        const Rotation rotation = exact_rotation(float(batch.rows[row].position + offset) * frequencies[at]);
        output[row][at] = float(rotation.cosine) * scale;
        output[row][half + at] = float(rotation.sine) * scale;
      }
    });
  });
}

void Program::linear(Rows output, Rows input, const Matrix& matrix, const Norm& norm, Activation activation,
                     Rows residual) {
  require(input.width == matrix.inputs && output.width == matrix.outputs && input.capacity >= output.capacity,
          "a matrix does not fit its input and output");
  require_residual(output, residual);
  const Isa& isa = runtime.isa;
  const Index most_rows = reserve_band(runtime, matrix);

  std::vector<Staged> staged(runtime.pool.size());
  add(output, [=, this, &isa, &matrix](const ForwardBatch& batch, Index rows) mutable {
    const Index band_rows = band_height(runtime, rows, most_rows, matrix.panels);
    std::vector<std::vector<AdaptedRows>> adapted;  // for each band
    if (const auto& groups = output.selected ? batch.selected_groups : batch.groups; !groups.empty()) {
      const LoraShrink shrink(runtime, groups, matrix, input, norm);
      for (Index first = 0; first < rows; first += band_rows)
        adapted.push_back(shrink.within(first, first + band_rows));
    }
    runtime.begin_reading(matrix);
    std::fill(staged.begin(), staged.end(), Staged{});
    const Index bands = ceil_div(rows, band_rows), panels = panels_per_task(runtime, matrix, bands);
    const Index strips = matrix.panels / panels;
    runtime.pool.for_each(bands * strips, [&](Index item, int thread) {
      const Index first = item / strips * band_rows;
      const Band band = {runtime.scratch(thread), std::min(band_rows, rows - first), &matrix};
      // Each thread fills its own copy of the band, which costs less than waiting for a shared one.
      if (std::exchange(staged[thread].first_row, first) != first) {
        prefetch(matrix.data + item % strips * panels * matrix.panel_bytes, kWeightsAhead);
        isa.fill_band(band, input[first], input.stride, input.width, norm);
      }
      const float* addend = residual.data ? residual[first] : nullptr;
      MatmulTask task = {&matrix, item % strips * panels, panels,       band, activation,
                         addend,  output[first],          output.stride};
      if (!adapted.empty()) {
        task.adapted = adapted[item / strips].data(), task.adapters = adapted[item / strips].size();
        task.first_row = first;
      }
      isa.matmul(task);
    });
  });
}

void Program::normalise(Rows output, Rows input, const Norm& norm, Rows residual) {
  require(input.width == output.width && input.capacity >= output.capacity && norm.width == input.width,
          "a norm does not fit its input and output");
  require_residual(output, residual);
  add(output, [=, this](const ForwardBatch&, Index rows) {
    runtime.pool.for_each(rows, [&](Index row, int) {
      runtime.isa.normalise(input[row], input.width, norm, output[row]);
      if (residual.data) add_to(output, row, residual[row]);
    });
  });
}

template <class Operation>
void Program::add_cached(Rows output, const Operation& operation) {
  operation.check();
  // A group's layers share their block tables, so those are checked once a step.
  if (const auto* cache = operation.cache; checked_groups.insert(cache).second) {
    add(output, [cache](const ForwardBatch& batch, Index) { cache->require_blocks(batch); });
  }
  add(output, [=, this](const ForwardBatch& batch, Index) { operation.run(runtime, batch); });
}

void Program::write_kv(const KvWrite& write) { add_cached(write.qkv, write); }
void Program::write_latent(const LatentWrite& write) { add_cached(write.output, write); }
void Program::attend(const Attention& attention) { add_cached(attention.output, attention); }
void Program::short_conv(const ShortConv& conv) { add_cached(conv.output, conv); }
void Program::recur(const Recurrence& recurrence) { add_cached(recurrence.output, recurrence); }

void Program::group_norm(Rows output, Rows input, Vector weight, Index size, float epsilon) {
  require(input.width == output.width && input.capacity >= output.capacity && size > 0 && weight.size > 0 &&
              weight.size % size == 0 && input.width % size == 0,
          "a group norm does not fit its input and output");
  add(output, [=, this](const ForwardBatch&, Index rows) {
    runtime.pool.for_each(rows, [&](Index row, int) {
      for (Index at = 0; at < input.width; at += size) {
        const Norm norm = {weight.data + at % weight.size, nullptr, epsilon, false, size};
        runtime.isa.normalise(input[row] + at, size, norm, output[row] + at);
      }
    });
  });
}

void Program::gate(Rows output, Rows input, Rows gates) {
  require(input.width == output.width && (gates.width == 1 || gates.width == input.width) &&
              std::min(input.capacity, gates.capacity) >= output.capacity,
          "gates do not fit their input and output");
  add(output, [=, this](const ForwardBatch&, Index rows) {
    runtime.pool.for_each(rows, [&](Index row, int) {
      runtime.isa.gate(input[row], gates[row], input.width, gates.width == 1, output[row]);
    });
  });
}

void Program::experts(const Experts& experts) {
  experts.check();
  add(experts.output, [=, this](const ForwardBatch&, Index rows) { experts.run(runtime, rows); });
}

void Program::linear_per_head(const HeadMatmul& matmul) {
  matmul.check();
  // With a LoRA delta, each head runs as a plain matmul. Other rows get the same bits either way.
  const auto by_head = std::make_shared<Program>(runtime);
  const Rows output = matmul.output;
  const Rows in = runtime.rows(output.capacity, matmul.matrices[0]->inputs, output.selected),
             out = runtime.rows(output.capacity, matmul.matrices[0]->outputs, output.selected);
  for (Index head = 0; head < Index(matmul.matrices.size()); head++) {
    by_head->columns(in, matmul.input, {{head * in.width, (head + 1) * in.width}});
    by_head->linear(out, in, *matmul.matrices[head], {}, Activation::none, {});
    by_head->add(output, [=](const ForwardBatch&, Index rows) {
      for (Index row = 0; row < rows; row++) std::copy_n(out[row], out.width, output[row] + head * out.width);
    });
  }
  add(output, [=, this](const ForwardBatch& batch, Index rows) {
    const auto has_delta = [&](const ForwardBatch::Group& group) { return group.adapter->find(*matmul.matrices[0]); };
    if (std::any_of(batch.groups.begin(), batch.groups.end(), has_delta)) return by_head->run(batch);
    matmul.run(runtime, rows);
  });
}

void Program::fold(Rows output, Rows input, Rows residual) {
  require(input.width % output.width == 0 && input.capacity >= output.capacity, "a fold does not fit its output");
  require_residual(output, residual);
  add(output, [=, this](const ForwardBatch&, Index rows) {
    runtime.pool.for_each(rows, [&](Index row, int) {
      std::copy_n(input[row], output.width, output[row]);
      for (Index at = output.width; at < input.width; at += output.width) add_to(output, row, input[row] + at);
      if (residual.data) add_to(output, row, residual[row]);
    });
  });
}

void Program::cap(Rows output, Rows input, float limit) {
  require(input.width == output.width && input.capacity >= output.capacity, "a cap does not fit its output");
  add(output, [=, this](const ForwardBatch&, Index rows) {
    runtime.pool.for_each(rows, [&](Index row, int) { runtime.isa.cap(input[row], input.width, limit, output[row]); });
  });
}

void Program::select(Rows output, Rows input) {
  require(output.selected && output.width == input.width, "a selection does not fit its output");
  add(output, [=](const ForwardBatch& batch, Index rows) {
    for (Index row = 0; row < rows; row++) {
      require(0 <= batch.selected[row] && batch.selected[row] < input.capacity, "a selected row does not exist");
      std::copy_n(input[batch.selected[row]], input.width, output[row]);
    }
  });
}

void Program::call(Rows output, std::function<void(Index)> write) {
  add(output, [write = std::move(write)](const ForwardBatch&, Index rows) { write(rows); });
}

}  // namespace infer
