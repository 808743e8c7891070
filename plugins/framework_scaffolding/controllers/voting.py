"""Majority vote."""

from framework import InferRequest, RequestConfig
from framework_scaffolding.controller import Plain, Process
from framework_scaffolding.controllers.scoring import Scoring, warn_if_greedy
from framework_scaffolding.controllers.tally import Ballot, Voting
from framework_scaffolding.nesting import Nested
from framework_scaffolding.tasks import Output, as_output


class MajorityVote(Voting, Scoring):
    """Returns the first sample with the commonest answer. Given a way to score, each vote weighs its score."""

    name = "majority-vote"
    sampler: Nested = Plain()

    def process(self, request: InferRequest, config: RequestConfig) -> Process[Output]:
        warn_if_greedy(self.name, config)
        return (yield from self._vote(lambda: self._ballot(request, config)))

    def _ballot(self, request: InferRequest, config: RequestConfig) -> Process[Ballot]:
        weighed = self._method() is not None
        output = as_output((yield self.sampler(request, self._sampling(config) if weighed else config)))
        answer = self.answer_of(output.text)
        if answer is None or not weighed:
            return Ballot(output, answer)
        return Ballot(output, answer, (yield from self._rate(request, config, output)))
