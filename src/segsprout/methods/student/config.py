"""Hyperparameters of distillation. They affect only training: a student's arrays define its predictions."""

from dataclasses import dataclass

from segsprout.methods.sprout.config import TokenClassifierConfig

_TOKEN_CLASSIFIER = TokenClassifierConfig(
    hidden_size=96, step_count=1000, input_noise_std=0.4, dropout=0.1, class_balance_exponent=0.25
)


@dataclass(frozen=True, kw_only=True)
class StudentConfig:
    """All hyperparameters of distillation."""

    teacher_pixel_count: int = 30_000_000
    """The teacher labels images of about this many pixels in total, within `image_count_range`."""
    image_count_range: tuple[int, int] = (48, 400)
    held_out_fraction: float = 1 / 7
    """The fraction of those images on which the student is evaluated and calibrated, and not trained."""

    view_pixel_count: int = 50_000_000
    """The total number of pixels, as the backbone sees them, in the augmented views that train the token classifier."""
    max_views_per_image: int = 16
    max_log_zoom: float = 0.3
    max_log_gain: float = 0.15
    """Bound on the logarithm of a view's brightness factor. Images of more than three bands keep their values."""

    semantic_component_count: int = 192
    """The number of principal components that are kept of the backbone's last stage."""
    semantic_weight: float = 0.2
    """The standard deviation of those components in training. That of the earlier stages' features is 1."""
    context_weight: float = 0.4
    """The standard deviation of their mean over a wide window."""
    token_sample_count: int = 80_000
    token_classifier: TokenClassifierConfig = _TOKEN_CLASSIFIER

    pixel_sample_count: int = 300_000
    refiner_hidden_size: int = 16
    """A refiner that runs on every pixel has twice as many hidden units."""
    refiner_step_count: int = 4000
    refiner_noise_std: float = 0.05
    refiner_class_balance_exponent: float = 0.2
    min_full_resolution_gain: float = 2.0
    """The held-out agreement, in points of mean IoU, that a refiner on every pixel must gain over the faster one."""

    min_cascade_image_count: int = 1000
    """A `fast` run trains a student if it has this many unlabeled images to predict. From there on, it saves time."""
    max_cascade_iou_loss: float = 9.0
    """The run uses the student unless its `expected_iou_loss` on held-out images exceeds this. That figure treats the
    teacher's noise as signal: it is about 8 for a student that equals a `fast` teacher."""
    deferred_fraction: float = 0.04
    """In a cascade, the fraction of typical images that go to the teacher because the student is uncertain."""
    outlier_fraction: float = 0.01
    """The fraction of typical images that count as unlike the student's training images, and so go there too."""
