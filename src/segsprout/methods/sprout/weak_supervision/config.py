"""Hyperparameters of training from tags and boxes: the `weak_supervision` section of `SproutConfig`."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class WeakSupervisionConfig:
    """All hyperparameters of training from, and predicting with, tags and boxes, in the order of the stages."""

    outlined_image_count: int = 50
    """Number of boxed images in which SAM outlines the objects, to train on as masks. 0 disables SAM."""
    tags_per_labeled_image: float = 4
    """Number of images with, or without, a class's tag that are as informative as one in which it is localized. 0
    disables the redundancy test."""
    region_count: int = 32
    """Number of regions per image, which are the instances of its bag."""
    component_count: int = 128
    """Number of principal components, which is the dimension of the semantic features."""
    first_layer_weight: float = 0.4
    """Weight, in the semantic features, of the backbone's first output layer, which carries no image context. The last
    layer has weight 1."""
    min_tag_recall: float = 0.5
    """The tags of a pixel-labeled class are discarded if they are estimated to mark less than this fraction of its
    images. 0 keeps all tags."""
    border_weight: float = 0.3
    """Center prior: the weight, in regions on the image border, of a class that every image has. 1 disables it."""

    candidate_image_count: int = 32
    """Number of images per class whose regions are candidates for its initial prototype. At 0, the prototype starts
    at the mean feature of the class's images."""
    context_weight: float = 0.3
    """Fraction of an image's mean feature that is subtracted from its regions, and the scale of the training noise."""
    positive_bag_weight: float = 0.3
    """Weight of the positive-bag loss relative to the instance loss."""
    step_count: int = 250
    """Number of optimizer steps for up to `batch_size` classes. The folds share the same number."""
    learning_rate: float = 0.03
    """Peak learning rate of the prototypes."""

    fold_count: int = 3
    """Number of folds for the out-of-fold presence scores that denoise the tags. Below 2, tags are not denoised."""
    anchor_fraction: float = 1 / 3
    """Fraction of a class's expected positive images, with the highest scores, that are assumed to contain it, and
    likewise of its negative images. The noise rates are counted on those."""

    adaptation_iteration_count: int = 2
    """Number of soft k-means iterations that adapt the prototypes to an image. 0 disables the adaptation."""
    tags_per_mask: float = 20
    """Number of tagged images that weigh as much as one mask when the prototypes and the teacher are blended. 0
    disables the teacher."""
    agreement_exponent: float = 5
    """In that blend, the weight of a class's tags is multiplied by its prototype's IoU with the pixel labels to this
    power."""
    box_fill_fraction: float = 0.45
    """Minimum fraction of a box's area that is assigned to its class. 0 disables the constraint."""
    second_smoothing_weight: float = 1
    """Weight of a second smoothing of the token probabilities, in a model that has only weak supervision."""

    @property
    def inverse_temperature(self) -> float:
        """The factor on cosine similarities, which gives those of random directions unit variance."""
        return math.sqrt(self.component_count)

    @property
    def batch_size(self) -> int:
        """The number of bags per optimizer step, which is tied to the number of instances per bag."""
        return self.region_count
