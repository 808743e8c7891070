"""The scheduler and its cache groups, against a pretend buffer that records which tokens each block came from."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from framework_native.scheduling.block_pool import BlockPool
from framework_native.scheduling.cache_layout import NO_BLOCK, CacheLayout, Paged, State
from framework_native.scheduling.scheduler import Scheduler
from framework_native.scheduling.sequence import TokenSequence, root_hash

FULL = Paged(1, 16)
MODELS = {
    "full": [FULL],
    "windowed": [Paged(1, 16, 5)],
    "mixed": [FULL] * 2 + [Paged(1, 16, 6)] * 5,
    "small state": [FULL] * 3 + [State(16)],
    "large state": [FULL, State(1000)],
    "all kinds": [FULL, Paged(2, 16, 1), Paged(1, 16, 9), State(100), State(300)],
    "only state": [State(8)],
}


def layout_of(model, blocks, block_size):
    return CacheLayout.of([MODELS[model]], block_size, 4).with_blocks(blocks)


class Buffer:
    """A write spoils every other block that it overlaps, as it would in memory."""

    def __init__(self, layout):
        self.layout, self.blocks, self.owners = layout, {}, {}

    def write(self, group, block):
        units = range(block, block + self.layout.groups[group].units)
        assert units.start >= 0 and units.stop <= self.layout.total_units
        for unit in units:
            if self.owners.get(unit) != (group, block):
                self.blocks.pop(self.owners.get(unit), None)
                self.owners[unit] = group, block
        return self.blocks.setdefault((group, block), {})

    def run(self, plan, texts):
        for group, source, target in plan.copies:
            content = dict(self.blocks[group, source])
            self.write(group, target).update(content)
        for group, (spec, *_) in enumerate(self.layout.groups):
            chunks = [
                (c.first_position, len(c.tokens), c.tables[group], t) for c, t in zip(plan.chunks, texts, strict=True)
            ]
            self.attend(group, spec.window, chunks) if isinstance(spec, Paged) else self.scan(group, chunks)

    def attend(self, group, window, chunks):
        size = self.layout.block_size
        for start, count, table, (root, tokens) in chunks:
            for at in range(start, start + count):
                self.write(group, table[at // size])[at % size] = root, tokens[: at + 1]
        for start, count, table, (root, tokens) in chunks:
            for at in range(max(0, start + 1 - window) if window else 0, start + count):
                assert self.blocks[group, table[at // size]][at % size] == (root, tokens[: at + 1])

    def scan(self, group, chunks):
        reads = Counter(table[0] for _, _, table, _ in chunks)
        written = [block for _, _, table, _ in chunks for block in table[1:] if block != NO_BLOCK]
        assert len(written) == len(set(written))
        for start, count, table, (root, tokens) in chunks:
            assert len(table) == count + 1 and (table[0] == NO_BLOCK) == (start == 0)
            assert not start or self.blocks[group, table[0]][0] == (root, tokens[:start])
            for done, block in enumerate(table[1:], 1):
                if block != NO_BLOCK:
                    assert reads[block] == (block == table[0]), "another chunk reads this state in the same step"
                    self.write(group, block)[0] = root, tokens[: start + done]


class Simulation:
    """A sequence's owner is (its final length, how many choices it forks into)."""

    def __init__(self, model="full", blocks=400, block_size=4, max_seqs=100, max_tokens=100, caching=True):
        self.layout = layout_of(model, blocks, block_size)
        self.scheduler = Scheduler(self.layout, max_seqs, max_tokens, caching)
        self.pool, self.buffer = self.scheduler.cache.pool, Buffer(self.layout)
        self.max_seqs, self.max_tokens = max_seqs, max_tokens
        self.rows_run = 0

    def live(self):
        return [*self.scheduler.running, *self.scheduler.waiting]

    def add(self, tokens, output=1, n=1, salt=None):
        capacity = self.pool.total * self.layout.block_size
        sequence = TokenSequence((min(len(tokens) + output, capacity + 1), n), tokens[:capacity], root=root_hash(salt))
        sequence.wanted_from = len(sequence.tokens) - 1
        self.scheduler.add(sequence)
        return sequence

    def step(self, drafts=0, accepted=0):
        """Each decoding sequence asks for some draft tokens, whether or not there is room."""
        lookahead = {
            each: count
            for each in self.scheduler.running
            if each.computed == len(each.tokens) - 1 and each.owner[1] == 1
            if (count := min(drafts, each.owner[0] - len(each.tokens) - 1))
        }
        oldest = self.live()[:1]
        step = self.scheduler.schedule(lookahead)
        assert (step.sequences[:1] if step else []) == oldest, "the oldest sequence must always advance"
        if step:
            self.run(step, accepted)
            self.scheduler.commit(step)
            for sequence in dict(step.read):
                self.write_token(sequence)
        self.audit()

    def run(self, step, accepted=0):
        plan = step.plan
        pairs = [*zip(step.sequences, plan.chunks, strict=True)]
        rows = [(s, c.first_position + i) for s, c in pairs for i in range(len(c.tokens))]
        assert len(rows) <= self.max_tokens and len(plan.chunks) <= self.max_seqs
        assert [rows[row] for row in plan.logit_rows] == step.read == [(s, at) for s, at in rows if at >= s.wanted_from]
        assert [token for chunk in plan.chunks for token in chunk.tokens] == [s.tokens[at] for s, at in rows]
        for sequence in step.sequences:
            sequence.tokens[:] = [1 if token < 0 else token for token in sequence.tokens]
        self.buffer.run(plan, [(sequence.root, sequence.tokens) for sequence in step.sequences])
        self.rows_run += len(rows)
        for index, (sequence, chunk) in enumerate(pairs):
            if sequence.draft_tokens and accepted is not None:
                self.scheduler.settle_drafts(sequence, sequence.confirmed + min(accepted, sequence.draft_tokens))
                plan.chunks[index] = chunk._replace(tokens=sequence.tokens[chunk.first_position :])

    def write_token(self, sequence):
        length, n = sequence.owner
        sequence.owner = (length, 1)
        for choice, each in enumerate([sequence, *(self.scheduler.fork(sequence, (length, 1)) for _ in range(n - 1))]):
            each.tokens.append((choice + sum(each.tokens)) % 3)
            if len(each.tokens) >= length:
                self.scheduler.remove(each)

    def audit(self):
        pool, held = self.pool, self.scheduler.cache.held
        assert {*held} == {*self.scheduler.running}
        tables = [table for tables in held.values() for table in tables]
        blocks = [b for t in tables for b in (t._states.values() if hasattr(t, "_states") else t._blocks)]
        assert Counter(block for block in blocks if block != NO_BLOCK) == pool._references
        assert sorted([*pool._slabs, *pool._blank_slabs]) == list(range(pool._touched))
        assert {*pool._idle} == {number for number, slab in pool._slabs.items() if not slab.held}
        free = [block for share in pool._shares for part in (share.evictable, *share.blank.values()) for block in part]
        every = [block for number, slab in pool._slabs.items() for block in pool._blocks_of(slab.share, number)]
        assert sorted([*pool._references, *free]) == sorted(every)

    def finish(self):
        for _ in range(20_000):
            if not self.live():
                return
            self.step()
        raise AssertionError("some sequence starved")

    def cached_tokens(self, tokens, **more):
        sequence = self.add(tokens, **more)
        self.finish()
        return sequence.cached_tokens


