"""The scheduler and pool, against a pretend KV cache that records which tokens each slot was computed from."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from framework_native.scheduling.block_pool import BlockPool
from framework_native.scheduling.scheduler import Scheduler
from framework_native.scheduling.sequence import TokenSequence


class Simulation:
    """A sequence's owner is (its final length, how many choices it forks into)."""

    def __init__(self, blocks=100, block_size=4, max_seqs=100, max_tokens=100, caching=True):
        self.pool = BlockPool(blocks)
        self.scheduler = Scheduler(self.pool, block_size, max_seqs, max_tokens, caching)
        self.block_size, self.max_seqs, self.max_tokens = block_size, max_seqs, max_tokens
        self.cache = {}
        self.rows_run = 0

    def live(self):
        return [*self.scheduler.running, *self.scheduler.waiting]

    def add(self, tokens, output=1, n=1):
        capacity = self.pool.total * self.block_size
        sequence = TokenSequence((min(len(tokens) + output, capacity + 1), n), tokens[:capacity])
        sequence.wanted_from = len(sequence.tokens) - 1
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        oldest = self.live()[:1]
        step = self.scheduler.schedule()
        assert (step.sequences[:1] if step else []) == oldest, "the oldest sequence must always advance"
        if step:
            self.run(step)
            self.scheduler.commit(step)
            for sequence, _ in step.read:
                self.write_token(sequence)
        self.audit()

    def run(self, step):
        plan, size = step.plan, self.block_size
        rows = [
            (s, c, c.first_position + i)
            for s, c in zip(step.sequences, plan.chunks, strict=True)
            for i in range(len(c.tokens))
        ]
        assert len(rows) <= self.max_tokens and len(plan.chunks) <= self.max_seqs
        assert [(rows[row][0], rows[row][2]) for row in plan.logit_rows] == step.read
        assert all(position == len(sequence.tokens) - 1 for sequence, position in step.read)
        assert [token for chunk in plan.chunks for token in chunk.tokens] == [s.tokens[at] for s, _, at in rows]
        for source, target in plan.copies:
            self.cache.update({(target, offset): self.cache.get((source, offset)) for offset in range(size)})
        for sequence, chunk, at in rows:
            self.cache[chunk.blocks[at // size], at % size] = sequence.tokens[: at + 1]
        for sequence, chunk in zip(step.sequences, plan.chunks, strict=True):
            for at in range(chunk.first_position + len(chunk.tokens)):
                assert self.cache[chunk.blocks[at // size], at % size] == sequence.tokens[: at + 1]
        self.rows_run += len(rows)

    def write_token(self, sequence):
        length, n = sequence.owner
        sequence.owner = (length, 1)
        for choice, each in enumerate([sequence, *(self.scheduler.fork(sequence, (length, 1)) for _ in range(n - 1))]):
            each.tokens.append((choice + sum(each.tokens)) % 3)
            if len(each.tokens) >= length:
                self.scheduler.remove(each)

    def audit(self):
        pool = self.pool
        held = Counter(block for sequence in self.scheduler.running for block in sequence.blocks)
        assert held == pool._references
        assert not any(sequence.blocks for sequence in self.scheduler.waiting)
        assert sorted([*held, *pool._blank, *pool._evictable]) == list(range(pool.touched))
        assert pool.touched <= pool.total

    def finish(self):
        for _ in range(20_000):
            if not self.live():
                return
            self.step()
        raise AssertionError("some sequence starved")


ARRIVAL = st.tuples(
    st.just("add"), st.lists(st.integers(0, 1), min_size=1, max_size=20), st.integers(1, 12), st.integers(1, 4)
)
EVENT = ARRIVAL | st.just(("step",)) | st.tuples(st.sampled_from(["step", "cancel", "flush"]), st.integers(0, 50))
SETTINGS = st.tuples(st.integers(1, 12), st.integers(1, 5), st.integers(1, 6), st.integers(1, 24), st.booleans())


@given(SETTINGS, st.lists(EVENT, min_size=8, max_size=60))
def test_random_arrivals_and_cancels_read_the_right_cache_and_neither_leak_nor_starve(settings, events):
    simulation = Simulation(*settings)
    for kind, *arguments in events:
        if kind == "add":
            simulation.add(*arguments)
        elif kind == "flush":
            simulation.pool.forget_all()
        elif kind == "cancel" and (live := simulation.live()):
            simulation.scheduler.remove(live[arguments[0] % len(live)])
        simulation.step() if kind == "step" else simulation.audit()
    simulation.finish()
    assert simulation.pool.used == 0


def test_requests_that_arrive_together_compute_their_prefix_once():
    for budget in (5, 100):
        simulation = Simulation(max_tokens=budget)
        sequences = [simulation.add([7] * 16 + [index]) for index in range(5)]
        simulation.finish()
        assert simulation.rows_run == 16 + 5
        assert [sequence.cached_tokens for sequence in sequences] == [0, 16, 16, 16, 16]


def test_choices_share_their_prompt_even_without_the_prefix_cache():
    simulation = Simulation(caching=False)
    simulation.add([7] * 18, output=3, n=5)
    simulation.step()
    simulation.step()
    assert (simulation.rows_run, simulation.pool.used) == (18 + 5, 4 + 5)


def test_blank_blocks_are_used_first_then_new_ones_then_the_least_recently_cached():
    pool = BlockPool(4)
    first, second, blank = (pool.allocate() for _ in range(3))
    pool.remember(b"first", first)
    pool.remember(b"second", second)
    pool.release([first, second, blank])
    assert [pool.allocate() for _ in range(3)] == [blank, 3, second]
    assert (pool.find(b"first"), pool.find(b"second")) == (first, None)
