"""Every check, in the order they run."""

from framework.testing.check import Check
from framework.testing.checks import answers, batches, cancelling, logprobs, penalties, sampling, seeds, stops, streams

CHECKS = {
    each.name: each
    for module in (answers, logprobs, sampling, seeds, penalties, stops, streams, batches, cancelling)
    for each in vars(module).values()
    if isinstance(each, Check)
}
