"""Inputs and helpers shared by all export writers: validated masks, per-class bitmaps, image copies and text output."""

import json
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO, TypeVar

import numpy as np
from PIL import Image

from segsprout.core.arrays import Array, Mask
from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.core.executor import Executor
from segsprout.formats.class_names import IGNORE_CLASS_NAME
from segsprout.formats.image_matching import make_mask_names
from segsprout.formats.maps.calibration import CalibrationReader
from segsprout.formats.masks.decoding import run_length_encode
from segsprout.formats.output_masks import read_output_mask
from segsprout.imaging.calibration import Calibration
from segsprout.imaging.colormap import make_hex_colors
from segsprout.imaging.discovery import split_suffix
from segsprout.imaging.sources import FileImage
from segsprout.regions.instances import InstanceOptions, iter_components, iter_instances

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

Result = TypeVar("Result")
ProbabilityFunction = Callable[[FileImage, Mask], Array]
"""Maps an image and its (H, W) mask to the (H, W, class_count) float32 probabilities behind that mask."""

_INVALID_XML_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_LOSSY_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".webp")
_PORTABLE_IMAGE_SUFFIXES = (*_LOSSY_IMAGE_SUFFIXES, ".png", ".bmp")
"""The image formats that browsers, annotation tools and training frameworks all decode."""
_LOSSY_IMAGE_QUALITY = 95


class ClassBitmap(NamedTuple):
    """Pixels of one class as a bool `bitmap`, cropped to their bounding box at (`left`, `top`)."""

    class_id: int
    left: int
    top: int
    bitmap: Array

    def pad_to_image(self, image_shape: tuple[int, int]) -> Array:
        """Return the uncropped bool mask, of (height, width) `image_shape`."""
        height, width = self.bitmap.shape
        padded = np.zeros(image_shape, bool)
        padded[self.top : self.top + height, self.left : self.left + width] = self.bitmap
        return padded

    def iter_components(self) -> Iterator["ClassBitmap"]:
        """Yield each 8-connected component, cropped to its own bounding box."""
        return (ClassBitmap(self.class_id, *instance) for instance in iter_components(self.bitmap, self.left, self.top))


