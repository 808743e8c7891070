#include "experts.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "matrix.h"

namespace infer {
namespace {

// One row's use of one expert.
struct Visit {
  Index expert;
  float weight;
  Index place = -1;  // among the gathered rows; none if the expert is not held here
};

// The best of those whose weight is not negative. The lower number wins a tie.
Index best_left(const float* merits, const float* weights, Index count) {
  Index best = -1;
  for (Index at = 0; at < count; at++) {
    if (!(weights[at] < 0) && (best < 0 || merits[at] > merits[best])) best = at;
  }
  return best;
}

// Makes the weights negative in all but the chosen groups.
void drop_groups(const Experts& op, const float* merits, float* weights, float* scratch) {
  const Index size = op.scores.width / op.groups;
  float *sums = scratch, *left = scratch + op.groups;
  for (Index group = 0; group < op.groups; group++) {
    float best = merits[group * size], second = -std::numeric_limits<float>::infinity();
    for (Index at = group * size + 1; at < (group + 1) * size; at++) {
      second = std::max(second, std::min(best, merits[at])), best = std::max(best, merits[at]);
    }
    sums[group] = best + second, left[group] = 0;
  }
  for (Index taken = 0; taken < op.chosen_groups; taken++) left[best_left(sums, left, op.groups)] = -1;
  for (Index group = 0; group < op.groups; group++) {
    if (left[group] == 0) std::fill_n(weights + group * size, size, -1.0f);
  }
}

// `scratch` has room for three rows of scores. Under a softmax, a NaN among the scores makes every weight NaN.
void route(const Experts& op, const Isa& isa, const float* scores, float* scratch, Visit* visits) {
  const Index count = op.scores.width;
  float *weights = scratch, *biased = scratch + row_stride(count);
  const float* merits = scores;
  double total = 1;
  if (op.choice_bias.data) {
    std::fill_n(weights, count, 1.0f);
    isa.gate(weights, scores, count, false, weights);
    std::transform(weights, weights + count, op.choice_bias.data, biased, std::plus());
    merits = biased;
  } else {
    total = isa.exponentiate(scores, count, isa.maximum(scores, count), 1, weights);
  }
  if (op.chosen_groups < op.groups) drop_groups(op, merits, weights, biased + row_stride(count));
  for (Index taken = 0; taken < op.chosen; taken++) {
    const Index best = best_left(merits, weights, count);
    visits[taken] = {best, std::exchange(weights[best], -1.0f)};
  }
  if (op.normalised) {
    total = op.choice_bias.data ? 1e-20 : 0;
    for (Index taken = 0; taken < op.chosen; taken++) total += visits[taken].weight;
  }
  for (Visit* visit = visits; visit < visits + op.chosen; visit++) {
    visit->weight = float(visit->weight / total) * op.scale;
    if (op.expert_scales.data) visit->weight *= op.expert_scales.data[visit->expert];
  }
}

// Each expert's rows, from `starts[expert]` up to the next start, times its matrix. All share one round of the threads.
void multiply(Runtime& runtime, const std::vector<const Matrix*>& matrices, const std::vector<Index>& starts,
              Rows input, Activation activation, Rows output) {
  struct Job {
    const Matrix* matrix;
    Index first, rows;
  };
  const Matrix& any = *matrices[0];
  std::vector<Job> jobs;
  for (size_t expert = 0; expert < matrices.size(); expert++) {
    const Index begin = starts[expert], end = starts[expert + 1];
    if (begin == end) continue;
    const Index most_rows = reserve_band(runtime, *matrices[expert]);
    const Index height = band_height(runtime, end - begin, most_rows, any.panels * matrices.size());
    for (Index first = begin; first < end; first += height) {
      jobs.push_back({matrices[expert], first, std::min(height, end - first)});
    }
  }
  const Index panels = panels_per_task(runtime, any, jobs.size()), strips = any.panels / panels;
  std::vector<Staged> staged(runtime.pool.size());
  runtime.pool.for_each(jobs.size() * strips, [&](Index item, int thread) {
    const Job& job = jobs[item / strips];
    const Band band = {runtime.scratch(thread), job.rows, job.matrix};
    if (std::exchange(staged[thread].first_row, job.first) != job.first) {
      runtime.isa.fill_band(band, input[job.first], input.stride, input.width, {});
    }
    runtime.isa.matmul(
        {job.matrix, item % strips * panels, panels, band, activation, nullptr, output[job.first], output.stride});
  });
}

}  // namespace

void Experts::check() const {
  require(!mlp_in.empty() && mlp_in.size() == mlp_out.size() && 0 <= first &&
              first + Index(mlp_in.size()) <= scores.width && 0 < chosen && chosen <= scores.width,
          "the experts do not fit their scores");
  require(0 < chosen_groups && chosen_groups <= groups && scores.width % groups == 0 &&
              (chosen_groups == groups || 2 * groups <= scores.width) &&
              chosen <= scores.width / groups * chosen_groups &&
              (!choice_bias.data || choice_bias.size == scores.width) &&
              (!expert_scales.data || expert_scales.size == scores.width),
          "the routing does not fit its experts");
  require(output.width == chosen * input.width && std::min(input.capacity, scores.capacity) >= output.capacity,
          "the experts do not fit their input and output");
  for (size_t expert = 0; expert < mlp_in.size(); expert++) {
    const Matrix &in = *mlp_in[expert], &out = *mlp_out[expert];
    require(in.inputs == input.width && in.outputs == mlp_in[0]->outputs && in.gated == mlp_in[0]->gated &&
                out.inputs == in.outputs && out.outputs == input.width && !out.gated,
            "the experts must have one shape");
  }
}

void Experts::run(Runtime& runtime, Index rows) const {
  std::vector<Visit> visits(rows * chosen);
  runtime.reserve_scratch(3 * row_stride(scores.width));
  runtime.pool.for_each(rows, [&](Index row, int thread) {
    route(*this, runtime.isa, scores[row], runtime.scratch(thread), &visits[row * chosen]);
  });

  if (runtime.logs_routes) {
    auto& taken = runtime.routes.emplace_back(rows);
    for (Index at = 0; at < rows * chosen; at++) taken[at / chosen].push_back(visits[at].expert);
  }

  const Index held = mlp_in.size();
  const auto is_held = [&](const Visit& visit) { return first <= visit.expert && visit.expert < first + held; };
  std::vector<Index> starts(held + 1);
  for (Visit& visit : visits) {
    if (is_held(visit)) visit.place = starts[visit.expert - first + 1]++;
  }
  for (Index expert = 0; expert < held; expert++) starts[expert + 1] += starts[expert];
  for (Visit& visit : visits) {
    if (is_held(visit)) visit.place += starts[visit.expert - first];
  }

  const Index count = starts[held], width = input.width, inner_width = mlp_in[0]->outputs;
  float* const room = runtime.shared_scratch(count * (row_stride(width) + row_stride(inner_width)));
  const Rows gathered = {room, width, row_stride(width), count};
  const Rows inner = {gathered[count], inner_width, row_stride(inner_width), count};
  runtime.pool.for_each(visits.size(), [&](Index index, int) {
    if (const Index place = visits[index].place; place >= 0) {
      copy_normed(runtime.isa, input[index / chosen], width, norm, gathered[place]);
    }
  });
  multiply(runtime, mlp_in, starts, gathered, activation, inner);
  multiply(runtime, mlp_out, starts, inner, Activation::none, gathered);
  runtime.pool.for_each(visits.size(), [&](Index index, int) {
    const Visit& visit = visits[index];
    float* const to = output[index / chosen] + index % chosen * width;
    if (visit.place < 0) return void(std::fill_n(to, width, 0.0f));
    std::transform(gathered[visit.place], gathered[visit.place] + width, to, [&](float x) { return x * visit.weight; });
  });
}

void HeadMatmul::check() const {
  const Index heads = matrices.size();
  require(heads > 0 && input.capacity >= output.capacity, "the heads do not fit their input and output");
  for (const Matrix* matrix : matrices) {
    require(matrix->inputs * heads == input.width && matrix->outputs * heads == output.width && !matrix->gated,
            "a head's matrix does not fit its input and output");
  }
}

// Heads are copied apart, since a matmul reads and writes the padding after its rows.
void HeadMatmul::run(Runtime& runtime, Index rows) const {
  const Index heads = matrices.size(), count = heads * rows, inputs = input.width / heads,
              outputs = output.width / heads;
  float* const room = runtime.shared_scratch(count * (row_stride(inputs) + row_stride(outputs)));
  const Rows gathered = {room, inputs, row_stride(inputs), count};
  const Rows results = {gathered[count], outputs, row_stride(outputs), count};
  std::vector<Index> starts;
  for (Index head = 0; head <= heads; head++) starts.push_back(head * rows);
  runtime.pool.for_each(rows, [&](Index row, int) {
    for (Index head = 0; head < heads; head++)
      std::copy_n(input[row] + head * inputs, inputs, gathered[head * rows + row]);
  });
  multiply(runtime, matrices, starts, gathered, Activation::none, results);
  runtime.pool.for_each(rows, [&](Index row, int) {
    for (Index head = 0; head < heads; head++)
      std::copy_n(results[head * rows + row], outputs, output[row] + head * outputs);
  });
}

}  // namespace infer
