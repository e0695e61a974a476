import itertools
import threading
from contextlib import closing

import pytest

from lockstep.apps.batch.pipeline import LOOKAHEAD, run_concurrently, run_in_step
from lockstep.apps.batch.rows import Row


def numbered(numbers):
    return (Row(number, number + 1, {}) for number in numbers)


def test_later_rows_run_while_the_first_is_slow():
    last_ran = threading.Event()

    def run(row):
        if row.number == 49:
            last_ran.set()
        return {"ran": row.number > 0 or last_ran.wait(60)}

    results = [(row.number, result) for row, result in run_concurrently(numbered(range(50)), run, 2)]
    assert results == [(number, {"ran": True}) for number in range(50)]


@pytest.mark.parametrize("pipeline", [run_concurrently, run_in_step])
def test_an_endless_input_is_read_only_so_far_ahead(pipeline):
    counter = itertools.count()
    with closing(pipeline(numbered(counter), lambda row: dict, 2)) as results:
        assert [row.number for row, _ in itertools.islice(results, 1000)] == list(range(1000))
    assert next(counter) <= 1000 + 2 * LOOKAHEAD + 2


def test_rows_before_a_break_in_the_input_are_kept():
    def rows():
        yield from numbered(range(3))
        raise OSError("gone")

    results = run_concurrently(rows(), lambda row: {}, 2)
    assert [next(results)[0].number for _ in range(3)] == [0, 1, 2]
    with pytest.raises(OSError, match="gone"):
        next(results)
