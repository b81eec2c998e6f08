"""The names and ellipses of `anypca.plot`."""

from itertools import product

import numpy as np
import pytest
from answers import assert_close_to_scale, falling, normal_rows

from anypca import PCA, plot

plt = pytest.importorskip("matplotlib.pyplot")
X = falling(90, 5, float)
FITTED = PCA(3).fit(X)
# Twelve points that are far apart, so that each has room for a name.
GRID = np.array(list(product([-3.0, -1, 1, 3], [-1.0, 0, 1])))
LETTERS = list("abcdefghijkl")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def names(ax):
    ax.figure.canvas.draw()
    return {text.get_text(): text for text in ax.texts if text.get_text()}


def assert_readable(ax):
    boxes = [text.get_window_extent() for text in names(ax).values()]
    assert all(ax.bbox.count_contains(box.corners()) == 4 for box in boxes)
    for box, text in zip(boxes, names(ax).values(), strict=True):
        assert box.padded(8).contains(*ax.transData.transform(text.xy))
    if ax.get_legend():
        boxes.append(ax.get_legend().get_window_extent())
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(boxes)


def assert_at_their_rows(ax, expected):
    found, scores = names(ax), PCA().fit_transform(GRID)
    assert set(found) == set(expected)
    for name, row in expected.items():
        assert_close_to_scale(found[name].xy, scores[row], 1e-12)


@pytest.mark.parametrize("own_axes", [False, True], ids=["new axes", "small axes"])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("name", ["breast_cancer", "wine", "iris", "diabetes"])
def test_each_name_can_be_traced_to_its_arrow(name, standardize, own_axes):
    pytest.importorskip("pandas")
    data = getattr(pytest.importorskip("sklearn.datasets"), f"load_{name}")(
        as_frame=True
    )
    fitted = PCA(2, standardize=standardize).fit(data.data)
    ax = plt.subplots()[1] if own_axes else None
    ax = plot.biplot(fitted, data.data, data.target, ax=ax)
    assert_readable(ax)
    found, d = names(ax), data.data.shape[1]
    assert len(found) >= (min(d, 8) if standardize else 2)
    arrows = [text for text in ax.texts if not text.get_text()]
    dark = [each.xy for each in arrows if each.arrow_patch.get_alpha() is None]
    assert len(arrows) == d
    assert sorted(map(tuple, dark)) == sorted(tuple(text.xy) for text in found.values())
    shafts = ax.transData.transform(np.linspace(0, dark, 50).reshape(-1, 2))
    assert not any(t.get_window_extent().count_contains(shafts) for t in found.values())
    points = ax.transData.transform(ax.collections[0].get_offsets())
    assert ax.bbox.count_contains(points) == len(points)


def test_a_note_says_what_is_left_out():
    assert not plot.circle(PCA(2).fit(GRID)).get_title("left").strip()
    for d, arrows in (30, "30 arrows"), (31, "the 30 longest of 31 arrows"):
        x = normal_rows(200, 1) + 0.01 * normal_rows(200, d, 1)
        for ax in plot.biplot(PCA(2).fit(x), x), plot.circle(PCA(2).fit(x)):
            assert 1 <= len(names(ax)) < 10
            assert ax.get_title("left") == f"Labels on {len(names(ax))} of {arrows}"


def test_chosen_features_are_all_named():
    x = normal_rows(200, 1) + 0.01 * normal_rows(200, 40, 1)
    fitted = PCA(2).fit(x)
    assert len(names(plot.biplot(fitted, x, features=range(40)))) == 40
    found = names(plot.circle(fitted, features=[7, "x3"]))
    assert list(found) == ["x7", "x3"]
    right = np.corrcoef(x[:, 3], fitted.transform(x).T)[0, 1:]
    assert_close_to_scale(found["x3"].xy, right, 1e-9)


def test_chosen_features_with_one_direction_do_not_overlap():
    x = normal_rows(200, 1) + 0.01 * normal_rows(200, 12, 1)
    ax = plot.circle(PCA(2).fit(x), features=np.arange(12))
    boxes = [text.get_window_extent() for text in names(ax).values()]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 12


def test_features_are_chosen_by_their_labels():
    table = pytest.importorskip("pandas").DataFrame(X, columns=[4, 3, 2, 1, 0])
    found = names(plot.circle(PCA(2).fit(table), features=[4]))
    right = np.corrcoef(X[:, 0], FITTED.transform(X).T)[0, 1:3]
    assert_close_to_scale(found["4"].xy, right, 1e-9)


@pytest.mark.parametrize(("ellipses", "fraction"), [(True, 0.95), (0.5, 0.5)])
def test_an_ellipse_holds_its_fraction_of_a_group(backend, ellipses, fraction):
    z, groups = normal_rows(20_000, 2), np.arange(20_000) % 2
    x = np.where(groups[:, None], z @ [[3, 2], [0, 0.5]] + 9, z @ [[1, -1], [0, 2]])
    fitted = PCA().fit(x)
    ax = plot.scores(fitted, backend(x), groups, ellipses=ellipses)
    ax.figure.canvas.draw()
    pixels = ax.transData.transform(fitted.transform(x))
    handles = ax.get_legend().legend_handles
    for group, (ellipse, handle) in enumerate(zip(ax.patches, handles, strict=True)):
        inside = ellipse.contains_points(pixels[groups == group], radius=0)
        assert abs(inside.mean() - fraction) < 0.015  # three standard errors
        assert_close_to_scale(ellipse.get_edgecolor(), handle.get_color(), 0)


