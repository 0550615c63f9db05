"""The components of the sprout method, on synthetic features and without the backbone."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from segsprout.core.errors import UnreadableImageError
from segsprout.imaging.decoded import DecodedImage
from segsprout.imaging.sources import ArrayImage
from segsprout.methods.sprout.augmentation import augment_images
from segsprout.methods.sprout.bands import select_bands
from segsprout.methods.sprout.bilateral_upsampling import PROBABILITY_FLOOR
from segsprout.methods.sprout.coarse_decoder import ColorMap
from segsprout.methods.sprout.config import QUALITY_PRESETS
from segsprout.methods.sprout.encoder import TokenFeatures
from segsprout.methods.sprout.ignore_regions import (
    IGNORE_CLASS_ID,
    extract_ignored_samples,
    predict_annotation_probability,
)
from segsprout.methods.sprout.interactive_correction import correct_with_scribbles
from segsprout.methods.sprout.pixel_decoder import PixelBatch, PixelDecoder, PixelMap
from segsprout.methods.sprout.pixel_features import ScaleSpace
from segsprout.methods.sprout.pixel_training import SampledImage, sample_labeled_pixels
from segsprout.methods.sprout.postprocessing import remove_small_components
from segsprout.methods.sprout.scribbles import estimate_composition, measure_composition
from segsprout.methods.sprout.self_training import generate_pseudo_labels
from segsprout.methods.sprout.token_samples import (
    TokenSamples,
    compute_token_class_areas,
    reweight_classes,
)
from segsprout.solvers.mlp import MLPClassifier
from segsprout.solvers.pca import PCATransform

CONFIG = QUALITY_PRESETS["balanced"]


def make_tokens(features, patch_to_token):
    features = np.asarray(features, np.float32)
    return TokenFeatures(features=features, patch_to_token=np.asarray(patch_to_token), embedding=features[0])


def make_color_map(rgb, grid_shape, config=CONFIG):
    return ColorMap.from_image(rgb, grid_shape, config.coarse_decoder)


def make_sampled_image(tokens, rgb):
    color_map = make_color_map(rgb, tokens.patch_to_token.shape)
    pixels = PixelBatch(np.zeros((0, 0), np.float32), color_map.gather_colors(color_map.sample_pixel_indices()))
    return SampledImage(image_name="", tokens=tokens, uniform_pixels=pixels)


def make_identity_classifier(class_count):
    """Return a classifier whose probabilities are the softmax of its input, for inputs above -50."""
    identity = np.eye(class_count, dtype=np.float32)
    return MLPClassifier(
        hidden_weight=identity,
        hidden_bias=np.full(class_count, 50, np.float32),
        output_weight=identity,
        output_bias=np.zeros(class_count, np.float32),
    )


def test_augmentation_yields_the_image_its_flip_and_alternately_flipped_corner_crops():
    pixels = np.random.default_rng(0).integers(0, 256, (10, 20, 3), np.uint8)
    augmented_images = augment_images([ArrayImage("", pixels)], total_count=6)
    expected = [
        pixels,
        np.fliplr(pixels),
        pixels[:8, :16],
        np.fliplr(pixels[2:, 4:]),
        pixels[:8, 4:],
        np.fliplr(pixels[2:, :16]),
        pixels[:6, :13],
    ]
    assert [image.read().tolist() for image in augmented_images] == [array.tolist() for array in expected]


def test_different_crops_do_not_share_a_cache_key():
    image = ArrayImage("", np.zeros((10, 20, 3), np.uint8))
    assert len({augmented.digest for augmented in augment_images([image], total_count=9)}) == 10


def test_token_class_areas_skip_ignored_pixels():
    label_map = np.array([[4, 4, 9, 255], [4, 9, 9, 255]], np.uint8)
    class_ids, class_areas = compute_token_class_areas(label_map, np.array([[1, 0]]))
    assert class_ids.tolist() == [4, 9]
    assert (label_map.size * class_areas).tolist() == [[0, 2], [3, 1]]


def test_class_balance_exponent_of_1_gives_every_class_the_same_weight():
    soft_labels = np.array([[1, 0], [1, 0], [0.9, 0.1]])
    targets, weights = reweight_classes(soft_labels, np.array([5.0, 3.0, 1.0]), exponent=1)
    assert weights @ targets == pytest.approx([1, 1], abs=0.01)


def test_subsampling_keeps_rare_classes_and_the_total_weight_of_each_class():
    one_hot_labels = np.eye(2)[[1] * 10 + [0] * 4990]
    samples = TokenSamples.from_class_areas("", np.zeros((5000, 1)), np.arange(2), one_hot_labels)
    subsample = samples.subsample(500, np.random.default_rng(0))
    assert subsample.soft_labels.sum(axis=0).tolist() == [490, 10]
    assert subsample.weights @ subsample.soft_labels == pytest.approx([4990, 10], rel=0.1)


def correct_row_of_tokens(features, probabilities, purity):
    """Correct a row of tokens by a scribble of class 1 on the first, and return their probabilities of that class."""
    tokens = make_tokens(features, np.arange(len(features))[None].repeat(100, axis=0))
    scribbles = np.full((100, len(features)), 255, np.uint8)
    scribbles[0, 0] = 1
    probabilities = np.tile(np.float32(probabilities), (len(features), 1))
    decoder = PixelDecoder(config=CONFIG, class_purities=np.float32([1, purity]))
    pixel_map = PixelMap(make_color_map(np.zeros((*scribbles.shape, 3), np.uint8), scribbles.shape), None)
    return correct_with_scribbles(probabilities, np.arange(2), tokens, scribbles, decoder, pixel_map)[1][:, 1]


def test_correction_changes_only_nearby_tokens_that_are_similar_to_the_scribbled_one():
    corrected = correct_row_of_tokens(np.eye(2)[[0, 0, 1] + [0] * 97], [0.9, 0.1], purity=1)
    assert corrected[:2].min() > 0.7
    assert corrected[[2, 99]] == pytest.approx([0.1, 0.1], abs=0.01)


def test_scribble_that_agrees_with_the_prediction_changes_nothing():
    assert correct_row_of_tokens(np.eye(2)[[0, 0, 1]], [0.4, 0.6], purity=1) == pytest.approx([0.6] * 3)


def test_scribble_on_a_thin_class_does_not_raise_it_above_its_typical_fraction():
    assert correct_row_of_tokens(np.eye(2)[[0, 0, 1]], [0.7, 0.3], purity=0.25) == pytest.approx([0.3] * 3)


def test_masks_show_the_composition_of_the_tokens_around_each_class():
    class_areas = np.array([[4, 0], [4, 0], [3, 1]], np.float32)
    samples = TokenSamples.from_class_areas("", np.zeros((3, 1)), np.array([0, 5]), class_areas)
    expected = [[10.25 / 11, 0.75 / 11, 0], [0.75, 0.25, 0], [0, 0, 1]]
    assert measure_composition([samples], np.array([0, 5, 9])) == pytest.approx(np.array(expected))


def test_composition_is_recovered_from_a_noisy_pixel_classifier_and_not_from_an_uninformative_one():
    composition = np.array([[1, 0], [0.7, 0.3]])
    responses = np.array([[0.9, 0.1], [0.2, 0.8]])
    assert estimate_composition(responses, composition @ responses, ridge=0.01) == pytest.approx(composition, abs=0.01)
    uninformative = np.full((2, 2), 0.5)
    assert estimate_composition(uninformative, uninformative, ridge=0.01) == pytest.approx(np.eye(2), abs=0.01)


def compute_spline_weights(pixel_index, pixel_count, patch_count):
    """Return the quadratic B-spline weights of the patches -1 to `patch_count` on an axis, and clamped indices."""
    patch_indices = np.arange(-1, patch_count + 1)
    distances = np.abs((pixel_index + 0.5) * patch_count / pixel_count - patch_indices - 0.5)
    weights = np.where(distances < 0.5, 0.75 - distances**2, np.maximum(1.5 - distances, 0) ** 2 / 2)
    return weights, np.clip(patch_indices, 0, patch_count - 1)


@pytest.mark.parametrize("color_scale", [20, 5])
@pytest.mark.parametrize("shape", [(23, 31), (40, 17), (3, 4)])
def test_bilateral_upsampling_matches_the_direct_formula(shape, color_scale):
    config = CONFIG.replace_field("coarse_decoder.bilateral_color_scale", color_scale)
    rng = np.random.default_rng(0)
    grid_shape = (5, 6)
    color_map = make_color_map(rng.integers(0, 256, (*shape, 3), np.uint8), grid_shape, config)
    patch_values = rng.random((*grid_shape, 3))
    pixel_indices = color_map.list_patch_pixels(np.ones(grid_shape, bool))
    assert sorted(pixel_indices) == list(range(shape[0] * shape[1]))

    expected = []
    for y, x in zip(*np.divmod(pixel_indices, shape[1]), strict=True):
        weights_y, rows = compute_spline_weights(y, shape[0], grid_shape[0])
        weights_x, columns = compute_spline_weights(x, shape[1], grid_shape[1])
        color_differences = color_map.patch_colors[np.ix_(rows, columns)] - color_map.channels[y, x]
        squared_distances = (color_differences[..., :3] ** 2).sum(axis=2)
        weights = np.outer(weights_y, weights_x) / (color_scale**2 + squared_distances)
        expected.append(np.tensordot(weights, patch_values[np.ix_(rows, columns)]) / weights.sum() + PROBABILITY_FLOOR)

    actual = color_map.gather_colors(pixel_indices).upsampler.upsample_probabilities(patch_values).T
    assert actual == pytest.approx(np.array(expected), rel=1e-3)


def test_decoder_moves_a_boundary_from_the_patch_edge_to_the_color_edge():
    rgb = np.empty((24, 48, 3), np.uint8)
    rgb[:, :21] = (200, 40, 40)
    rgb[:, 21:] = (40, 40, 200)
    patch_probabilities = np.empty((3, 6, 2), np.float32)
    patch_probabilities[:, :3] = (0.9, 0.1)
    patch_probabilities[:, 3:] = (0.1, 0.9)
    labels = (
        PixelDecoder(config=CONFIG, class_purities=np.ones(2))
        .decode(PixelMap(make_color_map(rgb, (3, 6)), None), patch_probabilities)
        .class_indices
    )
    assert (labels == (np.arange(48) >= 21)).all()


@pytest.mark.parametrize("shape", [(1, 1), (3, 30), (23, 17)])
def test_pixel_features_match_differences_of_shifted_arrays(shape):
    bands = np.random.default_rng(0).normal(size=(*shape, 2)).astype(np.float32)
    scale_space = ScaleSpace.from_bands(bands, PCATransform(np.eye(2, dtype=np.float32), np.zeros(2, np.float32)))
    levels = scale_space.levels.astype(float)
    responses = list(-np.diff(levels, axis=0).reshape(-1, *shape))
    for level, step in zip(levels[1:5, 0], (1, 1, 2, 4), strict=True):
        padded = np.pad(level, step, "edge")
        (nw, n, ne), (w, center, e), (sw, s, se) = (
            [padded[y : y + shape[0], x : x + shape[1]] for x in (0, step, 2 * step)] for y in (0, step, 2 * step)
        )
        mixed = (nw + se - ne - sw) / 4
        hessians = np.moveaxis([[w + e - 2 * center, mixed], [mixed, n + s - 2 * center]], (0, 1), (2, 3))
        low, high = np.moveaxis(np.linalg.eigvalsh(hessians), 2, 0)
        responses += [e - w, s - n, w + e - n - s, 2 * high, 2 * low, np.hypot(e - w, s - n)]

    features = scale_space.gather_features(np.arange(shape[0] * shape[1], dtype=np.int32)).reshape(-1, *shape)

    assert features[:4] == pytest.approx(np.concatenate(levels[[1, 4]]))
    assert features[4:] * np.abs(features[4:]) == pytest.approx(np.array(responses), abs=1e-4)


def test_scale_space_levels_are_gaussians_of_the_stated_widths():
    bands = np.zeros((256, 256, 1), np.float32)
    bands[:, 128:] = 1
    levels = ScaleSpace.from_bands(bands, PCATransform(np.ones((1, 1), np.float32), np.zeros(1, np.float32))).levels
    for level, sigma in zip(levels[1:, 0], (1, 2, 4, 8, 20), strict=True):
        assert level == pytest.approx(gaussian_filter(bands[..., 0], sigma), abs=0.02)


def test_sampled_pixels_favor_a_small_class_and_their_weights_sum_to_the_class_areas():
    label_map = np.zeros((400, 400), np.uint8)
    label_map[:100] = 255
    label_map[200:210, :40] = 7
    indices, weights = sample_labeled_pixels(label_map, 2000, np.random.default_rng(0))
    labels = label_map.ravel()[indices]
    assert set(labels.tolist()) == {0, 7}
    assert np.mean(labels == 7) > 0.05
    assert [weights[labels == 0].sum(), weights[labels == 7].sum()] == pytest.approx([0.7475, 0.0025], rel=0.15)


def test_gray_and_color_stand_in_for_each_other_but_not_for_more_bands():
    rgb = np.full((2, 2, 3), 9, np.uint8)
    gray = DecodedImage(rgb, np.full((2, 2, 1), 9.25, np.float32))
    assert select_bands(gray, 1) is gray.bands
    assert np.array_equal(select_bands(gray, 3), rgb)
    assert select_bands(DecodedImage(rgb, rgb), 1).shape == (2, 2, 1)
    with pytest.raises(UnreadableImageError, match="has 1 band, but the labelled images have 8"):
        select_bands(gray, 8)


def generate_soft_labels(image, is_scribble_only):
    classifier = make_identity_classifier(2)
    return generate_pseudo_labels(
        [image],
        (),
        classifier,
        PixelDecoder(config=CONFIG, class_purities=np.ones(2)),
        np.full(2, is_scribble_only),
        np.eye(2),
    ).soft_labels


@pytest.mark.parametrize(("is_scribble_only", "expected"), [(True, [0, 1, 0]), (False, [0, 1, 1])])
def test_ambiguous_token_is_pseudo_labeled_as_the_larger_class_only_from_scribbles(is_scribble_only, expected):
    tokens = make_tokens([[9, -9], [-9, 9], [-4.1, -4]], [[0] * 14 + [1] * 3 + [2] * 3])
    image = make_sampled_image(tokens, np.full((8, 160, 3), 128, np.uint8))
    assert generate_soft_labels(image, is_scribble_only).argmax(axis=1).tolist() == expected


@pytest.mark.parametrize("edge_x", [35, 45])
def test_soft_label_of_a_boundary_token_follows_the_pixel_colors(edge_x):
    rgb = np.zeros((400, 80, 3), np.uint8)
    rgb[:, edge_x:] = (200, 60, 60)
    # The middle token covers x from 30 to 50.
    tokens = make_tokens([[9, -9], [-4, -4], [-9, 9]], np.tile([0, 0, 0, 1, 1, 2, 2, 2], (40, 1)))
    soft_labels = generate_soft_labels(make_sampled_image(tokens, rgb), is_scribble_only=False)
    assert soft_labels[:, 0] == pytest.approx([1, (edge_x - 30) / 20, 0], abs=0.1)


@pytest.mark.parametrize(("purity", "is_block_kept"), [(1, False), (0.5, True)])
def test_small_uncertain_components_are_removed_but_confident_ones_and_thin_lines_are_kept(purity, is_block_kept):
    expected = np.eye(12, dtype=np.uint16)
    confidence = np.full((12, 12), 0.6, np.float32)
    expected[1, 9] = 2
    confidence[1, 9] = 0.99
    labels = expected.copy()
    labels[8:10, 1:3] = labels[11, 5] = labels[0, 6] = 1
    expected[8:10, 1:3] = is_block_kept
    remove_small_components(labels, confidence, patch_count=4, class_purities=np.array([1, purity, 1]))
    assert np.array_equal(labels, expected)


def test_ignored_pixels_of_a_mask_become_samples_of_the_ignore_class():
    tokens = make_tokens(np.eye(2), [[0, 1]])
    samples = extract_ignored_samples("", tokens, np.array([[0, 255, 255, 65535]], np.uint16))
    assert samples.class_ids.tolist() == [IGNORE_CLASS_ID]
    assert samples.features.tolist() == [[0, 1]]
    assert samples.weights.tolist() == [0.25]


def test_annotation_probability_is_low_only_for_patches_of_the_ignore_class():
    tokens = make_tokens(12 * np.eye(3), [[2, 0, 1]])
    assert predict_annotation_probability(tokens, make_identity_classifier(3))[0] == pytest.approx([0, 1, 1], abs=0.01)
