import numpy as np
import pytest

from cookoff.argument_checks import resolve_seed


def test_an_integer_is_its_own_seed():
    assert [resolve_seed(value) for value in (0, np.int32(7), 2**70)] == [0, 7, 2**70]


@pytest.mark.parametrize("make_generator", [np.random.RandomState, np.random.default_rng])
def test_a_generator_gives_reproducible_31_bit_seeds_and_advances(make_generator):
    generator = make_generator(0)
    first, second = resolve_seed(generator), resolve_seed(generator)
    assert first == resolve_seed(make_generator(0)) != second
    assert 0 <= first < 2**31


@pytest.mark.parametrize("random_state", [-1, 0.5, "0"])
def test_an_invalid_random_state_is_rejected(random_state):
    with pytest.raises(ValueError, match="random_state must be None, an integer of at least 0"):
        resolve_seed(random_state)
