"""Best-of-N."""

from pydantic import Field

from framework import InferRequest, RequestConfig
from framework_scaffolding.controller import Plain, Process
from framework_scaffolding.controllers.scoring import MAX_SAMPLES, Scoring, reportable, warn_if_greedy
from framework_scaffolding.nesting import Nested
from framework_scaffolding.tasks import Output, as_output


class BestOfN(Scoring):
    """Rates each of `n` samples as soon as it is written, and returns the first of the best."""

    name = "best-of-n"
    n: int = Field(default=4, ge=1, le=MAX_SAMPLES)
    sampler: Nested = Plain()

    def process(self, request: InferRequest, config: RequestConfig) -> Process[Output]:
        warn_if_greedy(self.name, config)
        rated: list[tuple[Output, float]] = yield [self._rated_sample(request, config) for _ in range(self.n)]
        best = max(range(self.n), key=lambda index: rated[index][1])
        return rated[best][0].with_details(sample=best, scores=[reportable(score) for _, score in rated])

    def _rated_sample(self, request: InferRequest, config: RequestConfig) -> Process[tuple[Output, float]]:
        output = as_output((yield self.sampler(request, self._sampling(config))))
        return output, (yield from self._rate(request, config, output))
