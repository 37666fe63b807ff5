"""The meter's logic, on a simulated loader and a fake clock."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from speedtune.measure.meter import Bound, Meter

BATCH = 10


class Simulated:
    """Workers that each take `seconds` a batch, in turn, with `prefetch` batches each in flight, as in a DataLoader."""

    batch_size = BATCH

    def __init__(self, seconds, workers, prefetch, batches=100_000, spin_up=0.0):
        self.seconds, self.workers, self.prefetch = seconds, workers, prefetch
        self.batches, self.spin_up = batches, spin_up
        self.now, self.start, self.delivered = 0.0, 0, 0

    def __len__(self):
        return self.batches

    def sleep(self, seconds):
        self.now += seconds

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        self.start = state["batch"]

    def __iter__(self):
        count, self.start = self.batches - self.start, 0
        self.now += self.spin_up
        free, ready = [self.now] * self.workers, []

        def order():
            worker = len(ready) % self.workers
            free[worker] = max(free[worker], self.now) + self.seconds
            ready.append(free[worker])

        for _ in range(self.workers * self.prefetch):
            order()
        for number in range(count):
            if self.workers:
                self.now = max(self.now, ready[number])
                order()
            else:
                self.now += self.seconds
            self.delivered += BATCH
            yield number

    def read(self, step_time=0.0, first_step=0.0, bound=None, **more):
        delays = iter([first_step])

        def step(batch):
            self.sleep(step_time + next(delays, 0.0))

        return Meter(
            self,
            lambda: self.delivered,
            self.workers,
            self.workers * self.prefetch,
            bound or Bound(2.0),
            step if step_time else None,
            clock=lambda: self.now,
            **more,
        ).read()

    def long_run(self, step_time=0.0):
        began = self.now
        for _ in range(2):
            for _ in self:
                self.sleep(step_time)
        return 2 * self.batches * BATCH / (self.now - began)


@pytest.mark.parametrize("workers", [0, 2, 4])
@pytest.mark.parametrize("prefetch", [1, 8])
@pytest.mark.parametrize("bound", [Bound(2.0), Bound(2.0, batches=10)])
def test_bursts_do_not_inflate_the_rate(workers, prefetch, bound):
    assert Simulated(0.1, workers, prefetch).read(bound=bound).rate == pytest.approx(100 * max(1, workers), rel=0.01)


def test_a_queue_filled_during_a_slow_first_step_is_not_counted():
    reading = Simulated(0.4, 4, 8).read(step_time=0.01, first_step=30, bound=Bound(2.0, batches=10))
    assert reading.rate == pytest.approx(100, rel=0.02)


class Downloading(Simulated):
    """It gets 200 batches' worth every `period` seconds, and asks for the next when it starts on those."""

    def __init__(self, seconds, period):
        super().__init__(seconds, 0, 0)
        self.period = period

    def __iter__(self):
        count, self.start, arrives = self.batches - self.start, 0, self.now + self.period
        for number in range(count):
            if number % 200 == 0:
                self.now = max(self.now, arrives)
                arrives = self.now + self.period
            self.now += self.seconds
            self.delivered += BATCH
            yield number


@pytest.mark.parametrize("bound", [Bound(0.1), Bound(2.0, batches=10)])
@pytest.mark.parametrize("step_time", [0, 0.002])
def test_what_was_downloaded_before_the_window_is_not_counted(bound, step_time):
    assert Downloading(0.001, period=2).read(step_time, bound=bound, reserve=200).rate == pytest.approx(1000, rel=0.01)


def test_downloads_that_outrun_the_loader_cost_a_trial_only_twice_its_start():
    without, reading = (Downloading(0.1, period=0.1).read(reserve=reserve) for reserve in (0, 200))
    assert reading.rate == pytest.approx(100, rel=0.01)
    assert reading.seconds - without.seconds == pytest.approx(2 * reading.startup, abs=0.11)


def test_a_slow_step_sets_the_rate_and_nothing_waits():
    reading = Simulated(0.01, 2, 2).read(step_time=0.05)
    assert reading.rate == pytest.approx(200, rel=0.01)
    assert reading.waiting < 0.01


def test_start_up_is_timed_apart_and_the_pause_is_weighted_by_the_epochs_length():
    short, long = (Simulated(0.1, 2, 2, batches, spin_up=3).read() for batches in (200, 20_000))
    assert short.startup == pytest.approx(3.1)
    assert short.pause == pytest.approx(3) == long.pause
    assert short.rate == pytest.approx(2000 / 13)
    assert long.rate == pytest.approx(200_000 / 1003)


def test_epochs_shorter_than_the_window_are_timed_whole():
    assert Simulated(0.01, 2, 2, batches=10, spin_up=0.05).read().rate == pytest.approx(100 / 0.1)


def test_the_window_lasts_until_the_cutoff_and_not_much_longer():
    loader = Simulated(0.01, 2, 2)
    loader.read(bound=Bound(5.0))
    assert 5 <= loader.now < 5.2


def test_a_window_too_short_for_the_workers_is_flagged_and_capped_by_the_loader_alone():
    reading = Simulated(100, 8, 2).read(step_time=4)
    assert reading.flag
    assert reading.rate == pytest.approx(8 * BATCH / 100, rel=0.01)


def test_a_clear_loser_is_stopped_early():
    loader = Simulated(0.01, 2, 2)
    assert loader.read(floor=10_000).pruned
    assert loader.now < 1
    assert not Simulated(0.01, 2, 2).read(floor=1000).pruned


def test_the_accelerator_is_awaited_at_the_ends_of_the_window_only():
    loader, owed, waits = Simulated(0.001, 0, 0), [], []

    def synchronize():
        waits.append(loader.now)
        loader.sleep(sum(owed))
        owed.clear()

    meter = Meter(
        loader,
        lambda: loader.delivered,
        0,
        0,
        Bound(2.0),
        lambda batch: owed.append(0.009),
        synchronize=synchronize,
        clock=lambda: loader.now,
    )
    assert meter.read().rate == pytest.approx(1000, rel=0.01)
    assert len(waits) < 10


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    seconds=st.floats(0.01, 1),
    workers=st.integers(0, 8),
    prefetch=st.integers(1, 8),
    batches=st.integers(1, 400),
    spin_up=st.floats(0, 1),
    step_time=st.sampled_from([0, 0.01, 0.1]),
)
def test_the_reading_is_that_of_a_long_run(seconds, workers, prefetch, batches, spin_up, step_time):
    loader = Simulated(seconds, workers, prefetch, batches, spin_up)
    reading, truth = loader.read(step_time), loader.long_run(step_time)
    assert reading.rate == pytest.approx(truth, rel=0.1)


@pytest.mark.parametrize("prefetch", [1, 8])
def test_a_cold_window_ends_before_the_sample_is_read_twice(prefetch):
    loader = Simulated(0.1, 4, prefetch)
    seen = []
    reading = loader.read(most_batches=24, beat=lambda: seen.append(loader.delivered // BATCH))
    assert reading.rate == pytest.approx(400, rel=0.01)
    assert (reading.flag is not None) == (prefetch == 8)
    assert len(seen) <= 24 + 1  # and one for the pause between epochs