def test_which_groups_get_an_ellipse():
    for color, count in (
        (None, 1),
        (["pair"] * 2 + ["rest"] * 88, 1),
        ([f"g{i % 30}" for i in range(90)], 19),  # but not the pooled groups
    ):
        for draw in plot.scores, plot.biplot:
            ax = draw(FITTED, X, color, ellipses=0.9999)
            ax.figure.canvas.draw()
            assert len(ax.patches) == count
            for box in (each.get_window_extent() for each in ax.patches):
                assert ax.bbox.count_contains(box.corners()) == 4


def legend_of(ax):
    legend = ax.get_legend()
    entries = zip(legend.get_texts(), legend.legend_handles, strict=True)
    return {text.get_text(): tuple(dot.get_color()) for text, dot in entries}


def test_a_missing_group_is_grey_and_has_no_ellipse():
    pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")
    for some, right in (["b", None, "a"], ["a", "b"]), ([2, None, 1], ["1", "2"]):
        column = some * 30
        for color in (
            column,
            [np.nan if each is None else each for each in column],
            pd.array(column),
            pd.Categorical(column),
            pl.Series(column),
        ):
            ax = plot.scores(FITTED, X, color, ellipses=True)
            assert list(legend_of(ax)) == [*right, "missing"]
            assert len(ax.patches) == 2
            is_grey = (ax.collections[0].get_facecolors()[:, :3] == 0.7).all(axis=1)
            grey = np.sort(ax.collections[0].get_offsets()[is_grey, 0])
            assert_close_to_scale(grey, np.sort(FITTED.transform(X)[1::3, 0]), 1e-12)
            plt.close("all")


def test_a_category_has_one_colour_in_all_panels():
    color = pytest.importorskip("pandas").Categorical(list("abc") * 30, list("cab"))
    whole = legend_of(plot.scores(FITTED, X, color))
    assert list(whole) == list("cab")
    part = legend_of(plot.scores(FITTED, X[color != "a"], color[color != "a"]))
    assert part == {name: whole[name] for name in "cb"}


@pytest.mark.parametrize("own_axes", [False, True])
@pytest.mark.parametrize("draw", [plot.scores, plot.biplot])
def test_points_get_their_labels(backend, draw, own_axes):
    ax = plt.subplots()[1] if own_axes else None
    ax = draw(PCA().fit(GRID), backend(GRID), labels=LETTERS, ax=ax)
    assert_readable(ax)
    for arrow in [text for name, text in names(ax).items() if name.startswith("x")]:
        arrow.remove()
    assert_at_their_rows(ax, {name: row for row, name in enumerate(LETTERS)})


def test_labels_as_users_have_them():
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame(GRID, LETTERS)
    some = pd.Series(
        [r"$\nonsense$", None, np.nan, "", pd.NA, "f"] + [None] * 6, LETTERS
    )
    days = pd.date_range("2020-01-01", periods=12)
    for x, labels, expected in (
        (table, True, {name: row for row, name in enumerate(LETTERS)}),
        (GRID, True, {str(row): row for row in range(12)}),
        (table, (table[0] == 3)[::-1], {"j": 9, "k": 10, "l": 11}),
        (table, some[::-1], {r"$\nonsense$": 0, "f": 5}),
        (GRID, days.where(days.day == 2), {"2020-01-02": 1}),
        (table.set_axis(days), days.day == 2, {"2020-01-02": 1}),
        (table.set_index([LETTERS, LETTERS]), days.day == 2, {"('b', 'b')": 1}),
        (GRID, pd.array([None, True] + [False] * 10, "boolean"), {"1": 1}),
        (GRID, ["None", np.nan] + [""] * 10, {"None": 0}),
        (GRID, np.ma.masked_greater(np.arange(12), 0), {"0": 0}),
        (GRID, False, {}),
    ):
        assert_at_their_rows(plot.scores(PCA().fit(GRID), x, labels=labels), expected)


def test_a_crowd_is_labelled_from_the_outside():
    x = normal_rows(50_000, 2)
    x[123] = 20
    ax = plot.scores(PCA().fit(x), x, labels=True)
    assert_readable(ax)
    assert "123" in names(ax)
    assert ax.get_title("right").endswith(f"samples, {len(names(ax))} of 50,000 labels")
    # Most rows are not drawn, but those that the user singles out are.
    for row in range(5):
        assert list(
            names(plot.scores(PCA().fit(x), x, labels=x[:, 0] == x[row, 0]))
        ) == [str(row)]


@pytest.mark.parametrize(
    ("draw", "options", "cause"),
    [
        (plot.scores, {"ellipses": 95}, "between 0 and 1"),
        (plot.scores, {"ellipses": True, "color": X[:, 0]}, "need groups"),
        (plot.scores, {"ellipses": True, "components": (0, 1, 2)}, "two components"),
        (plot.scores, {"labels": True, "components": (0, 1, 2)}, "two components"),
        (plot.biplot, {"labels": ["a"]}, "labels has 1 entries"),
        (plot.biplot, {"features": ["x9"]}, "got .'x9'"),
        (plot.biplot, {"features": []}, "must name some"),
    ],
)
def test_a_refusal_leaves_no_figure(draw, options, cause):
    with pytest.raises(ValueError, match=cause):
        draw(FITTED, X, **options)
    assert not plt.get_fignums()
