import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import pytest

from segsprout.core.shared_results import SharedResults


def test_threads_share_one_call_per_key():
    results = SharedResults()
    compute = Mock(side_effect=str)
    with ThreadPoolExecutor(4) as pool:
        values = list(pool.map(lambda key: results.get_or_compute(key, 2, partial(compute, key)), [1, 2] * 20))
    assert values == ["1", "2"] * 20
    assert compute.call_count == 2


def test_the_least_recently_used_result_is_evicted():
    results = SharedResults()
    values = [results.get_or_compute(key, 2, partial(int, index)) for index, key in enumerate("abacab")]
    assert values == [0, 1, 0, 3, 0, 5]


def test_neither_an_error_nor_a_pickled_result_is_kept():
    results = SharedResults()
    with pytest.raises(ValueError, match="invalid literal"):
        results.get_or_compute("key", 1, partial(int, "text"))
    assert results.get_or_compute("key", 1, lambda: 1) == 1
    assert pickle.loads(pickle.dumps(results)).get_or_compute("key", 1, lambda: 2) == 2
