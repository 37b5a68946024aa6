import numpy as np

from sarprune.detectors.anchors import fit_anchors


def test_nine_planted_shapes_are_found_smallest_first():
    planted = np.array(
        [[4, 4], [5, 10], [14, 6], [14, 14], [12, 36], [45, 16], [40, 40], [36, 100], [130, 50]]
    )
    noise = np.exp(np.random.default_rng(0).normal(0, 0.04, (9 * 50, 2)))
    anchors = fit_anchors(np.tile(planted, (50, 1)) * noise)
    np.testing.assert_allclose(anchors, planted.reshape(3, 3, 2), rtol=0.03)


def test_one_flat_box_still_gives_nine_usable_anchors():
    assert fit_anchors(np.array([[10.0, 0.0]])) == [[[10.0, 2.0]] * 3] * 3