PROMPT = st.builds(
    lambda shared, own: [0] * shared + own, st.integers(0, 20), st.lists(st.integers(0, 1), min_size=1, max_size=12)
)
ARRIVAL = st.tuples(st.just("add"), PROMPT, st.integers(1, 16), st.integers(1, 4), st.sampled_from([None, None, "a"]))
STEP = st.tuples(st.just("step"), st.integers(0, 5), st.integers(0, 5))
EVENT = (
    ARRIVAL | STEP | st.just(("step",)) | st.tuples(st.sampled_from(["cancel", "flush", "evict"]), st.integers(0, 50))
)
SETTINGS = st.tuples(st.integers(1, 24), st.integers(1, 5), st.integers(1, 6), st.integers(1, 24), st.booleans())


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=30)
@given(SETTINGS, st.lists(EVENT, min_size=16, max_size=60))
def test_random_arrivals_drafts_and_cancels_read_the_right_cache_and_neither_leak_nor_starve(model, options, events):
    simulation = Simulation(model, *options)
    for kind, *arguments in events:
        live = simulation.live()
        if kind == "add":
            simulation.add(*arguments)
        elif kind == "flush":
            simulation.pool.forget_all()
        elif kind == "cancel" and live:
            simulation.scheduler.remove(live[arguments[0] % len(live)])
        elif kind == "evict" and live:
            simulation.scheduler.cache.evict(live[arguments[0] % len(live)])
        simulation.step(*arguments) if kind == "step" else simulation.audit()
    simulation.finish()
    assert simulation.pool.used == 0


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=12))
def test_tokens_that_ran_in_earlier_steps_can_be_taken_back_as_a_draft_model_needs(model, rounds):
    simulation = Simulation(model)
    scheduler, sequence = simulation.scheduler, simulation.add([2] * 6, output=200)
    for drafts, accepted in rounds:
        for index in range(drafts + 1):
            if index:
                sequence.tokens.append(1)
                sequence.draft_tokens += 1
            simulation.run(step := scheduler.schedule(), accepted=None)
            scheduler.commit(step)
        scheduler.settle_drafts(sequence, sequence.confirmed + min(accepted, drafts))
        sequence.tokens.append(0)
        sequence.wanted_from = len(sequence.tokens) - 1
        simulation.audit()
    scheduler.remove(sequence)
    simulation.cached_tokens([*sequence.tokens[:-1], 1, 1, 1, 1, 1])  # reads whatever was cached


