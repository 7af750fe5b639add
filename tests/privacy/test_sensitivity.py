"""Replacing one row moves each sum by no more than the sensitivity that the release states."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import dppca_spark as dp
from dppca_spark.kernel import bounded
from dppca_spark.kernel.groups import group_sum
from dppca_spark.kernel.rows import project
from dppca_spark.kernel.signs import Sign

N, P, K = 101, 3, 2
HOSTILE = st.one_of(
    st.floats(allow_nan=False, allow_infinity=False),
    st.sampled_from([0.0, 5e-324, 1.0, -2.0, 2.0, 63.0, 1e300, -1.7976931348623157e308]),
)
ROW = st.one_of(arrays(float, P, elements=HOSTILE), st.just(np.full(P, np.nan)))
SIGNS = [
    {},
    {"sign": "winsor", "radius": 2},
    {"sign": "quad", "radius": 0.5},
    {"sign": "ball", "radius": 1},
    {"sign": "shell", "radius": 2, "inner_radius": 1},
    {"sign": "redescending", "radius": 3, "inner_radius": 1},
    {"sign": dp.CustomSign(lambda r: 1.0 * (r <= 1), np.float32(1))},
    {"sign": dp.CustomSign(np.vectorize(lambda r: min(r, 1)), 1)},
]


@st.composite
def neighbours(draw):
    random = np.random.default_rng(draw(st.integers(0, 99)))
    # Whole numbers put many pairs exactly on the radii, and the offsets make the identity cancel.
    rows = random.integers(-1, 2, size=(N, P)) + draw(st.sampled_from([0.0, 1e9])) * random.integers(
        2, size=(N, 1)
    )
    rows[random.random(N) < 0.05] = np.nan
    other, place = rows.copy(), draw(st.integers(0, N - 1))
    rows[place], other[place] = draw(ROW), draw(ROW)
    return rows, other, random.permutation(N)


def stated(name, **options):
    steps = dp.plan(N, P, epsilon=1, delta=1e-6, standardize=True, histogram=True, **options).steps
    return next(step["sensitivity"] for step in steps if step["name"] == name)


def kendall(rows, **options):
    return dp.fit(rows, method="kendall", on_invalid="skip", **options).matrix


@given(neighbours(), st.sampled_from(SIGNS))
def test_all_pairs(tables, sign):
    moved = np.linalg.norm(kendall(tables[0], **sign) - kendall(tables[1], **sign))
    assert moved <= stated("directions", **sign)


@given(neighbours(), st.sampled_from([2, 3, 7, 40, 500]), st.sampled_from([Sign(), Sign("ball", 1.0)]))
def test_groups_of_unequal_size_with_the_dealing_fixed(tables, size, sign):
    rows, other, order = tables
    moved = np.linalg.norm(group_sum(rows, order, size, sign) - group_sum(other, order, size, sign)) / N
    assert moved <= stated("directions")


@pytest.mark.parametrize("pairs", ["all", "groups"])
@pytest.mark.parametrize("sign", [{}, {"sign": "winsor", "radius": 0.5}])
def test_the_worst_case_reaches_the_sensitivity(pairs, sign):
    rows, other = np.zeros((2, N, P))
    rows[0, 0] = other[0, 1] = 1
    a, b = (
        dp.fit(table, method="kendall", pairs=pairs, group_size=8, **sign).matrix for table in (rows, other)
    )
    assert 0.99 < np.linalg.norm(a - b) / stated("directions", **sign) <= 1


def step_sums(rows, order):
    """Each further step's sum, with some values in place of those that earlier steps release."""
    directions, scale = np.linalg.qr(np.arange(1.0, 7).reshape(P, K) ** 2)[0], np.array([1e-3, 1.0, 5.0])
    caps, labels = np.array([0.5, 1.0, 2.0**1023]), np.arange(N) % 3 - 1

    def scores(differences):
        return project(differences, None, scale, directions)

    edges = np.outer([1, 2], np.linspace(-3, 3, 6))
    return {
        "magnitudes": bounded.over_couples(bounded.magnitude_counts)(rows, order),
        "scale": bounded.over_couples(lambda d: bounded.clipped_squares(d, caps))(rows, order),
        "center_digits": bounded.digit_counts(rows, caps),
        "center": bounded.clipped_offsets(rows, np.array([0.0, 1e9, -1e308]), caps),
        "scree_magnitudes": bounded.over_couples(bounded.magnitude_counts, scores)(rows, order),
        "scree": bounded.over_couples(lambda d: bounded.clipped_squares(d, caps[:K]), scores)(rows, order),
        "histogram": bounded.cell_counts(
            project(rows, np.full(P, -1e308), scale, directions), labels, edges, 2
        ),
    }


@pytest.mark.parametrize(
    "name", ["magnitudes", "scale", "center_digits", "center", "scree_magnitudes", "scree", "histogram"]
)
@given(neighbours())
def test_each_further_step(name, tables):
    rows, other, order = tables
    change = step_sums(rows, order)[name] - step_sums(other, order)[name]
    assert np.linalg.norm(change) <= stated(name, on_invalid="skip") * (1 + 1e-15)
    if name in ("scale", "center", "scree"):
        # Without skipping, the count at the end is not released.
        assert np.linalg.norm(change[:-1]) <= stated(name) * (1 + 1e-15)


def test_the_further_steps_can_reach_their_sensitivities():
    rows, other, order = np.zeros((N, P)), np.zeros((N, P)), np.arange(N)
    rows[0], other[0] = -1e300, 8.0
    caps = np.ones(P)
    sums = {
        "magnitudes": lambda x: bounded.over_couples(bounded.magnitude_counts)(x, order),
        "scale": lambda x: bounded.over_couples(lambda d: bounded.clipped_squares(d, caps))(x, order)[:-1],
        "center": lambda x: bounded.clipped_offsets(x, 0 * caps, caps)[:-1],
    }
    for name, total in sums.items():
        assert np.linalg.norm(total(rows) - total(other)) == pytest.approx(stated(name))
