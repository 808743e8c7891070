#include "experts.h"

#include <algorithm>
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

// The lower number wins a tie. A NaN among the scores makes every weight NaN.
void route(const Experts& op, const Isa& isa, const float* scores, float* scratch, Visit* visits) {
  const Index count = op.scores.width;
  double total = isa.exponentiate(scores, count, isa.maximum(scores, count), 1, scratch);
  for (Index taken = 0; taken < op.chosen; taken++) {
    Index best = -1;
    for (Index expert = 0; expert < count; expert++) {
      if (!(scratch[expert] < 0) && (best < 0 || scores[expert] > scores[best])) best = expert;
    }
    visits[taken] = {best, std::exchange(scratch[best], -1.0f)};
  }
  if (op.normalised) {
    total = 0;
    for (Index taken = 0; taken < op.chosen; taken++) total += visits[taken].weight;
  }
  for (Index taken = 0; taken < op.chosen; taken++) visits[taken].weight = float(visits[taken].weight / total);
}

// Each expert's rows, from `starts[expert]` up to the next start, times its matrix. All share one round of the threads.
void multiply(Runtime& runtime, const std::vector<const Matrix*>& matrices, const std::vector<Index>& starts,
              Rows input, Activation activation, Rows output) {
  struct Job {
    const Matrix* matrix;
    Index first, rows;
  };
  const Matrix& any = *matrices[0];
  const Index most_rows = reserve_band(runtime, any);
  std::vector<Job> jobs;
  for (size_t expert = 0; expert < matrices.size(); expert++) {
    const Index begin = starts[expert], end = starts[expert + 1];
    if (begin == end) continue;
    const Index height = band_height(runtime.isa, end - begin, most_rows);
    for (Index first = begin; first < end; first += height) {
      jobs.push_back({matrices[expert], first, std::min(height, end - first)});
    }
  }
  const Index panels = panels_per_task(runtime, any, jobs.size()), strips = any.panels / panels;
  std::vector<Staged> staged(runtime.pool.size());
  runtime.pool.for_each(jobs.size() * strips, [&](Index item, int thread) {
    const Job& job = jobs[item / strips];
    const Band band = {runtime.scratch(thread), job.rows, any.padded_inputs, runtime.precision};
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
  runtime.reserve_scratch(row_stride(scores.width));
  runtime.pool.for_each(rows, [&](Index row, int thread) {
    route(*this, runtime.isa, scores[row], runtime.scratch(thread), &visits[row * chosen]);
  });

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

}  // namespace infer