@pytest.mark.parametrize("model", ["full", "mixed"])
def test_requests_that_arrive_together_compute_their_prefix_once(model):
    for budget in (5, 100):
        simulation = Simulation(model, max_tokens=budget)
        sequences = [simulation.add([7] * 16 + [index]) for index in range(5)]
        simulation.finish()
        assert simulation.rows_run == 16 + 5
        assert [sequence.cached_tokens for sequence in sequences] == [0, 16, 16, 16, 16]


@pytest.mark.parametrize(("model", "blocks"), [("full", [4 + 5]), ("large state", [4 + 5, 5])])
def test_choices_share_their_prompt_even_without_the_prefix_cache(model, blocks):
    simulation = Simulation(model, caching=False)
    simulation.add([7] * 18, output=3, n=5)
    simulation.step()
    simulation.step()
    assert (simulation.rows_run, [*map(simulation.pool.used_by, range(len(blocks)))]) == (18 + 5, blocks)


@pytest.mark.parametrize("model", MODELS)
def test_only_equal_salts_share(model):
    simulation = Simulation(model)
    together = [simulation.add([7] * 17, salt=salt) for salt in ("a", "b", None, "", "\ud800")]
    simulation.finish()
    assert [sequence.cached_tokens for sequence in together] == [0] * 5
    assert [simulation.cached_tokens([7] * 17, salt=salt) for salt in ("a", None, "c")] == [16, 16, 0]


def test_a_window_holds_only_its_own_blocks_and_still_hits():
    simulation = Simulation("mixed", max_tokens=8)
    sequence, held = simulation.add([*range(60)], output=41), []
    while simulation.live():
        simulation.step()
        held.append([*map(simulation.pool.used_by, (0, 1))])
    assert [*map(max, zip(*held, strict=True))] == [25, 2]
    assert [simulation.cached_tokens(sequence.tokens[:length]) for length in (101, 60, 30)] == [100, 56, 28]


