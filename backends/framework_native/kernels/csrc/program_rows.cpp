// The program's operations that scale, norm or move the columns of each row.
#include <algorithm>

#include "exact_math.h"
#include "program.h"

namespace infer {

void Program::add_embedded(Rows rows, Index level) {
  require(level >= 0, "a level does not exist");
  add(rows, [=](const ForwardBatch& batch, Index height) {
    for (Index row = 0; row < height; row++) {
      const auto [chunk, token, position] = batch.rows.at(rows.selected ? batch.selected[row] : row);
      if (const Embedded* own = chunk->embedded_at(position)) {
        require((level + 1) * rows.width <= own->width, "an embedding lacks a level");
        const float* addend = chunk->vector_at(position) + level * rows.width;
        std::transform(rows[row], rows[row] + rows.width, addend, rows[row], std::plus());
      }
    }
  });
}

void Program::position_scales(Rows output, float beta, Index period) {
  require(!output.selected && output.width == 1 && period > 0, "the positions' scales do not fit their output");
  add(output, [=](const ForwardBatch& batch, Index rows) {
    for (Index row = 0; row < rows; row++) {
      *output[row] = float(1 + beta * exact_log(1 + batch.rows[row].position / period));
    }
  });
}

void Program::scale(Rows output, Rows input, Vector factor, Rows residual) {
  require(input.width == output.width && input.capacity >= output.capacity && factor.size == 1 &&
              (!residual.data || (residual.width == output.width && residual.capacity >= output.capacity)),
          "a scale does not fit its input and output");
  add(output, [=, this](const ForwardBatch&, Index rows) {
    runtime.pool.for_each(rows, [&](Index row, int) {
      runtime.isa.scale(input[row], input.width, *factor.data, output[row]);
      if (residual.data)
        std::transform(output[row], output[row] + output.width, residual[row], output[row], std::plus());
    });
  });
}

void Program::multiply(Rows output, Rows input, Rows factors, Index first) {
  const bool one_factor = factors.width == 1;
  require(input.width == output.width && std::min(input.capacity, factors.capacity) >= output.capacity && first >= 0 &&
              first + (one_factor ? 1 : input.width) <= factors.width,
          "factors do not fit their input and output");
  add(output, [=, this](const ForwardBatch&, Index rows) {
    runtime.pool.for_each(rows, [&](Index row, int) {
      if (one_factor) return runtime.isa.scale(input[row], input.width, *factors[row], output[row]);
      runtime.isa.multiply_each(input[row], factors[row] + first, input.width, output[row]);
    });
  });
}

void Program::norm_columns(Rows rows, const Norm& norm, Index first, Index count) {
  require(first >= 0 && count > 0 && first + count * norm.width <= rows.width, "a norm does not fit its columns");
  add(rows, [=, this](const ForwardBatch&, Index height) {
    runtime.pool.for_each(height, [&](Index row, int) {
      for (Index at = first; at < first + count * norm.width; at += norm.width) {
        runtime.isa.normalise(rows[row] + at, norm.width, norm, rows[row] + at);
      }
    });
  });
}

void Program::columns(Rows output, Rows input, const std::vector<std::pair<Index, Index>>& ranges) {
  Index width = 0;
  for (const auto& [first, last] : ranges) {
    require(0 <= first && first <= last && last <= input.width, "a column does not exist");
    width += last - first;
  }
  require(width == output.width && input.capacity >= output.capacity, "columns do not fit their output");
  add(output, [=, this](const ForwardBatch&, Index rows) {
    runtime.pool.for_each(rows, [&](Index row, int) {
      float* to = output[row];
      for (const auto& [first, last] : ranges) to = std::copy(input[row] + first, input[row] + last, to);
    });
  });
}

void Program::unselect(Rows output, Rows input) {
  require(input.selected && !output.selected && output.width == input.width, "a selection does not fit its output");
  add(output, [=, this](const ForwardBatch& batch, Index rows) {
    require(Index(batch.selected.size()) <= input.capacity, "a step has more rows than its buffers");
    runtime.pool.for_each(rows, [&](Index row, int) { std::fill_n(output[row], output.width, 0.0f); });
    for (size_t row = 0; row < batch.selected.size(); row++) {
      require(0 <= batch.selected[row] && batch.selected[row] < rows, "a selected row does not exist");
      std::copy_n(input[row], input.width, output[batch.selected[row]]);
    }
  });
}

}  // namespace infer
