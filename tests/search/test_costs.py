import pytest

from cookoff.search.costs import PowerLawCost


def test_estimate_size_inverts_estimate_seconds():
    cost = PowerLawCost(size=100, seconds=2.0, exponent=1.5)
    assert cost.estimate_seconds(400) == pytest.approx(16)
    assert (cost.estimate_size(16), cost.estimate_size(-1)) == pytest.approx((400, 0))


@pytest.mark.parametrize(
    ("size", "seconds", "expected"), [(400, 16, 1.5), (400, 2, 1), (200, 200, 3), (110, 16, 2)]
)
def test_update_clips_the_exponent_and_keeps_it_below_min_growth(size, seconds, expected):
    cost = PowerLawCost(100, 2.0).update(size, seconds, min_growth=1.3)
    assert cost == pytest.approx((size, seconds, expected))
