import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from speedtune.libraries.protocol import Streams
from speedtune.libraries.shared.shards import ShardSample, gather
from speedtune.loading.schedule import Schedule


def streams(count, shard, lanes, buffer):
    return Streams(np.split(np.random.default_rng(0).permutation(count), range(shard, count, shard)), lanes, buffer)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    count=st.integers(1, 120),
    size=st.integers(1, 20),
    shuffle=st.booleans(),
    drop_last=st.booleans(),
    ranks=st.integers(1, 5),
    pad=st.booleans(),
    lanes=st.integers(0, 4),
)
def test_ranks_cover_the_data_in_full_batches(count, size, shuffle, drop_last, ranks, pad, lanes):
    layout = streams(count, 17, lanes, 8) if lanes else None
    plans = [Schedule(count, size, shuffle, drop_last, 3, rank, ranks, pad) for rank in range(ranks)]
    epochs = [plan.tasks(1, layout) for plan in plans]
    for plan, tasks in zip(plans, epochs, strict=True):
        assert len(tasks) == plan.batches
        assert all(len(task.indices) == size for task in (tasks if drop_last else tasks[:-1]))
    seen = [index for tasks in epochs for task in tasks for index in task.indices.tolist()]
    assert len(seen) - len(set(seen)) <= (ranks - 1 if pad else 0)
    assert drop_last or set(seen) == set(range(count))
    assert not pad or len({len(tasks) for tasks in epochs}) == 1
    seeds = {(at, *task.indices.tolist()): task.seed for tasks in epochs for at, task in enumerate(tasks)}
    assert len({task.seed for tasks in epochs for task in tasks}) == len(set(seeds.values())) == len(seeds)


def test_padding_is_that_of_distributed_sampler():
    for rank in range(4):
        tasks = Schedule(103, 10, False, False, 0, rank, 4).tasks(0)
        expected = DistributedSampler(range(103), 4, rank, shuffle=False)
        assert np.concatenate([task.indices for task in tasks]).tolist() == list(expected)


def test_a_lane_reads_little_more_than_its_share_and_holds_only_a_buffer():
    layout = streams(20_000, 500, 3, 200)
    shard_of = np.argsort(np.concatenate(layout.shards)) // 500
    tasks = Schedule(20_000, 32, True, False, 0).tasks(0, layout)[1::3]
    wanted = {index for task in tasks for index in task.indices.tolist()}
    read = []

    def read_shard(number):
        for index in layout.shards[number].tolist():
            read.append(index in wanted)
            yield ShardSample(index, 0, None)

    delivered = 0
    for task, records in zip(tasks, gather(tasks, shard_of, read_shard), strict=True):
        assert [record.sample for record in records] == task.indices.tolist()
        delivered += len(records)
        assert sum(read) - delivered <= 200
    assert len(read) <= len(wanted) + 2 * 500
