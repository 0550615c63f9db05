"""Support for large images in any method, by downscaling them or by splitting them into overlapping tiles."""

from segsprout.methods.tiling.inference import TiledPredictor, TrainingScale
from segsprout.methods.tiling.training import TiledFitResult, extract_tile_annotations, fit_with_tiling

__all__ = ["TiledFitResult", "TiledPredictor", "TrainingScale", "extract_tile_annotations", "fit_with_tiling"]