def test_a_prefix_whose_window_was_evicted_hits_where_one_is_left():
    simulation = Simulation("mixed")
    sequence = simulation.add([*range(41)])
    simulation.finish()
    simulation.pool.forget(1, sequence.hashes[8])
    assert [simulation.cached_tokens([*range(41)]) for _ in range(2)] == [32, 40]


@pytest.mark.parametrize("max_tokens", [7, 64, 512])
def test_states_are_kept_where_they_will_be_wanted(max_tokens):
    simulation = Simulation("large state", block_size=16, max_tokens=max_tokens)
    first = simulation.add([*range(290)], output=100)
    simulation.finish()
    assert len(simulation.pool._shares[1].evictable) == 3, "two near the prompt's end, and one at the reply's"
    assert simulation.cached_tokens([*range(290)]) == 288
    assert simulation.cached_tokens([*range(286), *[1] * 40]) == 272, "a template changed the prompt's last tokens"
    assert simulation.cached_tokens([*first.tokens, *[1] * 40]) == 384, "the next turn"
    questions = [simulation.add([*[5] * 100, *[index] * 50]) for index in range(10, 15)]
    simulation.finish()
    assert [each.cached_tokens for each in questions[2:]] == [96] * 3, "the second found where they part"


def test_a_snapshot_is_kept_where_accepted_draft_tokens_pass_a_boundary():
    simulation = Simulation("large state")
    sequence = simulation.add([7] * 5, output=40)
    while simulation.live():
        simulation.step(drafts=5, accepted=2)
        assert simulation.pool.used_by(1) <= 1
    assert simulation.cached_tokens([*sequence.tokens, 0]) == 44


def test_one_group_takes_the_memory_that_another_only_caches():
    simulation = Simulation("large state", blocks=64)
    for index in range(20):
        simulation.cached_tokens([index] * 200)
    sequences = [simulation.add([index], output=3) for index in range(simulation.layout.slabs - 6)]
    simulation.step()
    assert simulation.scheduler.running == sequences and simulation.pool.used_by(1) == len(sequences) > 6


def test_a_sequence_whose_scattered_blocks_leave_it_no_room_starts_afresh_by_itself():
    simulation, went_alone = Simulation("mixed", blocks=6, block_size=1, max_tokens=3), False
    sequences = [simulation.add(prompt, output=100) for prompt in ([0], [1, 1], [2])]
    for _ in range(50):
        simulation.step()
        went_alone |= simulation.scheduler._exclusive is not None
    assert went_alone and [len(each.tokens) for each in sequences] == [7] * 3 and not simulation.live()


def test_ranks_with_unequal_heads_agree_on_where_blocks_lie():
    specs = [[Paged(heads, 12), State(100), Paged(heads, 12, 4), Paged(heads, 12)] for heads in (3, 2)]
    layouts = [CacheLayout.of(specs, 4, 2, rank).with_blocks(9) for rank in (0, 1)]
    assert [group.units for group in layouts[0].groups] == [group.units for group in layouts[1].groups]
    for layout, heads in zip(layouts, (3, 2), strict=True):
        assert layout.places == ((0, 0), (1, 0), (2, 0), (0, 1)) and layout.unit_bytes % (4 * heads * 12 * 2) == 0
        assert all(group.block_bytes <= group.units * layout.unit_bytes for group in layout.groups)
        assert layout.blocks_within(layout.total_bytes) >= 9 > layout.blocks_within(layout.total_bytes - 1)


def test_blank_blocks_are_used_first_then_new_ones_then_the_least_recently_cached():
    pool = BlockPool(layout_of("full", 4, 4))
    ((first, second, blank),) = pool.allocate([3])
    pool.remember(0, b"first", first)
    pool.remember(0, b"second", second)
    pool.release([first, second, blank])
    assert pool.allocate([3]) == [[blank, 3, second]]
    assert (pool.find(0, b"first"), pool.find(0, b"second")) == (first, None)
