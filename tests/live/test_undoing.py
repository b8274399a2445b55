"""A function under `@tuner.autotune` leaves behind what one untuned call would."""

import itertools
import queue
import random
import threading
import time
from array import array
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tuner
from tests.live.chunks import CHUNKS, failures
from tuner.live import report


def test_trials_leave_no_trace_in_arguments_closures_random_numbers_or_autograd(store):
    calls, norm = torch.zeros(()), torch.nn.BatchNorm1d(4)

    @tuner.autotune(CHUNKS)
    def step(x, more, array, module, chunk):
        calls.add_(1), more["totals"][0].add_(1), np.add(array, 1, out=array)
        return module(x) * torch.rand(4)

    x, total, array = torch.randn(8, 4, requires_grad=True), torch.zeros(2), np.zeros(2)
    torch.manual_seed(1)
    result = step(x, {"totals": [total]}, array, norm)
    assert calls == total[0] == array[0] == norm.num_batches_tracked == 1
    torch.manual_seed(1)
    expected = norm(x) * torch.rand(4)
    assert torch.equal(result, expected) and result.requires_grad and not failures(store)


@pytest.mark.parametrize("at_run", [0, 2])
@pytest.mark.parametrize("place", ["after", "between", "in the gaps"])
def test_what_another_thread_writes_beside_an_argument_is_kept(store, place, at_run):
    whole, count = torch.zeros(3, 3), itertools.count()
    rows = whole.T if place == "in the gaps" else whole
    other, last = (rows[2], rows[1]) if place == "after" else (rows[1], rows[2])
    thread = threading.Thread(target=other.fill_, args=[5])

    @tuner.autotune(CHUNKS)
    def increment(first, last, chunk):
        if next(count) == at_run:
            thread.start(), thread.join()
        first.add_(1), last.add_(2)

    increment(rows[0], last)
    assert [row.tolist() for row in (rows[0], last, other)] == [[1] * 3, [2] * 3, [5] * 3]
    assert not failures(store) and store.winners()[0].live["verified"]


def test_writes_into_an_arguments_gaps_are_undone_and_compared(store):
    @tuner.autotune(CHUNKS)
    def increment(column, chunk):
        column.add_(1)
        column.as_strided([4], [2], 1).add_(chunk == 8)

    whole = torch.zeros(4, 2)
    increment(whole[:, 0])
    assert whole.tolist() == [[1, 0]] * 4 and failures(store) == {8: "wrong_result"}


def test_every_source_of_random_numbers_gives_what_it_would_untuned(store):
    def draw(own, numpys, chunk):
        return [torch.rand(1, generator=own).item(), numpys.random(), random.random(), np.random.rand()]

    def twice(function):
        random.seed(0), np.random.seed(0)
        generators = torch.Generator().manual_seed(0), np.random.default_rng(0)
        return function(*generators), function(*generators)

    assert twice(tuner.autotune(CHUNKS)(draw)) == twice(partial(draw, chunk=2))
    assert store.winners()[0].live["verified"]


def test_an_iterator_is_not_used_up_by_trials(store):
    assert tuner.autotune(CHUNKS)(lambda numbers, chunk: sum(numbers))(iter([1, 2, 3])) == 6
    assert "can be read only once" in report.current().lines()[-1]


def test_a_method_changes_its_object_once_and_its_builds_are_not_timed(store):
    builds = []

    class Layer:
        def __init__(self):
            self.keys, self.steps, self.kernels = torch.zeros(0), [], {}

        @tuner.autotune(CHUNKS)
        def step(self, x, backwards, chunk):
            if chunk not in self.kernels:
                self.kernels[chunk] = builds.append(chunk), time.sleep(0.15)
            self.keys = torch.cat([self.keys, x])
            self.steps.append(1), x.unsqueeze_(0), np.add(backwards, 1, out=backwards)
            return self.keys

    layer, x, array = Layer(), torch.ones(2), np.zeros(2)
    assert layer.step(x, array[::-1]).tolist() == array.tolist() == [1, 1]
    (winner,) = store.winners()
    assert layer.steps == [1] and x.shape == (1, 2) and list(layer.kernels) == [winner.config["chunk"]]
    assert winner.live["verified"] and not failures(store)
    # Two rehearsals, each config's vote and final, the winner's two repeats, and the call itself.
    assert len(builds) <= 2 + 2 * len(CHUNKS) + 2 + 1
    assert max(trial.time_us for trial in store.trials(store.searched()[0])) < 150_000


def drain(state, chunk):
    total = sum(state.pending)
    state.pending.clear()
    return total


def take_the_last(state, chunk):
    return state.pending.pop() + state.pending.pop()


def initialise(state, chunk):
    if not hasattr(state, "ready"):
        state.scale, state.ready = state.scale.fill_(3), True
    return state.scale.item()


def accumulate(state, chunk):
    return vars(state).setdefault("total", torch.zeros(())).add_(3).item()


def fail_at_first(state, chunk):
    total = drain(state, chunk)
    assert chunk == 4
    return total


@pytest.mark.parametrize("function", [drain, take_the_last, initialise, accumulate, fail_at_first])
def test_what_only_a_first_run_does_is_undone_too(store, function):
    tuned, untuned = (SimpleNamespace(pending=[1, 2], scale=torch.ones(())) for _ in range(2))
    assert tuner.autotune(CHUNKS)(function)(tuned) == function(untuned, 4) == 3
    assert tuned == untuned and store.winners() and "wrong_result" not in failures(store).values()


