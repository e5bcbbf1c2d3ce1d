"""The patcher."""

import itertools
import pickle
import types

import pytest

from gradwatch._torch.patches import Patches


class Trainer:
    def double(self, x):
        if x is None:
            raise KeyError("the job's own")
        return 2 * x


def owners():
    """Each kind of owner, and a way to call its function."""
    kind, module, one = type("Kind", (), dict(vars(Trainer))), types.ModuleType("m"), Trainer()
    module.double = Trainer().double
    return [(kind, kind()), (module, module), (one, one)]


@pytest.fixture(params=range(3), ids=["class", "module", "object"])
def pair(request):
    return owners()[request.param]


def test_actions_may_change_the_arguments_and_the_result(pair):
    (owner, user), errors = pair, []
    patches = Patches(errors.append)
    patches.patch(
        owner,
        "double",
        lambda call: call.kwargs.update(x=call.kwargs["x"] + 1),
        lambda call: setattr(call, "result", -call.result),
    )
    assert (user.double(x=3), errors) == (-8, [])


def test_our_errors_stay_out_of_the_job_and_its_own_go_through(pair):
    (owner, user), errors = pair, []
    Patches(errors.append).patch(owner, "double", lambda call: 1 / 0, lambda call: [][0])
    assert user.double(3) == 6
    assert list(map(type, errors)) == [ZeroDivisionError, IndexError]
    with pytest.raises(KeyError, match="the job's own"):
        user.double(None)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_patches_are_undone_in_any_order(pair, order):
    (owner, user), heard = pair, []
    before, layers = dict(vars(owner)), [Patches(pytest.fail) for _ in range(3)]
    for number, patches in enumerate(layers):
        patches.patch(owner, "double", lambda call, number=number: heard.append(number))
    for done, number in enumerate(order, 1):
        layers[number].close()
        heard.clear()
        assert user.double(3) == 6 and set(heard) == set(order[done:])
    assert dict(vars(owner)) == before


def test_a_later_patch_of_the_users_stays():
    trainer, patches = Trainer(), Patches(pytest.fail)
    patches.patch(trainer, "double", lambda call: setattr(call, "skipped", True))
    ours = trainer.double
    trainer.double = lambda x: ours(x) + 1
    patches.close()
    assert trainer.double(3) == 7


def test_a_pickle_has_no_patch():
    trainer = Trainer()
    Patches(pytest.fail).patch(trainer, "double", lambda call: setattr(call, "skipped", True))
    assert trainer.double(3) is None and b"gradwatch" not in pickle.dumps(trainer)
    assert pickle.loads(pickle.dumps(trainer)).double(3) == 6
