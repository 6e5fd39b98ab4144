import threading

import pytest

from xbuf._host import threads


def test_every_job_runs_once_and_ticks_stay_on_the_callers_thread():
    done, tickers = [], set()
    threads.for_each(
        threads.spread(range(1001), 4), done.append, 4, lambda: tickers.add(threading.current_thread())
    )
    assert sorted(done) == list(range(1001))
    assert tickers <= {threading.current_thread()}


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_ends_the_threads_and_starts_no_further_job(error):
    started, together, before = [], threading.Barrier(3), threading.active_count()

    def work(job):
        started.append(job)
        together.wait()
        raise error

    with pytest.raises(error):
        threads.for_each(range(100), work, 3)
    assert sorted(started) == [0, 1, 2]
    assert threading.active_count() == before
