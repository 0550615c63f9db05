"""A multilayer perceptron (MLP) classifier with one hidden layer, trained by AdamW on noisy inputs.

With few annotated images, a classifier overfits to those images instead of learning their classes. Gaussian input
noise, as strong as the inputs themselves, regularizes it: only the directions in which the classes are far apart remain
informative.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.jit import jit_compile
from segsprout.solvers.adam import AdamOptimizer

_PEAK_LEARNING_RATE = 4e-3
_WEIGHT_DECAY = 0.05

_RANDOM_POOL_BATCHES = 16
"""Noise and dropout masks are sliced from pools of this many batches: sampling them anew costs more than a step."""
_MIN_SHIFTED_LOGIT = -20
"""Keeps probabilities, and the gradients computed from them, out of the slow subnormal range."""

_STORED_KEYS = {
    "hidden_weight": "first",
    "hidden_bias": "first_bias",
    "output_weight": "second",
    "output_bias": "second_bias",
}
"""The key of each `MLPClassifier` field in a saved model. The keys are part of the file format."""


@dataclass(frozen=True)
class MLPClassifier:
    """Computes logits = relu(features @ hidden_weight + hidden_bias) @ output_weight + output_bias.

    For D features, K hidden units and C classes, the float32 fields have shapes (D, K), (K,), (K, C) and (C,).
    """

    hidden_weight: Array
    hidden_bias: Array
    output_weight: Array
    output_bias: Array

    def predict_proba(self, features: Array) -> Array:
        """Return (N, C) float32 class probabilities for (N, D) float32 `features`."""
        activations = features @ self.hidden_weight
        _add_bias_and_relu(activations, self.hidden_bias)
        return softmax_in_place(activations @ self.output_weight + self.output_bias)

    def to_arrays(self) -> dict[str, Array]:
        """Return the parameters under their keys in a saved model."""
        return {key: getattr(self, field_name) for field_name, key in _STORED_KEYS.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "MLPClassifier":
        """Rebuild a classifier from the result of `to_arrays`."""
        return cls(**{field_name: arrays[key] for field_name, key in _STORED_KEYS.items()})


def softmax_in_place(logits: Array) -> Array:
    """Overwrite each row of (N, C) float32 `logits` with its softmax, and return the same array."""
    _subtract_row_maxima(logits)
    np.exp(logits, out=logits)
    _divide_by_row_sums(logits)
    return logits


def fit_mlp(
    features: Array,
    targets: Array,
    sample_weights: Array,
    *,
    step_count: int,
    hidden_size: int = 32,
    batch_size: int = 256,
    input_noise_std: float = 0.0,
    dropout: float = 0.0,
    log_prior: Array | None = None,
    random_state: int = 0,
) -> MLPClassifier:
    """Fit a classifier by minimizing the cross-entropy with soft targets.

    The optimizer is AdamW with a linear warm-up and cosine decay of the learning rate.

    Args:
        features: (N, D) float32.
        targets: (N, C) float32 soft labels, whose rows sum to 1.
        sample_weights: (N,) non-negative. Mini-batches are sampled with replacement in proportion to these.
        step_count: Number of optimizer steps.
        hidden_size: Number of hidden units.
        batch_size: Number of samples in each step.
        input_noise_std: Standard deviation of the Gaussian noise that is added to `features`, in their units.
        dropout: Probability that a hidden unit is zeroed in a training step.
        log_prior: (N, C) log probabilities that are added to the logits during training, so that the classifier learns
            a residual correction to them.
        random_state: Seed for the initial weights, the mini-batches, the noise and the dropout.
    """
    if not len(features) == len(targets) == len(sample_weights) or not sample_weights.sum() > 0:
        raise ValueError(
            f"got {len(features)} rows of features, {len(targets)} targets and {len(sample_weights)} sample_weights "
            f"that sum to {sample_weights.sum()}; expected equal counts and a positive sum"
        )
    rng = np.random.default_rng(random_state)
    feature_count = features.shape[1]

    # The parameters are views of one flat array, and so are their gradients, so that one call updates them all.
    initial_parameters = _initialize_parameters(feature_count, hidden_size, targets.shape[1], rng)
    shapes = [parameter.shape for parameter in initial_parameters]
    flat_parameters = np.concatenate([parameter.ravel() for parameter in initial_parameters])
    flat_gradients = np.zeros_like(flat_parameters)
    classifier = _view_as_classifier(flat_parameters, shapes)
    gradients = _view_as_classifier(flat_gradients, shapes)
    optimizer = AdamOptimizer(
        flat_parameters, step_count=step_count, learning_rate=_PEAK_LEARNING_RATE, weight_decay=_WEIGHT_DECAY
    )

    cumulative_weights = np.cumsum(sample_weights, dtype=np.float64)
    batches = np.searchsorted(cumulative_weights, rng.random((step_count, batch_size)) * cumulative_weights[-1])
    pool_rows = _RANDOM_POOL_BATCHES * batch_size
    noise_pool = rng.standard_normal(pool_rows * feature_count, np.float32) * np.float32(input_noise_std)
    dropout_pool = (rng.random(pool_rows * hidden_size, np.float32) >= dropout) / np.float32(1 - dropout)
    noise_size, dropout_size = batch_size * feature_count, batch_size * hidden_size
    offsets = rng.integers([len(noise_pool) - noise_size, len(dropout_pool) - dropout_size], size=(step_count, 2))

    for rows, (noise_offset, dropout_offset) in zip(batches, offsets.tolist(), strict=True):
        inputs = features[rows] + noise_pool[noise_offset:][:noise_size].reshape(batch_size, -1)
        dropout_mask = dropout_pool[dropout_offset:][:dropout_size].reshape(batch_size, -1)
        batch_log_prior = None if log_prior is None else log_prior[rows]
        _compute_gradients(classifier, inputs, targets[rows], batch_log_prior, dropout_mask, out=gradients)
        optimizer.apply_gradients(flat_gradients)
    return classifier


def _initialize_parameters(
    feature_count: int, hidden_size: int, class_count: int, rng: np.random.Generator
) -> list[Array]:
    """Return initial values for the fields of `MLPClassifier`, in order.

    Biases are zero. Weights are Gaussian, with variance 1 / (3 fan_in) in the hidden layer and 1 / (30 fan_in) in the
    output layer.
    """
    hidden_weight = rng.standard_normal((feature_count, hidden_size), np.float32)
    hidden_weight /= np.float32(math.sqrt(3 * feature_count))
    output_weight = rng.standard_normal((hidden_size, class_count), np.float32)
    output_weight /= np.float32(math.sqrt(30 * hidden_size))
    return [hidden_weight, np.zeros(hidden_size, np.float32), output_weight, np.zeros(class_count, np.float32)]


def _view_as_classifier(flat_array: Array, shapes: list[tuple[int, ...]]) -> MLPClassifier:
    """Return a classifier whose fields are consecutive views of `flat_array` with the given `shapes`."""
    sizes = [math.prod(shape) for shape in shapes]
    views = np.split(flat_array, np.cumsum(sizes)[:-1])
    return MLPClassifier(*(view.reshape(shape) for view, shape in zip(views, shapes, strict=True)))


def _compute_gradients(
    classifier: MLPClassifier,
    inputs: Array,
    targets: Array,
    log_prior: Array | None,
    dropout_mask: Array,
    out: MLPClassifier,
) -> None:
    """Backpropagate the cross-entropy summed over one mini-batch, and write each parameter's gradient to `out`.

    `inputs` is (B, D), and `targets` and `log_prior` are (B, C). The (B, K) `dropout_mask` scales the activations.
    """
    activations = inputs @ classifier.hidden_weight
    _add_bias_and_relu(activations, classifier.hidden_bias)
    activations *= dropout_mask
    logits = activations @ classifier.output_weight + classifier.output_bias
    if log_prior is not None:
        logits += log_prior
    logit_gradients = softmax_in_place(logits) - targets
    np.matmul(activations.T, logit_gradients, out=out.output_weight)
    logit_gradients.sum(axis=0, out=out.output_bias)
    hidden_gradients = logit_gradients @ classifier.output_weight.T
    _backpropagate_relu(hidden_gradients, activations, dropout_mask, out.hidden_bias)
    np.matmul(inputs.T, hidden_gradients, out=out.hidden_weight)


@jit_compile
def _add_bias_and_relu(activations: Array, bias: Array) -> None:
    """Overwrite (N, K) `activations` with max(activations + bias, 0)."""
    for row in range(activations.shape[0]):
        for i in range(activations.shape[1]):
            activations[row, i] = max(activations[row, i] + bias[i], np.float32(0))


@jit_compile
def _backpropagate_relu(gradients: Array, activations: Array, dropout_mask: Array, bias_gradient: Array) -> None:
    """Pass (B, K) `gradients` back through dropout and ReLU in place, and write column sums to `bias_gradient`."""
    bias_gradient[:] = 0
    for row in range(gradients.shape[0]):
        for i in range(gradients.shape[1]):
            gradients[row, i] *= dropout_mask[row, i] * np.float32(activations[row, i] > 0)
            bias_gradient[i] += gradients[row, i]


@jit_compile
def _subtract_row_maxima(logits: Array) -> None:
    """Subtract each row's maximum from (N, C) `logits` in place, and clip the result at `_MIN_SHIFTED_LOGIT`."""
    for row in range(logits.shape[0]):
        maximum = logits[row, 0]
        for i in range(1, logits.shape[1]):
            maximum = max(maximum, logits[row, i])
        for i in range(logits.shape[1]):
            logits[row, i] = max(logits[row, i] - maximum, np.float32(_MIN_SHIFTED_LOGIT))


@jit_compile
def _divide_by_row_sums(values: Array) -> None:
    """Scale each row of (N, C) `values` in place so that it sums to 1."""
    for row in range(values.shape[0]):
        total = np.float32(0)
        for i in range(values.shape[1]):
            total += values[row, i]
        for i in range(values.shape[1]):
            values[row, i] /= total
