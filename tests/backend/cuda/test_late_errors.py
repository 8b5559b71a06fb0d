"""A check that fails after its call has returned: it stops the device, or checked() recovers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch

from jagforge import emulator
from jagforge.testing.compare import moved
from jagforge_ops import check_errors, checked
from support import DEVICE, EMULATED, assert_ran, assert_same, run_script, t

OPS = torch.ops.jagforge
STOPPED = "CUDA error: device-side assert triggered"


@contextmanager
def deferred(**more):
    with emulator.settings(defer_errors=True, **more) if EMULATED else nullcontext() as controls:
        yield controls
    check_errors()  # by which the package learns that a stopped emulator runs again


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


def in_block(*calls):
    with checked():
        for call in calls:
            call()


def in_other_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(errors_of, function, *arguments).result()


def assert_stopped(words):
    lines = errors_of(check_errors)
    assert (lines[0], lines[-1]) == (words, STOPPED)


# By default. A GPU does not come back from this, so its test has a process of its own.

# A call that ends with a copy, which settles a failure itself, and one that needs a launch more.
FAILING = {
    message(-(1 << 63)): lambda: bad_permute(-(1 << 63)),
    "gather_pool: ids[1] is 10, but table has 3 rows": lambda: OPS.gather_pool(
        torch.ones(3, 4), t(0, 10), t(0, 2)
    ),
}


@pytest.mark.emulated
@pytest.mark.parametrize("lagging", [False, True])
@pytest.mark.parametrize("words", FAILING)
def test_a_failure_stops_the_device_and_every_later_wait_raises(words, lagging, capfd):
    with deferred(lagging=lagging) as counted:
        FAILING[words]()
        assert counted.waits == 0
        assert words in capfd.readouterr().err
        assert_stopped(words)
        assert_stopped(words)
        assert errors_of(valid_call)[0] == words
        assert in_other_thread(valid_call)[0] == words
        assert in_other_thread(check_errors)[0] == errors_of(in_block)[0] == words
    valid_call()


@pytest.mark.emulated
def test_a_call_that_waits_for_a_size_never_gets_one_from_a_stopped_device():
    with deferred(lagging=True):
        bad_permute(7)
        assert errors_of(bad_permute, 0, None)[0] == message(7)


@pytest.mark.emulated
def test_a_block_does_not_cover_another_thread_or_outlast_its_end():
    with deferred(), pytest.raises(RuntimeError, match=STOPPED), checked():
        assert in_other_thread(bad_permute) == []
    with deferred():
        assert errors_of(in_block, bad_permute) == [message()]
        bad_permute(8)
        assert_stopped(message(8))


@pytest.mark.emulated
def test_a_captured_call_stops_the_device_even_if_a_block_captured_it():
    with deferred() as controls, pytest.raises(RuntimeError, match=STOPPED), checked():
        controls.capturing = True
        bad_permute()
        controls.capturing = False


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [False, True])
def test_no_result_of_a_failed_call_can_be_read_from_a_gpu(captured):
    script = f"""
        import torch, test_late_errors as t

        call = t.moved([t.t(1, 0), t.t(1, 2), t.t(4, 5, 6)], "cuda")
        graph = torch.cuda.CUDAGraph()
        with t.checked(), torch.cuda.graph(graph):
            results = t.OPS.permute_1D_sparse_data(*call, None, 3)
        call[0][1] = 7
        if {captured}:
            graph.replay()
        else:
            results = t.OPS.permute_1D_sparse_data(*call, None, 3)
        assert "device-side assert" in t.errors_of(results[1].cpu)[0]
        t.assert_stopped(t.message())
    """
    assert message() in assert_ran(run_script(script, cwd=Path(__file__).parent))


@pytest.mark.cuda
@pytest.mark.parametrize("total", [None, 1 << 55])
def test_a_call_that_waits_anyway_or_cannot_allocate_raises_at_once_and_stops_nothing(total):
    with deferred():
        assert in_other_thread(bad_permute, 7, total) == [message()]
        check_errors()
        valid_call()


# Inside checked()


@pytest.mark.cuda
def test_a_block_gives_zeros_and_raises_as_it_ends(capfd):
    results = []
    with deferred():
        assert errors_of(in_block, lambda: results.extend(bad_permute())) == [message()]
        check_errors()
        valid_call()
    assert_same(results, [t(0, 0), t(0, 0, 0), None])
    assert message() not in capfd.readouterr().err


@pytest.mark.cuda
@pytest.mark.parametrize("asking", [valid_call, check_errors])
def test_within_a_block_the_next_call_or_check_errors_raises_it_once(asking):
    with deferred(), checked():
        bad_permute()[0].cpu()
        assert errors_of(asking) == [message()]
        asking()


@pytest.mark.cuda
def test_an_error_stays_with_its_own_block_and_thread():
    with deferred(), checked():
        bad_permute(7)[0].cpu()
        assert in_other_thread(valid_call) == in_other_thread(check_errors) == []
        assert errors_of(in_block, valid_call) == []
        assert errors_of(in_block, lambda: bad_permute(8)) == [message(8)]
        assert errors_of(check_errors) == [message(7)]


@pytest.mark.cuda
def test_an_exception_in_a_block_does_not_hide_the_failure_that_caused_it():
    with deferred(), pytest.raises(RuntimeError, match="is 7") as raised, checked():
        1 / bad_permute()[0].sum().item()
    assert isinstance(raised.value.__context__, ZeroDivisionError)


@pytest.mark.cuda
def test_a_block_covers_its_backward():
    table = torch.ones(3, 4, device=DEVICE, requires_grad=True)
    ids, offsets = moved([t(0, 1), t(0, 2)], DEVICE)
    loss = OPS.gather_pool(table, ids, offsets).sum()
    ids.data[1] = 10
    with deferred():
        (line,) = errors_of(in_block, loss.backward)
        assert line.endswith("gather_pool: ids[1] is 10, but table has 3 rows")
        valid_call()
    with checked():  # which is what keeps a GPU's backward on this thread
        assert not torch.autograd.is_multithreading_enabled()
    assert torch.autograd.is_multithreading_enabled()


@pytest.mark.cuda
def test_threads_that_race_each_get_their_own_errors():
    def work(number):
        with nullcontext() if EMULATED else torch.cuda.stream(torch.cuda.Stream()):
            for index in range(100 * number, 100 * number + 20):
                failing = lambda index=index: bad_permute(index)  # noqa: E731
                assert errors_of(in_block, valid_call, failing) == [message(index)]

    with deferred(), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))


@pytest.mark.emulated
def test_the_failures_of_a_device_that_lags_are_raised_in_order_and_the_rest_are_counted():
    with deferred(lagging=True), checked():
        bad_permute(7)
        assert errors_of(bad_permute, 9, None) == [message(7), message(9)]
        for index in range(300):
            bad_permute(2 + index)
        expected = [*map(message, range(2, 10)), "further calls that failed: 292"]
        assert errors_of(check_errors) == expected
        bad_permute()
        assert errors_of(check_errors) == [message()]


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
