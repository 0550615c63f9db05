"""Hyperparameters of the sprout method, and the presets that `--quality` selects.

`SproutConfig` holds every tuned value and is saved whole with the model. To change one, pass a modified copy to `fit`:

    config = QUALITY_PRESETS["balanced"].replace_field("smoothing.alpha", 0)

A renamed or removed field needs a migration in `serialization.py`. Filter definitions, sample size limits and
numerical guards are not tuned, and stay in the modules that use them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from segsprout.methods.base import Quality
from segsprout.methods.sprout.weak_supervision.config import WeakSupervisionConfig


@dataclass(frozen=True, kw_only=True)
class BackbonePass:
    """One forward pass of a DINOv2 backbone over an image."""

    model_size: str
    """Name of the checkpoint: "small" or "base"."""
    patch_count: int
    """Number of patches for an image of 400×400 pixels. It follows the image's side, from a quarter to twice this."""
    keep_percentages: tuple[int, ...]
    """Number of tokens that enter each backbone stage after token merging, as a percentage of the patches."""
    is_flipped: bool = False
    """Whether the backbone receives the horizontally flipped image."""
    small_image_merge_exponent: float = 1
    """Reduces token merging in small images, where it costs more accuracy. At 1, a small image is merged only down to
    the token counts of a 400×400 image; at 0, it is merged by the same percentages."""


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """Backbone passes, and the PCA that reduces their output to token features."""

    passes: tuple[BackbonePass, ...]
    """The backbone architecture. The outputs of all passes are concatenated on the tokens of the first."""
    component_count: int = 192
    """Number of principal components, which is the dimension of the token features."""
    layer_weights: tuple[float, ...] = (0.5, 0.7, 1.0)
    """Standard deviation to which the features of each backbone output layer are scaled before the PCA."""


@dataclass(frozen=True, kw_only=True)
class TokenClassifierConfig:
    """The token stream: a multilayer perceptron (MLP) that maps token features to class probabilities."""

    augmented_image_count: int = 15
    """Approximate number of flipped and cropped copies, divided equally among the pixel-labeled images."""
    hidden_size: int = 256
    step_count: int = 600
    """Number of optimizer steps for a small training set. It grows with the square root of a larger one."""
    input_noise_std: float = 0.9
    """Standard deviation of the Gaussian noise on the token features, whose mean variance is 1."""
    dropout: float = 0.3
    class_balance_exponent: float = 0.35
    """Samples are weighted by their class frequency to the power of minus this value, in the pixel stream too."""


@dataclass(frozen=True, kw_only=True)
class SmoothingConfig:
    """Label propagation between the tokens of one image."""

    inverse_temperature: float = 7.0
    """The affinity of two tokens is exp(this × their cosine similarity). Interactive correction uses it too."""
    alpha: float = 0.6
    """Weight of the propagated probabilities against a token's initial ones. 0 disables smoothing."""


@dataclass(frozen=True, kw_only=True)
class ScribbleConfig:
    """Conversion of scribbles to token labels."""

    composition_ridge: float = 0.4
    """Shrinks the estimated class composition of a scribbled token toward a pure one. Infinity makes it pure."""


@dataclass(frozen=True, kw_only=True)
class SelfTrainingConfig:
    """Retraining of the token classifier on pseudo-labels for the images without a mask."""

    student_noise_std: float = 1.25
    """Input noise of the retrained classifier. More than its teacher had keeps it from copying the teacher's errors."""
    class_prior_exponent: float = 0.3
    """The pseudo-labels of classes without a mask are reweighted by their predicted area to this power."""
    rare_class_logit_bias: float = 2.5
    """During pseudo-labeling, a class that is labeled in n images gains this logit divided by n. Without it, such a
    class would be pseudo-labeled, and then learned, as a class with more labels."""
    max_class_image_fraction: float = 1 / 3
    """Masks are self-trained on only if the median class is in less than this fraction of the labeled images."""


@dataclass(frozen=True, kw_only=True)
class CoarseDecoderConfig:
    """Joint bilateral upsampling of the token probabilities, and the per-image Gaussian color model."""

    bilateral_color_scale: float = 20.0
    """Distance in 8-bit Lab units between a pixel and a patch's mean color at which the patch's weight halves."""
    color_weight: float = 0.25
    """Factor on the color log-likelihood when it is added to the log-probabilities. 0 disables the color model."""
    max_color_log_ratio: float = 5.0
    """Maximum by which a class's color log-likelihood can fall below that of the most likely class."""
    sharpening_exponent: float = 4
    """Power of the probabilities that serve as labels, for the color model and in self-training."""


