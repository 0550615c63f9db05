"""A mask image that has been matched to its image, and the mapping from its pixel values to labels."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from segsprout.formats.alignment import LabelTransform
from segsprout.formats.class_lists import ClassList
from segsprout.formats.class_names import Label
from segsprout.formats.masks.decoding import MaskData, find_nearest_values
from segsprout.formats.masks.histogram import FLAT_COLUMN, MaskHistogram


@dataclass(frozen=True, eq=False)
class ValueMapping:
    """The label of each pixel value, shared by a group of masks.

    Attributes:
        labels: The label of each value.
        by_color: Whether the values are packed colors.
        default_label: The label of any other value. If it is None, a lossy file takes the nearest value instead.
        is_binary: Whether the labels 0 and 1 are the background and an unnamed object class.
        has_unnamed_classes: Whether the classes are identified only by color.
    """

    labels: Mapping[int, Label]
    by_color: bool = False
    default_label: Label = None
    is_binary: bool = False
    has_unnamed_classes: bool = False


@dataclass
class MaskImage:
    """A mask or scribble image whose histogram has been computed. Its pixels are not kept in memory.

    Attributes:
        data: The mask file, its slice in a label stack, or the array that the user passed.
        display_name: The name of the mask in messages.
        page: The 1-based page to read from a multi-page file.
        transform: Maps the mask to its image.
        histogram: The pixel values and their counts.
        class_list: The class list that is stored with the mask, if any.
        is_native: Whether segsprout wrote the file.
        value_mapping: Set by `assign_value_mappings`, which needs the histograms of all masks.
    """

    data: MaskData
    display_name: str
    page: int
    transform: LabelTransform
    histogram: MaskHistogram
    class_list: ClassList | None
    is_native: bool
    value_mapping: ValueMapping = field(init=False)

    @property
    def uses_nearest_value(self) -> bool:
        """Whether a value without a label is compression noise, and gets the label of the nearest value."""
        return self.histogram.is_lossy and self.value_mapping.default_label is None

    @property
    def labels(self) -> set[Label]:
        """The labels that occur in the mask. In a lossy file, only the values of flat pixels count."""
        mapping = self.value_mapping
        values = self.histogram.get_values(mapping.by_color)
        if self.uses_nearest_value:
            mapped_values = np.array(sorted(mapping.labels))
            flat_values = values[self.histogram.counts[:, FLAT_COLUMN] > 0]
            indices, _ = find_nearest_values(flat_values, mapped_values, mapping.by_color)
            values = mapped_values[indices]
        return {mapping.labels.get(value, mapping.default_label) for value in values.tolist()}
