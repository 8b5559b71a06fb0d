"""An error that the device finds after its call has returned: who hears of it, and when."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from jagforge import emulator
from jagforge.testing.compare import moved
from jagforge_ops import check_errors
from support import DEVICE, EMULATED, assert_ran, assert_same, run_script, t

OPS = torch.ops.jagforge


def deferred(**more):
    return emulator.settings(defer_errors=True, **more) if EMULATED else nullcontext()


def bad_permute(index=7, total=3):
    arguments = moved([t(1, index), t(1, 2), t(4, 5, 6)], DEVICE)
    return OPS.permute_1D_sparse_data(*arguments, None, total)


def message(index=7):
    return f"permute_1D_sparse_data: permute[1] is {index}, but lengths has 2 segments"


def valid_call():
    assert OPS.invert_permute(t(1, 0).to(DEVICE)).tolist() == [1, 0]


def errors_of(function, *arguments):
    try:
        function(*arguments)
    except RuntimeError as error:
        return str(error).splitlines()
    return []


@pytest.fixture
def in_other_thread():
    """Always the same thread, which lives as long as the test."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function, *arguments: pool.submit(errors_of, function, *arguments).result()


@pytest.mark.cuda
def test_a_call_that_does_not_wait_gives_zeros_and_leaves_its_error_for_check_errors():
    with deferred():
        results = bad_permute()
        assert errors_of(check_errors) == [message()]
        check_errors()
    assert_same(results, [t(0, 0), t(0, 0, 0), None])


@pytest.mark.cuda
def test_the_next_call_raises_it_once(in_other_thread):
    with deferred():
        bad_permute()[0].cpu()
        assert errors_of(valid_call) == [message()]
        valid_call()
        assert errors_of(check_errors) == in_other_thread(check_errors) == []


@pytest.mark.cuda
def test_a_call_that_waits_anyway_raises_at_once():
    with deferred():
        assert errors_of(bad_permute, 7, None) == [message()]
        check_errors()


@pytest.mark.cuda
def test_a_failed_check_comes_before_a_result_that_cannot_be_allocated():
    with deferred():
        assert errors_of(bad_permute, 7, 1 << 55) == [message()]


@pytest.mark.cuda
def test_another_thread_neither_fails_by_an_error_nor_takes_it_away(in_other_thread):
    with deferred():
        bad_permute()[0].cpu()
        assert in_other_thread(valid_call) == []
        assert in_other_thread(check_errors) == [message()]
        assert in_other_thread(check_errors) == []
        assert errors_of(check_errors) == [message()]
        check_errors()


@pytest.mark.cuda
def test_two_threads_that_fail_each_hear_of_their_own(in_other_thread):
    with deferred():
        bad_permute(7)[0].cpu()
        assert in_other_thread(bad_permute, 8) == []
        assert errors_of(check_errors) == [message(7)]
        assert in_other_thread(check_errors) == [message(8)]
        assert errors_of(check_errors) == in_other_thread(check_errors) == []


@pytest.mark.cuda
def test_an_error_outlives_its_thread_but_does_not_haunt_later_ones(in_other_thread):
    with deferred():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(bad_permute).result()
        assert errors_of(check_errors) == [message()]
        assert errors_of(check_errors) == in_other_thread(check_errors) == []


@pytest.mark.cuda
def test_threads_that_race_never_get_zeros_without_their_error():
    def work(number):
        with nullcontext() if EMULATED else torch.cuda.stream(torch.cuda.Stream()):
            for index in range(100 * number, 100 * number + 20):
                valid_call()
                bad_permute(index)
                assert errors_of(check_errors) == [message(index)]

    with deferred(), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))
    check_errors()


@pytest.mark.emulated
def test_all_failures_of_a_device_that_lags_are_raised_in_order():
    with deferred(lagging=True):
        bad_permute(7), bad_permute(8)
        assert errors_of(check_errors) == [message(7), message(8)]
        bad_permute(7)
        assert errors_of(bad_permute, 9, None) == [message(7), message(9)]
        check_errors()


@pytest.mark.emulated
def test_failures_that_find_the_mailbox_full_are_counted():
    with deferred(lagging=True):
        for index in range(300):
            bad_permute(2 + index)
        expected = [*map(message, range(2, 10)), "further calls that failed: 292"]
        assert errors_of(check_errors) == expected
        bad_permute()
        assert errors_of(check_errors) == [message()]


@pytest.mark.emulated
def test_every_thread_hears_of_a_captured_call_as_any_may_have_replayed_it(in_other_thread):
    assert in_other_thread(check_errors) == []
    with deferred(capturing=True):
        bad_permute()
    assert errors_of(check_errors) == in_other_thread(check_errors) == [message()]
    assert errors_of(check_errors) == in_other_thread(check_errors) == []


@pytest.mark.gpu
def test_a_failure_in_a_graph_replay(in_other_thread):
    order, lengths, values = moved([t(1, 0), t(1, 2), t(4, 5, 6)], "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = OPS.permute_1D_sparse_data(order, lengths, values, None, 3)
    assert in_other_thread(check_errors) == []
    order[1] = 7
    assert in_other_thread(graph.replay) == []
    assert errors_of(check_errors) == in_other_thread(check_errors) == [message()]
    assert_same(results, [t(0, 0), t(0, 0, 0), None])
    for _ in range(300):
        graph.replay()
    assert errors_of(check_errors) == [message()] * 8 + ["further calls that failed: 292"]
    order[1] = 0
    graph.replay()
    check_errors()
    assert_same(results, [t(2, 1), t(5, 6, 4), None])


@pytest.mark.emulated
def test_check_errors_waits_for_a_device_that_has_run_no_check():
    script = """
        import torch, jagforge_ops
        from jagforge import emulator

        with emulator.settings(defer_errors=True) as counted:
            jagforge_ops.asynchronous_complete_cumsum(torch.rand(5))
            assert counted.waits == 0
            jagforge_ops.check_errors()
            assert counted.waits == 1
    """
    assert_ran(run_script(script))


@pytest.mark.emulated
def test_errors_that_have_been_raised_are_not_kept_for_ever(in_other_thread):
    with deferred():
        assert in_other_thread(check_errors) == []
        for _ in range(1100):
            with ThreadPoolExecutor(1) as short_lived:
                short_lived.submit(bad_permute)
            assert errors_of(check_errors) == [message()]
        assert in_other_thread(check_errors)[-1] == f"further calls that failed: {1024 - 8}"
