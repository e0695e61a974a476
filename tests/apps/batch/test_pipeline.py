import itertools
import threading
from concurrent.futures import Future
from contextlib import closing

import pytest

from lockstep.apps.batch.pipeline import LOOKAHEAD, run_concurrently, run_in_step
from lockstep.apps.batch.rows import Row
from lockstep.apps.batch.tasks import Pending


def numbered(numbers):
    return (Row(number, f"line {number + 1}", {}) for number in numbers)


def finished(row):
    return Pending((), dict)


def test_later_rows_run_while_the_first_is_slow():
    first = Future()

    def start(row):
        if row.number == 49:
            first.set_result({"slow": True})
        return finished(row) if row.number else Pending([first], lambda: first.result(60))

    results = [(row.number, result) for row, result in run_concurrently(numbered(range(50)), start, 2)]
    assert results == [(0, {"slow": True})] + [(number, {}) for number in range(1, 50)]


def test_no_more_rows_run_than_the_width_and_none_has_a_thread():
    running, most, threads = set(), [], set()

    def start(row):
        running.update(futures := [Future(), Future()])
        most.append(len(running))
        threads.add(threading.current_thread())
        return Pending(futures, lambda: [running.remove(own) or own.set_result(None) for own in futures])

    assert len(list(run_concurrently(numbered(range(50)), start, 3))) == 50
    assert max(most) <= 2 * 3 and len(threads) == 1


@pytest.mark.parametrize("pipeline", [run_concurrently, run_in_step])
def test_an_endless_input_is_read_only_so_far_ahead(pipeline):
    counter = itertools.count()
    with closing(pipeline(numbered(counter), finished, 2)) as results:
        assert [row.number for row, _ in itertools.islice(results, 1000)] == list(range(1000))
    assert next(counter) <= 1000 + 2 * LOOKAHEAD + 2


def test_rows_before_a_break_in_the_input_are_kept():
    def rows():
        yield from numbered(range(3))
        raise OSError("gone")

    results = run_concurrently(rows(), finished, 2)
    assert [next(results)[0].number for _ in range(3)] == [0, 1, 2]
    with pytest.raises(OSError, match="gone"):
        next(results)
