"""The parsed annotations of one `--masks`, `--scribbles` or `--tags` input, and the context for reading them."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Literal, TypeAlias

from segsprout.core.errors import SegsproutError
from segsprout.core.executor import Executor
from segsprout.core.text import format_image_size
from segsprout.formats.alignment import LabelTransform, ShapeMatch, Size, score_shape_match
from segsprout.formats.class_lists import ClassList
from segsprout.formats.class_names import Label, format_truncated_list, make_name_key
from segsprout.formats.geometry.rasterization import (
    AlignedAnnotation,
    LabeledShape,
    ParsedAnnotation,
    sort_by_z_order,
)
from segsprout.formats.geometry.shapes import Bounds, InvalidGeometry, RunLengthMask, clip_bounds_to_image
from segsprout.formats.image_matching import (
    AmbiguousNameError,
    DirectoryParts,
    ImageMatch,
    ImageMatcher,
    find_best_matches,
    find_unexplained_directories,
    mirrors_image_directories,
)
from segsprout.formats.masks.mask_image import MaskImage
from segsprout.formats.stack_references import list_tagged_images, resolve_shape_image
from segsprout.imaging.raster import compute_oriented_shape
from segsprout.imaging.sources import ImageSource

LabelKind: TypeAlias = Literal["masks", "scribbles", "tags", "boxes"]

READING_NAMES = ("ids", "ids-from-1", "binary", "indices")
"""The choices of `--values`."""

MAX_LABEL_PIXELS = 250 * 10**6
"""An annotation may have this many pixels, or twice as many as its image if that is more."""

_MAX_RLE_AREA_RATIO = 4
"""The largest accepted ratio between the pixel count of a run-length mask and that of its annotation."""
_MIN_SCRIBBLE_WIDTH = 3
_IMAGE_SIDE_PER_SCRIBBLE_WIDTH = 400
_INVALID_GEOMETRY_WARNINGS = {
    InvalidGeometry.EMPTY: "skipped shapes that have no area inside their image",
    InvalidGeometry.UNKNOWN_EXTENT: "skipped shapes with a null, NaN or huge coordinate; their extent is unknown, so "
    "whatever no other shape covers in their image is unlabelled",
}


def exceeds_size_limit(size: Size, image: ImageSource) -> bool:
    """Return whether an annotation of `size` for `image` is too large to decode; see `MAX_LABEL_PIXELS`."""
    return prod(size) > max(MAX_LABEL_PIXELS, 2 * prod(image.shape))


@dataclass(frozen=True)
class LabelOptions:
    """The user's overrides for ambiguous annotations. None and "auto" mean that the value is inferred from the files.

    Attributes:
        blank: The value of unlabeled pixels in scribble images.
        void: An additional value of unlabeled pixels in mask images.
        orientation: Whether annotations refer to the EXIF-oriented ("upright") or the stored pixels.
        empty: How to interpret an image that is listed without any annotation.
        values: Comma-separated `READING_NAMES`, which say what the values of mask and scribble images stand for.
        class_attribute: The attribute that holds the class of the features in a vector file.
    """

    blank: int | None = None
    void: int | None = None
    orientation: Literal["auto", "upright", "stored"] = "auto"
    empty: Literal["unlabelled", "background"] | None = None
    values: str | None = None
    class_attribute: str | None = None

    def __post_init__(self) -> None:
        if not (
            self.values is None or (isinstance(self.values, str) and set(self.reading_names) <= set(READING_NAMES))
        ):
            raise SegsproutError(
                f"--values cannot be {self.values!r}. Choose from {', '.join(READING_NAMES)}, separated by commas."
            )

    @property
    def reading_names(self) -> list[str]:
        return [] if self.values is None else [name.strip() for name in self.values.split(",")]


@dataclass(frozen=True)
class ReadContext:
    """The inputs that all annotation sources share.

    Attributes:
        image_matcher: Resolves the image names in annotation files.
        class_list: The user's class list (`--classes`), if any.
        options: The user's overrides.
        executor: Decodes mask images in parallel.
        is_scoring: Whether the annotations are read for `score`. They may then add classes to the class list, and a
            size mismatch is an error instead of a resize.
        unreadable_images: Names of images that get no annotations. They stay in `image_matcher`, because their
            annotations could otherwise be matched to an image with a similar name.
    """

    image_matcher: ImageMatcher
    class_list: ClassList | None
    options: LabelOptions
    executor: Executor
    is_scoring: bool = False
    unreadable_images: Container[str] = ()

    @cached_property
    def class_names_by_key(self) -> dict[str, str]:
        """The names in `class_list`, keyed by `make_name_key`. Empty without a class list."""
        if self.class_list is None:
            return {}
        return {make_name_key(name): name for name in self.class_list.names_by_id.values()}


@dataclass(eq=False)
class AnnotationSource:
    """Accumulates the annotations of one input while a format reader parses it.

    Annotations are keyed by image name. Their classes are still `Label` values, as the files specify them.

    Attributes:
        kind: The option through which the input was passed.
        display_name: The prefix of this source's messages; usually its path.
        context: The inputs shared with the other sources.
        base_directories: The directory of the input, which breaks ties between images with the same file name.
        format_names: The detected formats, as an ordered set.
        class_names_by_id: Classes whose ids are fixed by the files.
        declared_class_names: Classes that the files list, used or not, as an ordered set.
        shape_annotations: Polygons, run-length masks and boxes.
        masks: Mask images. A window of a label raster is under its `key` instead of the image's name.
        tags: Image-level labels. An empty set means that the image contains none of the classes.
        unmatched_names: Entries that match no image.
    """

    kind: LabelKind
    display_name: str
    context: ReadContext
    base_directories: DirectoryParts = ()
    format_names: dict[str, None] = field(default_factory=dict)
    class_names_by_id: dict[int, str] = field(default_factory=dict)
    declared_class_names: dict[str, None] = field(default_factory=dict)
    shape_annotations: dict[str, AlignedAnnotation] = field(default_factory=dict)
    masks: dict[str, MaskImage] = field(default_factory=dict)
    tags: dict[str, frozenset[Label]] = field(default_factory=dict)
    unmatched_names: list[str] = field(default_factory=list)
    _notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    _warnings: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    # Messages

    def add_note(self, text: str, *occurrences: str) -> None:
        """Record how the input was interpreted. `occurrences`, such as image names, accumulate for equal `text`."""
        self._notes[text].extend(occurrences)

    def add_warning(self, text: str, *occurrences: str) -> None:
        """Record that data was skipped or guessed. `occurrences` accumulate as in `add_note`."""
        self._warnings[text].extend(occurrences)

    def format_messages(self, warnings: bool) -> list[str]:
        """Format the warnings, or else the notes, as "display_name: text (count: first occurrences)."."""
        messages = []
        for text, occurrences in (self._warnings if warnings else self._notes).items():
            details = f" ({len(occurrences):,}: {format_truncated_list(occurrences)})" if occurrences else ""
            messages.append(f"{self.display_name}: {text}{details}.")
        return messages

    def make_error(self, text: str) -> SegsproutError:
        """Create an error whose message starts with the name of this source."""
        return SegsproutError(f"{self.display_name}: {text}")

    # Formats and classes

    def add_format(self, format_name: str) -> None:
        """Record that the input contains files of the format `format_name`."""
        self.format_names[format_name] = None

    def declare_classes(self, names: Iterable[str | None]) -> None:
        """Register class names in the order in which a file lists them. Empty names are skipped."""
        self.declared_class_names.update((name, None) for name in names if name)

    def declare_class_ids(self, names_by_id: Mapping[int, str | None]) -> None:
        """Register a class list with ids. The first list fixes the ids; later lists are merged by name."""
        if not self.class_names_by_id:
            self.class_names_by_id = {class_id: name for class_id, name in names_by_id.items() if name}
        self.declare_classes(names_by_id.values())

    # Image matching

    def find_image(self, name: str) -> ImageMatch | None:
        """Find the image that `name` refers to. Raises SegsproutError if several images match equally well."""
        try:
            return self.context.image_matcher.find_image(name, self.base_directories)
        except AmbiguousNameError as error:
            raise self.make_error(str(error)) from error

    def match_images(
        self, entries: Sequence[Sequence[str]], allow_shared: bool = False, display_names: Sequence[str] = ()
    ) -> list[ImageMatch | None]:
        """Match each entry to an image, and record the entries that match none.

        If entries from different directories match the same image, those with the best directory score get it.

        Args:
            entries: For each entry, its candidate image names in order of preference.
            allow_shared: Whether entries from different directories may tie for an image. Otherwise a tie is an error.
            display_names: The name of each entry in messages. The default is its first candidate name.

        Returns:
            One match per entry; None if it is unmatched or its image is unreadable.
        """
        matches = self._resolve_unrelated_matches([self._find_first_image(names) for names in entries])
        has_partial_matches = any(match.is_partial for match in matches if match)
        best_matches = find_best_matches(matches) if has_partial_matches else {}
        for index, (names, match) in enumerate(zip(entries, matches, strict=True)):
            best = best_matches[match.image.name] if match and match.is_partial else None
            if match is None or (best and best.directory_score > match.directory_score):
                matches[index] = None
                self.unmatched_names.append(display_names[index] if display_names else names[0])
            elif match.image.name in self.context.unreadable_images:
                matches[index] = None
                self.add_warning("skipped labels of images that cannot be read", match.image.name)
            elif best and best.directories and best.directories != match.directories and not allow_shared:
                conflicting_name = entries[matches.index(best)][0]
                raise self.make_error(
                    f"both {conflicting_name} and {names[0]} could refer to the image {match.image.name}. "
                    "Keep the images in the directories that the labels specify."
                )
        return matches

    def _resolve_unrelated_matches(self, matches: list[ImageMatch | None]) -> list[ImageMatch | None]:
        """Drop or report the matches whose directory, such as `alice`, has nothing in common with the image's.

        If the labels mirror the image directories, it stands for one that is missing. Otherwise it contradicts nothing.
        """
        unexplained = find_unexplained_directories(matches, self.context.class_names_by_key)
        is_mirrored = bool(unexplained) and any(mirrors_image_directories(match) for match in matches if match)
        for index, match in enumerate(matches):
            if not (match and match.is_unrelated and match.directories in unexplained):
                continue
            if is_mirrored:
                matches[index] = None
            else:
                text = f"matched the labels in {'/'.join(match.directories)} to images in another directory"
                self.add_warning(text, match.image.name)
        return matches

    def _find_first_image(self, names: Sequence[str]) -> ImageMatch | None:
        for name in names:
            match = self.find_image(name)
            if match is not None:
                return match
        return None

    # Geometry

    def compute_label_transform(self, image: ImageSource, size: Size | None) -> LabelTransform | None:
        """Determine how an annotation of `size` maps to `image`, and report any rotation or resize.

        `size` is None if the file states none; the size of the image is then assumed. Returns None, with a warning, if
        the sizes are incompatible.
        """
        exif_orientation = getattr(image, "orientation", 1)
        mode = self.context.options.orientation
        stored_shape = compute_oriented_shape(image.shape, exif_orientation)
        if size is None:
            size = stored_shape if mode == "stored" else image.shape
        oriented_match = score_shape_match(size, image.shape)
        stored_match = score_shape_match(size, stored_shape)
        if exif_orientation == 1 or mode == "upright":
            needs_rotation = False
        elif mode == "stored":
            needs_rotation = stored_match > ShapeMatch.NONE
        else:
            needs_rotation = stored_match > oriented_match
        transform = LabelTransform(size, exif_orientation if needs_rotation else 1, image.shape)

        sizes = f"{image.name} is {format_image_size(image.shape)} and its labels are {format_image_size(size)}"
        if self.context.is_scoring and transform.requires_resize:
            raise self.make_error(f"{sizes}. A mask can only be scored against ground truth of the same size.")
        if not needs_rotation and oriented_match == ShapeMatch.NONE:
            self.add_warning("skipped labels whose size does not match their image", sizes)
            return None
        if exceeds_size_limit(size, image):
            raise self.make_error(
                f"{sizes}, above the limit of {MAX_LABEL_PIXELS // 10**6} megapixels. Downscale the labels."
            )
        if transform.requires_resize:
            self.add_warning("resized labels to the size of their image, by nearest neighbour", sizes)
        if needs_rotation:
            self.add_note("rotated labels that were made before the image's EXIF rotation was applied", image.name)
        elif exif_orientation != 1 and mode == "auto" and stored_match == oriented_match:
            self.add_warning(
                "assumed that labels are upright where the EXIF rotation does not change the image's size; "
                "if they are not, pass --orientation stored",
                image.name,
            )
        return transform

    def compute_scribble_width(self, size: Size | None) -> int:
        """Return the width in pixels for a line on an image of `size`.

        Most formats store no line width. The result approximates the width at which annotation tools display lines.
        """
        longest_side = max(size) if size else 0
        return max(_MIN_SCRIBBLE_WIDTH, round(longest_side / _IMAGE_SIDE_PER_SCRIBBLE_WIDTH))

    # Annotations

    def add_tags(self, image: ImageSource, labels: Iterable[Label]) -> None:
        """Add `labels` to the tags of `image`. With no labels, the image still counts as tagged."""
        tags = frozenset(labels)
        for tagged_image in list_tagged_images(image):
            existing_tags = self.tags.get(tagged_image.name)
            self.tags[tagged_image.name] = tags if existing_tags is None else existing_tags | tags

    def add_annotations(self, annotations: Sequence[ParsedAnnotation]) -> None:
        """Match `annotations` to images by name, and add those that match."""
        matches = self.match_images([annotation.image_names for annotation in annotations])
        self.add_matched_annotations(
            [(match.image, annotation) for match, annotation in zip(matches, annotations, strict=True) if match]
        )

    def add_matched_annotations(self, pairs: Sequence[tuple[ImageSource, ParsedAnnotation]]) -> None:
        """Add the tags or the shapes of (image, annotation) pairs, depending on `kind`.

        If no annotation of a tag source has tags, the classes of each image's shapes become its tags.
        """
        has_tags = any(annotation.tags for _, annotation in pairs)
        if self.kind != "tags":
            if has_tags:
                self.add_note("it also contains tags, which are used only if you also pass it as --tags")
            for image, annotation in pairs:
                self._add_shapes(resolve_shape_image(image), annotation)
            return
        for image, annotation in pairs:
            if not has_tags:
                self.add_note("the tags are the classes of each image's shapes")
            labels = annotation.tags if has_tags else annotation.labels
            if labels or self.resolve_empty_image(image.name, annotation.is_completed and not has_tags):
                self.add_tags(image, labels)

    def resolve_empty_image(self, image_name: str, is_completed: bool) -> bool:
        """Decide whether an image that is listed without annotations is background (True) or unlabeled (False).

        The `empty` option decides if it is set. Otherwise the image is background if the annotation tool marked it as
        completed. The decision is recorded as a note.
        """
        mode = self.context.options.empty
        is_background = is_completed if mode is None else mode == "background"
        if is_background:
            text = "images listed without annotations count as background, unless you pass --empty unlabelled"
        else:
            text = "images listed without annotations count as unlabelled, unless you pass --empty background"
        self.add_note(text, image_name)
        return is_background

    def _add_shapes(self, image: ImageSource, annotation: ParsedAnnotation) -> None:
        """Align the shapes and boxes of `annotation` with `image`, and merge them with any that it already has."""
        is_empty = not (annotation.shapes or annotation.boxes or annotation.invalid_geometries)
        if is_empty and not (self.kind == "masks" and self.resolve_empty_image(image.name, annotation.is_completed)):
            return
        transform: LabelTransform | None = LabelTransform(image.shape, 1, image.shape)
        if not annotation.has_map_coordinates:
            transform = self.compute_label_transform(image, annotation.size)
        if transform is None:
            return
        shapes, boxes = self._select_valid_shapes(image.name, annotation, transform.source_shape)
        if self.kind == "boxes":
            boxes += [(shape.label, shape.region.bounds) for shape in shapes]
            shapes = []
        has_unknown_extent = InvalidGeometry.UNKNOWN_EXTENT in annotation.invalid_geometries
        # Invalid shapes do not make the image background, and boxes alone would state that there is no other object.
        if not (is_empty or shapes or (boxes and not has_unknown_extent)):
            return
        existing = self.shape_annotations.get(image.name)
        if existing is not None:
            if existing.transform != transform:
                raise self.make_error(f"{image.name} is listed twice, with different sizes. Remove one of the entries.")
            self.add_warning("merged the shapes of images that are listed more than once", image.name)
            shapes = [*(existing.shapes or ()), *shapes]
            boxes = existing.boxes + boxes
            has_unknown_extent |= existing.has_unknown_extent
        has_only_boxes = bool(boxes) and not shapes
        sorted_shapes = None if has_only_boxes else sort_by_z_order(shapes)
        self.shape_annotations[image.name] = AlignedAnnotation(
            transform, sorted_shapes, boxes, has_unknown_extent, annotation.is_partial
        )

    def _select_valid_shapes(
        self, image_name: str, annotation: ParsedAnnotation, size: Size
    ) -> tuple[list[LabeledShape], list[tuple[Label, Bounds]]]:
        """Return the shapes and the (label, bounds) boxes that overlap an image of `size`, and report the others."""
        shapes = [shape for shape in annotation.shapes if clip_bounds_to_image(shape.region.bounds, size)]
        boxes = [(label, bounds) for label, bounds in annotation.boxes if clip_bounds_to_image(bounds, size)]
        max_rle_pixels = _MAX_RLE_AREA_RATIO * prod(size)
        for shape in shapes:
            if isinstance(shape.region, RunLengthMask) and prod(shape.region.shape) > max_rle_pixels:
                raise self.make_error(f"a mask of {image_name} is far larger than the image. Export the labels again.")
        outside_count = len(annotation.shapes) + len(annotation.boxes) - len(shapes) - len(boxes)
        for reason in annotation.invalid_geometries + [InvalidGeometry.EMPTY] * outside_count:
            self.add_warning(_INVALID_GEOMETRY_WARNINGS[reason], image_name)
        if any(shape.label is None for shape in shapes) or any(label is None for label, _ in boxes):
            self.add_note("shapes without a class, or named __ignore__, mark unlabelled pixels", image_name)
        return shapes, boxes
