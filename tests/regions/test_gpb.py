import cv2
import numpy as np
import pytest
from scipy.linalg import eigh

from benchmarks.sgp import plain
from segsprout.regions.gpb import apply_texton_filters, globalise, local_gradients, make_texton_filters
from segsprout.regions.gradients import compute_half_disc_gradients, smooth_with_parabolas, suppress_non_maxima
from segsprout.regions.hierarchy import calibrate_strengths
from segsprout.regions.spectral import compute_cell_affinities, compute_smallest_eigenpairs, compute_spectral_gradients


def compute_contour_probabilities(image):
    return calibrate_strengths(globalise(local_gradients(image)).max(axis=0))


@pytest.mark.parametrize("radius", [3, 5, 8])
def test_half_disc_gradients_match_the_reference_implementation(radius):
    planes = np.random.default_rng(radius).integers(0, 256, (4, 43, 21), np.uint8)
    planes[1, :41] = 0
    expected = plain.half_disc_gradients(planes, radius, 240)
    np.testing.assert_allclose(compute_half_disc_gradients(planes, radius, 240), expected, rtol=1e-3, atol=1e-5)


def test_half_discs_with_disjoint_histograms_have_distance_eight():
    y, x = np.indices((21, 21)) - 10
    is_right_half = (x > 0) | ((x == 0) & (y < 0))
    planes = np.stack([is_right_half, ~is_right_half]).astype(np.uint8)
    gradients = compute_half_disc_gradients(planes, radius=5)[:, 10, 10]
    assert gradients[[0, 4]] == pytest.approx([8, 0], abs=1e-4)


def test_smoothing_preserves_a_parabola_and_attenuates_noise():
    parabola = np.broadcast_to((np.arange(31, dtype=np.float32) - 15) ** 2, (8, 31, 31)).copy()
    smoothed = smooth_with_parabolas(parabola, normal_radius=5, tangent_radius=1.5)
    np.testing.assert_allclose(smoothed[0, 5:-5, 5:-5], parabola[0, 5:-5, 5:-5], atol=1e-3)
    noise = np.random.default_rng(0).normal(size=(8, 31, 31))
    assert smooth_with_parabolas(noise, normal_radius=5, tangent_radius=1.5).std() < 0.4


def test_non_maximum_suppression_keeps_only_the_ridge():
    gradients = np.zeros((8, 3, 5), np.float32)
    gradients[0] = [1, 2, 5, 3, 1]
    assert suppress_non_maxima(gradients).tolist() == [[0, 0, 5, 0, 0]] * 3


def test_the_34_texton_filters_have_zero_mean():
    kernels = make_texton_filters()
    assert len(kernels) == 34
    assert all(abs(kernel.sum()) < 1e-6 for kernel in kernels)


def test_cell_affinities_match_the_reference_implementation():
    rng = np.random.default_rng(0)
    thinned_mpb = (rng.random((12, 15)) * (rng.random((12, 15)) < 0.2)).astype(np.float32)
    for cell_map in (np.arange(180).reshape(12, 15), rng.permutation(180).reshape(12, 15) % 7):
        expected = plain.cell_affinities(thinned_mpb, cell_map).toarray()
        np.testing.assert_allclose(compute_cell_affinities(thinned_mpb, cell_map).toarray(), expected, rtol=1e-4)


def test_sparse_eigenpairs_match_a_dense_solver():
    thinned_mpb = np.random.default_rng(0).random((15, 20), np.float32) ** 8
    affinities = compute_cell_affinities(thinned_mpb, np.arange(300).reshape(15, 20))
    degrees = np.diag(affinities.sum(axis=1))
    expected_values, expected_vectors = eigh(degrees - affinities.toarray(), degrees, subset_by_index=(1, 6))
    eigenvalues, eigenvectors = compute_smallest_eigenpairs(affinities, 6)
    np.testing.assert_allclose(eigenvalues, expected_values, rtol=1e-4)
    np.testing.assert_allclose(np.abs(np.diag(eigenvectors.T @ degrees @ expected_vectors)), 1, atol=1e-3)


def test_spectral_gradients_favor_a_long_contour_over_a_short_fragment():
    thinned_mpb = np.zeros((30, 40), np.float32)
    thinned_mpb[:, 25] = 0.8
    thinned_mpb[13:17, 10] = 0.8
    gradients = compute_spectral_gradients(thinned_mpb, np.arange(1200).reshape(30, 40))
    assert gradients[0, 15, 24:27].max() > 3 * gradients[0, 15, 9:12].max()


def test_color_edge_is_localized():
    image = np.empty((40, 60, 3), np.uint8)
    image[:, :30] = (200, 60, 60)
    image[:, 30:] = (60, 60, 200)
    probabilities = compute_contour_probabilities(image)
    assert set(probabilities.argmax(axis=1)) <= {29, 30}
    assert probabilities[:, 29:31].min() > 0.5
    assert probabilities[:, :5].max() < 0.05


def test_texture_edge_is_detected_without_a_color_difference():
    y, x = np.indices((60, 80))
    stripes = (np.where(x < 40, x, y) // 2 % 2 * 120 + 60).astype(np.uint8)
    gradients = globalise(local_gradients(np.dstack([stripes] * 3)))[:, 30]
    orientation, column = np.unravel_index(gradients.argmax(), gradients.shape)
    assert orientation == 0
    assert abs(column - 39.5) < 4


@pytest.mark.parametrize("shape", [(1, 1), (1, 30), (7, 2), (30, 30)])
def test_constant_image_of_any_shape_has_no_contours(shape):
    probabilities = compute_contour_probabilities(np.full((*shape, 3), 90, np.uint8))
    assert probabilities.shape == shape
    assert probabilities.max() < 0.05


@pytest.mark.parametrize("shape", [(1, 40), (37, 50)])
def test_texton_filter_responses_match_direct_correlation(shape):
    gray = np.random.default_rng(0).random(shape, np.float32)
    expected = [cv2.filter2D(gray, -1, kernel, borderType=cv2.BORDER_REFLECT) for kernel in make_texton_filters()]
    np.testing.assert_allclose(apply_texton_filters(gray), expected, atol=1e-5)