TOTALS = {}


def add_to_global(chunk=None):
    [TOTALS[name].add_(1) for name in ["total"]]


class Adder:
    def __init__(self, total):
        self.totals = [total]

    def __call__(self, chunk):
        self.totals[0].add_(1)


@pytest.mark.parametrize(
    "make",
    [
        lambda total: (partial(lambda out, chunk: out.add_(1), total),),
        lambda total: (partial(lambda chunk, out: out.add_(1), out=total),),
        lambda total: (Adder(total),),
        lambda total: (Adder(total).__call__,),
        lambda total: (torch.no_grad()(lambda chunk: total.add_(1)),),
        lambda total: (add_to_global,),
        lambda total: (lambda chunk: add_to_global(),),
        lambda total: (lambda callback, chunk: callback(1), total.add_),
        lambda total: (lambda callback, chunk: callback(1), lambda amount: total.add_(amount)),
    ],
)
def test_a_tensor_that_is_no_argument_is_written_once(store, make):
    total = TOTALS["total"] = torch.zeros(())
    function, *arguments = make(total)
    tuner.autotune(CHUNKS)(function)(*arguments)
    assert total == 1 and store.winners()[0].live["verified"]


def test_a_function_that_no_trial_can_run_finds_its_arguments_as_they_were(store):
    @tuner.autotune(CHUNKS)
    def learn(pending, x, chunk):
        (pending.pop() * x).backward()

    pending, x = [1, 2, 3], torch.ones((), requires_grad=True)
    learn(pending, x)
    assert pending == [1, 2] and x.grad == 3 and not store.winners()


def test_an_outer_variable_is_assigned_once(store):
    global KEYS
    KEYS = values = torch.zeros(0)

    @tuner.autotune(CHUNKS)
    def append(x, chunk):
        global KEYS
        nonlocal values
        KEYS, values = torch.cat([KEYS, x]), torch.cat([values, 2 * x])
        return KEYS + values

    assert append(torch.ones(1)).tolist() == [3] and store.winners()[0].live["verified"]


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_training_step_is_taken_once(store, steps_before):
    def train(decorate):
        torch.manual_seed(0)
        model, x = torch.nn.Linear(4, 4), torch.randn(8, 4)
        optimiser = torch.optim.Adam(model.parameters())

        def step(chunk=2):
            with torch.enable_grad():
                model(x).square().sum().backward()
            optimiser.step()

        for one in [step] * steps_before + [decorate(step)]:
            one()
        return [(one, one.grad, optimiser.state[one]) for one in model.parameters()]

    torch.testing.assert_close(train(tuner.autotune(CHUNKS)), train(lambda step: step), rtol=0, atol=0)
    assert store.winners()[0].live["verified"] and not failures(store)


def test_what_another_thread_hands_over_meanwhile_is_kept(store):
    shared, count = SimpleNamespace(once=[], always=queue.Queue()), itertools.count()

    def hand_over(number):
        shared.once.extend([number] * (number == 0)), shared.always.put(number)

    @tuner.autotune(CHUNKS)
    def wait(shared, chunk):
        thread = threading.Thread(target=hand_over, args=[next(count)])
        thread.start(), thread.join()

    wait(shared)
    assert shared.once == [0] and list(shared.always.queue) == list(range(next(count)))


def lent(values):
    """An array that shows its memory only through DLPack, as CuPy's does."""
    names = ("__dlpack__", "__dlpack_device__", "__setitem__", "__getitem__")
    methods = {name: staticmethod(getattr(values, name)) for name in names}
    return type("Array", (), methods | {"strides": values.strides})()


@pytest.mark.parametrize(
    ("make", "is_tuned"),
    [
        (lambda: array("f", [0, 0]), True),
        (lambda: memoryview(bytearray(2)), True),
        (lambda: lent(np.zeros(2)), True),
        (lambda: lent(np.zeros(2)[::-1]), False),
    ],
)
def test_other_libraries_arrays_are_written_once(store, make, is_tuned):
    @tuner.autotune(CHUNKS)
    def increment(arrays, chunk):
        arrays[0][1] += 1 + (chunk == 16)

    increment([values := make()])
    assert values[1] == 1 and failures(store) == ({16: "wrong_result"} if is_tuned else {})
    assert is_tuned or "arrays.0 is an address" in report.current().lines()[-1]


def test_a_cute_tensor_in_a_list_is_written_once(store):
    from cutlass.cute.runtime import from_dlpack

    values = [torch.zeros(2)]
    tuner.autotune(CHUNKS)(lambda tensors, chunk: values[0].add_(1))([from_dlpack(values[0])])
    assert values[0].tolist() == [1, 1] and store.winners()[0].live["verified"]


def test_an_array_of_objects_changes_once():
    @tuner.autotune(CHUNKS)
    def step(held, chunk):
        held[0, 0] += 1
        held[0, 1].add_(1)
        held[0, 2] = [*held[0, 2], 1]

    held = np.empty((1, 3), object)
    held[0, 0], held[0, 1], held[0, 2] = 0, torch.zeros(2), []
    step(held)
    assert (held[0, 0], held[0, 1].tolist(), held[0, 2]) == (1, [1, 1], [1])
