"""The user options that determine how image files are decoded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from segsprout.core.errors import SegsproutError

ValueRange: TypeAlias = tuple[float, float]
"""The (low, high) stored values that map to 0 and 255."""


@dataclass(frozen=True)
class ImageSettings:
    """Options for decoding image files.

    Attributes:
        bands: The 1-based bands to use, or None for all. The first three become red, green and blue.
        page: The only page to read from a multi-page TIFF, from 1. With None, the file is a stack of slices.
        value_range: The scaling of images of more than 8 bits. One `ValueRange` is fixed, and applies to every band of
            every image. A tuple of them is a dataset's estimate for each selected band, which the RGB rendering of an
            image outside it extends. None estimates them.
        max_megapixels: Larger images are rejected before they are decoded.
        frame_step: The distance between the selected time points of a video or stack; see `Stack.is_on_step`.
    """

    bands: tuple[int, ...] | None = None
    page: int | None = None
    value_range: ValueRange | tuple[ValueRange, ...] | None = None
    max_megapixels: float = 1000
    frame_step: int = 1

    def __post_init__(self) -> None:
        if self.bands is not None and min(self.bands, default=0) < 1:
            raise SegsproutError(f"--bands is {self.bands}. Give one or more bands, counted from 1, such as 4,3,2.")
        if self.page_number < 1:
            raise SegsproutError(f"--page is {self.page}. Pages count from 1.")
        if not isinstance(self.frame_step, int) or self.frame_step < 1:
            raise SegsproutError(f"--frame-step is {self.frame_step!r}. Give a whole number of 1 or more.")
        if self.value_range is not None:
            limits = np.atleast_2d(self.value_range)
            if not (limits.shape[1:] == (2,) and np.isfinite(limits).all() and (limits[:, 0] < limits[:, 1]).all()):
                raise SegsproutError(
                    f"--value-range is {self.value_range}. Give a low value and a higher one, such as 0,4095."
                )

    @property
    def page_number(self) -> int:
        """The page that is read from a file that is not split into slices. Stored digests and signatures include it."""
        return 1 if self.page is None else self.page

    @property
    def has_band_ranges(self) -> bool:
        """Whether `value_range` has one range for each band."""
        return self.value_range is not None and np.ndim(self.value_range) == 2

    @property
    def overall_range(self) -> ValueRange | None:
        """The lowest and the highest limit in `value_range`."""
        if self.value_range is None:
            return None
        return np.min(self.value_range).item(), np.max(self.value_range).item()

    def to_json(self) -> dict[str, Any]:
        """Return the `image_settings` object of model.json and summary.json. Its keys are part of both formats."""
        values: dict[str, Any] = {
            "bands": self.bands,
            "page": self.page,
            "value_range": self.overall_range,
            "max_megapixels": self.max_megapixels,
            "frame_step": self.frame_step,
        }
        if self.has_band_ranges:
            values["band_ranges"] = self.value_range
        return values

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "ImageSettings":
        """Invert `to_json`, converting JSON lists back to tuples."""
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in values.items()
        }
        if "band_ranges" in fields:
            fields["value_range"] = tuple(map(tuple, fields.pop("band_ranges")))
        if "frame_step" not in fields and fields.get("page") == 1:
            # Releases without stacks stored their default as page 1.
            fields["page"] = None
        return cls(**fields)


DEFAULT_SETTINGS = ImageSettings()
