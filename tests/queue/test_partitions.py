from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from redis.crc import REDIS_CLUSTER_HASH_SLOTS as SLOTS

from worker.queue.layout import Queue
from worker.queue.partitions import MAX_PARTITIONS, Partitioning, group_of, spread

FIRST = Queue.of_model("chat")


def shard_of(queue, shards):
    """With the ranges that `redis-cli --cluster create` gives."""
    return sum(queue.slot >= int(index * SLOTS / shards + 0.5) for index in range(1, shards))


@settings(max_examples=10)
@given(model=st.text(min_size=1), shards=st.integers(1, 12), each=st.integers(1, 3))
def test_every_shard_gets_as_many_partitions_as_any_other_whatever_the_model_is_called(model, shards, each):
    partitions = spread(Queue.of_model(model), shards * each)
    assert partitions[0] == Queue.of_model(model)
    assert Counter(shard_of(queue, shards) for queue in partitions) == dict.fromkeys(range(shards), each)


def test_the_tags_never_change_since_stored_jobs_and_autoscalers_name_them():
    assert [queue.tag for queue in spread(FIRST, 3)] == ["c687c7d00577", "495e13007c58", "495e130404b0"]


def test_a_reply_id_names_its_partition_as_it_names_any_queue():
    partitions = spread(FIRST, MAX_PARTITIONS)
    assert len(set(partitions)) == MAX_PARTITIONS
    assert tuple(Queue.of_reply(queue.new_reply_id("tenant", None)) for queue in partitions) == partitions


def test_two_models_share_no_partition():
    assert not set(spread(FIRST, 6)) & set(spread(Queue.of_model("other"), 6))


@pytest.mark.parametrize(("size", "groups"), [(1, 1), (16, 1), (17, 2), (120, 15)])
def test_groups_are_small_and_cover_every_partition_once(size, groups):
    partitions = spread(FIRST, size)
    found = {group_of(partitions, lot) for lot in range(100)}
    assert len(found) == groups
    assert max(map(len, found)) <= 16
    assert Counter(queue for group in found for queue in group) == dict.fromkeys(partitions, 1)


def test_known_partitions_are_the_current_ones_and_then_the_retired():
    known = Partitioning(FIRST, 2, frozenset({2, 3})).known
    assert known == (*spread(FIRST, 2), *spread(FIRST, 3)[1:])
