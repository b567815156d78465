"""cudadbg knows whether an optimizer is alive."""

import copy
import gc
import pickle

import pytest
import torch

from cudadbg._checks import training

pytestmark = pytest.mark.child


class Unhashable(torch.optim.SGD):
    def __eq__(self, other):
        return True


def make(kind=torch.optim.SGD):
    return kind([torch.ones(1, requires_grad=True)])


@pytest.mark.parametrize("kind", [torch.optim.SGD, Unhashable])
@pytest.mark.parametrize("is_older", [False, True])
def test_an_optimizer_counts_until_it_is_freed(kind, is_older):
    if not is_older:
        training.start()
        assert not training.optimizers
    optimizer = make(kind)
    training.start()
    optimizer.load_state_dict(optimizer.state_dict())
    assert len(training.optimizers) == 1
    del optimizer
    gc.collect()
    assert not training.optimizers


def test_a_copied_or_unpickled_optimizer_counts():
    training.start()
    copies = [copy.deepcopy(make()), pickle.loads(pickle.dumps(make()))]
    gc.collect()
    assert training.optimizers == set(map(id, copies))


def test_training_needs_an_optimizer_and_gradients():
    assert not training.is_under_way()
    optimizer, seen = make(), []
    assert training.is_under_way()
    with torch.no_grad():
        assert not training.is_under_way()
    [weight] = optimizer.param_groups[0]["params"]
    weight.register_hook(lambda _: seen.append(training.is_under_way()))
    weight.sum().backward()
    assert seen == [True]