@dataclass(frozen=True, kw_only=True)
class PixelStreamConfig:
    """The two MLPs on the filter responses of all bands, and their weights against the token stream."""

    hidden_size: int = 32
    step_count: int = 500
    classifier_noise_std: float = 0.5
    """Standard deviation of the Gaussian noise on the standardized inputs of the pixel classifier."""
    refiner_weight: float = 0.5
    """Factor on the residual that the refiner adds to the token stream's scores. 0 disables the refiner."""
    selection_penalty: float = 0.1
    """Held-out mean IoU, from 0 to 1, that a pixel weight must gain per unit of distance from its default."""
    two_image_pixel_weight: float = 0.3
    """Minimum default weight of the pixel classifier if the scribbles are in exactly two images."""
    two_image_selection_penalty: float = 0.3
    """Replaces `selection_penalty` in that case."""
    confident_probability: float = 0.6
    """If the pixel classifier has no weight, a patch is labeled whole where it and its 8 neighbors predict one class,
    and no other class reaches 1 minus this, relative to the fraction of a token that it typically fills."""


@dataclass(frozen=True, kw_only=True)
class CorrectionConfig:
    """The kernel regression that corrects a prediction by the image's own scribbles."""

    ridge: float = 0.3
    radius: float = 0.2
    """Distance, as a fraction of the image's side, at which a scribble's effect has fallen to 1/e."""


@dataclass(frozen=True, kw_only=True)
class SproutConfig:
    """All hyperparameters of the sprout method, grouped by component.

    A model stores its configuration, so a later change of a default does not change its predictions.
    """

    encoder: EncoderConfig
    token_classifier: TokenClassifierConfig = TokenClassifierConfig()
    smoothing: SmoothingConfig = SmoothingConfig()
    scribbles: ScribbleConfig = ScribbleConfig()
    self_training: SelfTrainingConfig = SelfTrainingConfig()
    coarse_decoder: CoarseDecoderConfig = CoarseDecoderConfig()
    pixel_stream: PixelStreamConfig = PixelStreamConfig()
    weak_supervision: WeakSupervisionConfig = field(default_factory=WeakSupervisionConfig)
    correction: CorrectionConfig = CorrectionConfig()

    def replace_field(self, path: str, value: Any) -> "SproutConfig":
        """Return a copy in which the field at the dotted `path`, such as "smoothing.alpha", is `value`."""
        config: SproutConfig = _replace_nested_field(self, path, value)
        return config


def _replace_nested_field(section: Any, path: str, value: Any) -> Any:
    """Apply `dataclasses.replace` at each level of `path`."""
    name, _, remaining_path = path.partition(".")
    if remaining_path:
        value = _replace_nested_field(getattr(section, name), remaining_path, value)
    return replace(section, **{name: value})


QUALITY_PRESETS: Mapping[Quality, SproutConfig] = {
    "fast": SproutConfig(
        encoder=EncoderConfig(
            passes=(BackbonePass(model_size="small", patch_count=700, keep_percentages=(70, 48, 36, 30, 26)),),
        ),
        token_classifier=TokenClassifierConfig(augmented_image_count=10, hidden_size=192, step_count=400),
        pixel_stream=PixelStreamConfig(hidden_size=24, step_count=300),
        weak_supervision=WeakSupervisionConfig(outlined_image_count=0),
    ),
    "balanced": SproutConfig(
        encoder=EncoderConfig(
            passes=(
                BackbonePass(
                    model_size="small",
                    patch_count=1550,
                    keep_percentages=(75, 52, 41, 34, 29),
                    small_image_merge_exponent=0.75,
                ),
            ),
        ),
    ),
    "best": SproutConfig(
        encoder=EncoderConfig(
            passes=(
                BackbonePass(model_size="small", patch_count=2400, keep_percentages=(90, 75, 62, 55, 50)),
                BackbonePass(
                    model_size="base", patch_count=1550, keep_percentages=(75, 52, 41, 34, 29), is_flipped=True
                ),
            ),
            component_count=256,
        ),
        token_classifier=TokenClassifierConfig(augmented_image_count=25, hidden_size=384),
        pixel_stream=PixelStreamConfig(hidden_size=96, step_count=1200),
    ),
}