@dataclass(frozen=True)
class ExportContext:
    """The inputs of one export, and a writer's access to its output files.

    Attributes:
        staging_directory: Where the writer creates its files. All relative paths are below it.
        output_directory: Where those files will finally be; for a zip, the directory that it would be extracted to.
        images: The images to export, in output order.
        mask_paths: The path of each image's class id mask, by image name.
        classes: The classes that the mask values refer to.
        class_colors: (len(classes), 3) uint8 RGB.
        copy_images: Whether the export includes copies of the images.
        executor: Runs the per-image work.
        single_file_name: The name of the annotation file in a single-file export, else None.
        predicted_image_names: The images whose masks are predictions that no person has edited or guided.
        predict_probabilities: Runs the model, for the format that needs it.
        instance_options: How the connected components of a class become objects.
        pixel_size: The run's `--pixel-size`, which overrides the calibration of the image files.
        subsets: "train" or "val" by image name, or empty if the export is not split. See `formats.subsets`.
    """

    staging_directory: Path
    output_directory: Path
    images: Sequence[FileImage]
    mask_paths: Mapping[str, Path]
    classes: ClassTable
    class_colors: Array
    copy_images: bool
    executor: Executor
    single_file_name: str | None = None
    predicted_image_names: Collection[str] = ()
    predict_probabilities: ProbabilityFunction | None = None
    instance_options: InstanceOptions = field(default_factory=InstanceOptions)
    pixel_size: Calibration | None = None
    subsets: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def _read_calibration(self) -> Callable[[Path], Calibration]:
        return cache(CalibrationReader(self.pixel_size).read)

    @cached_property
    def _stems_by_image_name(self) -> dict[str, str]:
        mask_names = make_mask_names(image.name for image in self.images)
        return {image_name: mask_name.removesuffix(".png") for image_name, mask_name in mask_names.items()}

    def get_stem(self, image: FileImage) -> str:
        """Return the image's relative path without its extension, or with it if another image has the same stem."""
        return self._stems_by_image_name[image.name]

    def get_label(self, class_id: int) -> str:
        """Return the name of a class, or `__ignore__` for the ignore index."""
        return IGNORE_CLASS_NAME if class_id == self.classes.ignore_index else self.classes.names[class_id]

    def list_labels(self, has_ignored_pixels: bool) -> list[str]:
        """Return the labels that an annotation tool needs: the class names, and `__ignore__` if a mask uses it."""
        return [*self.classes.names, IGNORE_CLASS_NAME] if has_ignored_pixels else list(self.classes.names)

    def list_hex_colors(self, label_count: int) -> list[str]:
        """Return the `#rrggbb` colors of the first `label_count` labels. `__ignore__` follows the classes."""
        colors = [f"#{color.tobytes().hex()}" for color in self.class_colors[:label_count]]
        return colors + make_hex_colors(label_count)[len(colors) :]

    def get_calibration(self, image: FileImage) -> Calibration:
        """Return the pixel size of `image`. Each file is read once."""
        return self._read_calibration(image.path)

    def prepare_path(self, relative_path: str) -> Path:
        """Return the full path of an output file, after creating its parent directories."""
        path = self.staging_directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def open_text_file(self, relative_path: str) -> TextIO:
        """Open an output file for writing as UTF-8 with LF line endings. Undecodable file name bytes are preserved."""
        return self.prepare_path(relative_path).open("w", encoding="utf-8", errors="surrogateescape", newline="\n")

    def write_text(self, relative_path: str, text: str) -> None:
        """Write `text` to the file at `relative_path` in the export."""
        with self.open_text_file(relative_path) as file:
            file.write(text)

    def write_lines(self, relative_path: str, lines: Iterable[str]) -> None:
        """Write `lines`, each followed by a newline, to the file at `relative_path` in the export."""
        self.write_text(relative_path, "".join(f"{line}\n" for line in lines))

    def map_images(self, function: Callable[[FileImage, Mask], Result]) -> Iterator[Result]:
        """Lazily yield `function(image, mask)` for each image, computed in parallel and in the order of `images`.

        The mask is (H, W), has the dtype of `classes`, and may be modified by `function`.
        """

        def process_image(image: FileImage) -> Result:
            return function(image, read_output_mask(self.mask_paths[image.name], image.shape, self.classes))

        return self.executor.map(process_image, self.images, "Exporting")

    def process_images(self, function: Callable[[FileImage, Mask], None]) -> None:
        """Call `function(image, mask)` for each image as `map_images` does, and wait for all calls."""
        for _ in self.map_images(function):
            pass

    def split_by_class(self, mask: Mask) -> list[ClassBitmap]:
        """Return a bitmap for each class in the (H, W) `mask`, by decreasing area.

        The background is implicit, and so omitted, unless the result would be empty: annotation tools cannot otherwise
        tell a background image from an unannotated one. The ignore index counts as a class.
        """
        run_values, _ = run_length_encode(mask)
        class_ids = np.unique(run_values).tolist()
        foreground_ids = [class_id for class_id in class_ids if class_id != self.classes.background_id]

        class_bitmaps = []
        for class_id in foreground_ids or class_ids:
            bitmap = mask == class_id
            rows = np.flatnonzero(bitmap.any(axis=1)).tolist()
            columns = np.flatnonzero(bitmap.any(axis=0)).tolist()
            cropped = bitmap[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].copy()
            class_bitmaps.append(ClassBitmap(class_id, left=columns[0], top=rows[0], bitmap=cropped))
        return sorted(class_bitmaps, key=lambda class_bitmap: -np.count_nonzero(class_bitmap.bitmap))

    def iter_objects(self, image: FileImage, mask: Mask) -> Iterator[ClassBitmap]:
        """Yield the objects in the (H, W) `mask` of `image`, except the background and the ignore index."""
        for class_bitmap in self.split_by_class(mask):
            if self._is_object_class(class_bitmap.class_id):
                yield from self.split_into_objects(image, class_bitmap)

    def split_into_objects(self, image: FileImage, class_bitmap: ClassBitmap) -> Iterator[ClassBitmap]:
        """Yield the objects of one class. `instance_options` do not apply to the background and the ignore index."""
        class_id, left, top, bitmap = class_bitmap
        if not self._is_object_class(class_id):
            return class_bitmap.iter_components()
        instances = iter_instances(bitmap, self.instance_options, self.get_calibration(image), left, top)
        return (ClassBitmap(class_id, *instance) for instance in instances)

    def copy_image(self, image: FileImage, directory: str, stem: str | None = None) -> str:
        """Copy `image` so that other tools decode it as segsprout does, and return its name below `directory`.

        An upright, opaque 8-bit image in a portable format is copied verbatim. Any other is saved as 8-bit RGB. If
        `copy_images` is False, nothing is written and the image's name is returned unchanged.

        Args:
            image: The image to copy.
            directory: A relative directory with a trailing slash, or "" for the top level.
            stem: The name of the copy without its extension. The default, `get_stem(image)`, is unique, because most
                tools pair images and annotations by stem.
        """
        if not self.copy_images:
            return image.name
        original_stem, suffix = split_suffix(image.name)
        with image.open() as raster:
            has_plain_pixels = raster.dtype in (np.uint8, bool) and raster.color_model in ("plain", "palette")
        keeps_format = (
            suffix in _PORTABLE_IMAGE_SUFFIXES
            and has_plain_pixels
            and image.settings.bands is None
            and not image.is_embedded
        )
        name = (stem or self.get_stem(image)) + (image.name.removeprefix(original_stem) if keeps_format else ".png")
        path = self.prepare_path(directory + name)

        # Some frameworks ignore EXIF orientation, so a verbatim copy of a rotated image would not match its mask.
        if keeps_format and image.orientation == 1:
            shutil.copyfile(image.path, path)
        elif keeps_format and suffix in _LOSSY_IMAGE_SUFFIXES:
            Image.fromarray(image.read()).save(path, quality=_LOSSY_IMAGE_QUALITY)
        else:
            Image.fromarray(image.read()).save(path)
        return name

    def require_8_bit_masks(self, format_title: str, alternatives: str) -> None:
        """Raise SegsproutError, recommending the formats in `alternatives`, if the class ids exceed uint8."""
        if self.classes.dtype != np.uint8:
            raise SegsproutError(
                f"{format_title} supports at most 255 classes, but this run has {len(self.classes):,}. "
                f"Use --format {alternatives} instead."
            )

    def _is_object_class(self, class_id: int) -> bool:
        return class_id not in (self.classes.background_id, self.classes.ignore_index)


def format_ignore_hints(image_count: int) -> list[str]:
    """Return the message for a format that has no ignore regions, if `image_count` masks have ignored pixels."""
    if not image_count:
        return []
    return [
        f"Masks with unlabelled or no-data pixels: {image_count:,}. segsprout reads them back, but to other tools they "
        "are background. To train without them, use --format yolo-semantic, voc or tiff."
    ]


def serialize_json(value: Any) -> str:
    """Return compact JSON in which non-ASCII characters are not escaped."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def serialize_xml(element: "Element") -> str:
    """Indent `element` in place and return its XML text, with a final newline.

    Raises SegsproutError for a character that XML 1.0 forbids, which ElementTree would write unchecked.
    """
    from xml.etree import ElementTree

    ElementTree.indent(element)
    text = ElementTree.tostring(element, "unicode")
    if match := _INVALID_XML_CHARACTER.search(text):
        excerpt = text[max(0, match.start() - 30) : match.end() + 30]
        raise SegsproutError(
            f"XML does not allow the character {match[0]!r} in {excerpt!r}. "
            "Rename that file, or choose another --format."
        )
    return f"{text}\n"
