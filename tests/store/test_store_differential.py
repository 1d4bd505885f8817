"""Random histories, beside `InMemoryStore`. Where ours differs by design, the oracle is adapted."""

import math

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from langgraph.store.base import PutOp
from langgraph.store.memory import InMemoryStore

from tests.support.embeddings import index

labels = st.sampled_from(["a", "ab", "ü"])
prefixes = st.lists(labels, max_size=2).map(tuple)
namespaces = st.lists(labels, min_size=1, max_size=3).map(tuple)
patterns = st.none() | st.lists(labels | st.just("*"), max_size=2).map(tuple)
item_keys = st.sampled_from(["", "k", "/x.txt"])
texts = st.text("abcd", min_size=1, max_size=4)
numbers = st.sampled_from([-1, 2, 2.5, 10])
values = st.fixed_dictionaries(
    {"n": numbers},  # always there, as the oracle raises where a compared field is missing
    optional={"text": texts, "deep": st.fixed_dictionaries({"flag": st.booleans()})},
)
operators = st.sampled_from(["$eq", "$ne", "$gt", "$gte", "$lt", "$lte"])
filters = st.fixed_dictionaries(
    {},
    optional={
        "n": numbers | st.dictionaries(operators, numbers, min_size=1, max_size=2),
        "deep": st.none() | st.fixed_dictionaries({"flag": st.booleans()}),
    },
)
puts = st.builds(
    PutOp,
    namespaces,
    item_keys,
    st.one_of(values, values, st.none()),
    st.sampled_from([None, None, False, ["text", "deep"]]),
    st.sampled_from([None, 60]),
)


def place(item):
    return item.namespace, item.key


class Stores(RuleBasedStateMachine):
    def __init__(self, workers):
        super().__init__()
        self.workers = workers
        for (label,) in workers[0].list_namespaces(max_depth=1):
            workers[0].delete_namespace((label,))
        self.stored, self.created = {}, {}

    @property
    def oracle(self):
        """Made anew, so that it has no old vectors and no emptied namespaces."""
        store = InMemoryStore(index=index())
        for op in self.stored.values():
            store.batch([op])
        return store

    @rule(who=st.integers(0, 1), ops=st.lists(puts, min_size=1, max_size=6))
    def write(self, who, ops):
        self.workers[who].batch(ops)
        for at, op in {place(op): op for op in ops}.items():
            if op.value is None:
                self.stored.pop(at, None)
            else:
                created = self.workers[who].get(*at).created_at
                assert at not in self.stored or created == self.created[at]
                self.stored[at], self.created[at] = op, created

    @rule(who=st.integers(0, 1), prefix=namespaces)
    def delete_namespace(self, who, prefix):
        self.workers[who].delete_namespace(prefix)
        self.stored = {at: op for at, op in self.stored.items() if at[0][: len(prefix)] != prefix}

    @rule(who=st.integers(0, 1), namespace=namespaces, key=item_keys)
    def get(self, who, namespace, key):
        ours, theirs = self.workers[who].get(namespace, key), self.oracle.get(namespace, key)
        assert (ours and ours.value) == (theirs and theirs.value)

    @rule(
        who=st.integers(0, 1),
        prefix=prefixes,
        query=st.none() | texts,
        wanted=filters,
        limit=st.integers(0, 4),
        offset=st.integers(0, 4),
    )
    def search(self, who, prefix, query, wanted, limit, offset):
        store, asked = self.workers[who], {"query": query, "filter": wanted}
        page = store.search(prefix, **asked, limit=limit, offset=offset)
        ours = store.search(prefix, **asked, limit=1000)
        assert page == ours[offset : offset + limit]
        theirs = {place(one): one for one in self.oracle.search(prefix, **asked, limit=1000)}
        assert sorted(map(place, ours)) == sorted(theirs)
        for one in ours:
            assert one.value == theirs[place(one)].value
            assert one.score == pytest.approx(theirs[place(one)].score, abs=1e-6)
        scores = [-math.inf if one.score is None else one.score for one in ours]
        assert scores == sorted(scores, reverse=True)
        times = [one.updated_at for one in ours if one.score is None]
        assert times == sorted(times, reverse=True)

    @rule(
        who=st.integers(0, 1),
        prefix=patterns,
        suffix=patterns,
        max_depth=st.none() | st.integers(1, 3),
        limit=st.sampled_from([0, 2, 100]),
        offset=st.integers(0, 2),
    )
    def list_namespaces(self, who, **asked):
        assert self.workers[who].list_namespaces(**asked) == self.oracle.list_namespaces(**asked)


def test_two_workers_agree_with_the_oracle(worker):
    workers = [worker(), worker(cache_bytes=5000)]
    run_state_machine_as_test(lambda: Stores(workers), settings=settings(stateful_step_count=25))
