"""Pascal VOC: reads boxes from XML and tags from `ImageSets/Main`, and writes palette masks.

VOC masks are read by `formats.masks`, like those of any other mask directory.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from PIL import Image

from segsprout.core.arrays import Mask
from segsprout.formats.class_lists import write_classes
from segsprout.formats.class_names import IGNORE_CLASS_NAME, Label, normalize_name, parse_label
from segsprout.formats.export_context import ExportContext
from segsprout.formats.geometry.rasterization import ParsedAnnotation, parse_image_size
from segsprout.formats.geometry.shapes import compute_rotated_box_bounds
from segsprout.formats.source import AnnotationSource
from segsprout.formats.source_files import SourceFile, wrap_parse_errors
from segsprout.formats.subsets import split_by_subset
from segsprout.formats.tools.cvat import format_import_hint
from segsprout.imaging.colormap import make_voc_palette
from segsprout.imaging.sources import FileImage

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

FORMAT_NAME = "VOC boxes"
_VOC_CLASS_NAMES = (
    "background",
    "aeroplane",
    "bicycle",
    "bird",
    "boat",
    "bottle",
    "bus",
    "car",
    "cat",
    "chair",
    "cow",
    "diningtable",
    "dog",
    "horse",
    "motorbike",
    "person",
    "pottedplant",
    "sheep",
    "sofa",
    "train",
    "tvmonitor",
)
"""The classes of the Pascal VOC dataset, in the order of their mask values."""


def matches_format(root: "Element") -> bool:
    """Return whether `root` has the root tag of Pascal VOC. LabelMe XML shares it, so that is tested first."""
    return root.tag == "annotation"


def read_annotations(
    root: "Element", file: SourceFile, source: AnnotationSource, files_by_basename: Mapping[str, Sequence[SourceFile]]
) -> list[ParsedAnnotation]:
    """Return the annotation of the file's one image, with a box for each `<object>`."""
    image_names = [file.directory + file.stem]
    if stated_name := root.findtext("filename", "").strip():
        image_names.append(stated_name)
    size = parse_image_size(root.findtext("size/height"), root.findtext("size/width"))
    annotation = ParsedAnnotation(image_names, size)
    for element in root.iterfind("object"):
        x_min, y_min, x_max, y_max = (
            float(element.findtext(f"bndbox/{name}", "")) for name in ("xmin", "ymin", "xmax", "ymax")
        )
        # VOC coordinates are 1-based and inclusive. A box from a tool that writes 0-based ones grows by one pixel.
        unrotated_bounds = (x_min - 1, y_min - 1, x_max, y_max)
        # CVAT writes the angle of a rotated box as an attribute.
        degrees = float(element.findtext("attributes/attribute[name='rotation']/value") or 0)
        bounds = compute_rotated_box_bounds(unrotated_bounds, degrees)
        annotation.add_box(parse_label(element.findtext("name")), bounds)
    return [annotation]


def reconcile_box_and_mask_classes(source: AnnotationSource, box_labels: set[Label]) -> None:
    """Resolve a VOC directory whose boxes have class names while its masks, lacking a class list, have only ids.

    If all `box_labels` are classes of the Pascal VOC dataset and all masks are palette images, the masks get that
    dataset's class names. Otherwise the boxes cannot be related to the masks, and are removed from `source`.
    """
    masks = source.masks.values()
    if not box_labels or source.context.class_list or any(mask.class_list for mask in masks):
        return
    if box_labels <= set(_VOC_CLASS_NAMES) and all(mask.histogram.palette is not None for mask in masks):
        source.add_note("the boxes have Pascal VOC's class names, so the masks are read with its class ids")
        source.declare_class_ids(dict(enumerate(_VOC_CLASS_NAMES)))
    elif source.shape_annotations:
        source.add_warning(
            "skipped boxes, because the classes of the masks have no names; specify --classes",
            *source.shape_annotations,
        )
        source.shape_annotations.clear()


def read_image_set_tags(files: Sequence[SourceFile], source: AnnotationSource) -> bool:
    """Add the tags in `ImageSets/Main/CLASS_SPLIT.txt` files to `source`, and return whether any lists an image.

    Each line has an image stem and a flag: 1 (present), 0 (only difficult instances, also a tag) or -1 (absent).
    """
    tags_by_stem: dict[str, list[str]] = {}
    for file in files:
        if file.directory_names[-1:] != ["main"] or file.suffix != ".txt" or "_" not in file.stem:
            continue
        class_name = normalize_name(file.stem.rpartition("_")[0])
        with wrap_parse_errors(file, "VOC tags"):
            lines = file.read_text().splitlines()
        for line in lines:
            match line.rsplit(maxsplit=1):
                case [stem, "1" | "0"]:
                    tags_by_stem.setdefault(stem, []).append(class_name)
                case [stem, "-1"]:
                    tags_by_stem.setdefault(stem, [])
    if not tags_by_stem:
        return False

    source.add_format("VOC image sets")
    matches = source.match_images([[stem] for stem in tags_by_stem])
    for image_match, tags in zip(matches, tags_by_stem.values(), strict=True):
        if image_match:
            source.add_tags(image_match.image, tags)
    return True


def write_dataset(context: ExportContext) -> list[str]:
    """Write palette PNG masks, and the class list in both labelme's form and CVAT's."""
    context.require_8_bit_masks("VOC", alternatives="coco, cvat or tiff")
    palette = make_voc_palette()
    ignore_index = context.classes.ignore_index

    def export_image(image: FileImage, mask: Mask) -> bool:
        """Write one mask, and return whether it has ignored pixels."""
        mask_image = Image.fromarray(mask)
        mask_image.putpalette(palette.tobytes())
        mask_image.save(context.prepare_path(f"SegmentationClass/{context.get_stem(image)}.png"))
        context.copy_image(image, "JPEGImages/")
        return bool(mask.max() == ignore_index)

    # `any` would stop exporting at the first mask with ignored pixels.
    has_ignored_pixels = sum(context.map_images(export_image)) > 0
    for subset, subset_context in split_by_subset(context).items():
        context.write_lines(f"ImageSets/Segmentation/{subset}.txt", map(context.get_stem, subset_context.images))
    write_classes(context.prepare_path("class_names.txt"), context.classes)

    for name in context.classes.names:
        if ":" in name or name.startswith("#"):
            return [
                f"labelmap.txt was not written, because it cannot contain the class name {name!r}. "
                "For CVAT, use --format cvat."
            ]
    names_by_id = dict(enumerate(context.classes.names))
    if has_ignored_pixels:
        # CVAT rejects any undeclared color, including that of ignored pixels.
        names_by_id[ignore_index] = IGNORE_CLASS_NAME
    lines = ["# label:color_rgb:parts:actions"]
    for class_id, name in names_by_id.items():
        red, green, blue = palette[class_id]
        lines.append(f"{name}:{red},{green},{blue}::")
    context.write_lines("labelmap.txt", lines)
    return ["A pixel's palette index is its class id.", format_import_hint("Segmentation mask 1.1")]
