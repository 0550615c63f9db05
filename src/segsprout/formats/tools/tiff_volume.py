"""Export of the masks of a stack or video as one label volume, with the axes and the calibration of its file.

An OME-TIFF gives an OME-TIFF, and so does any file with several stage positions, which ImageJ has no axis for. Any
other gives an ImageJ hyperstack. The slices are streamed, so memory does not grow with their number.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from segsprout.core.arrays import Mask
from segsprout.formats.export_context import ExportContext
from segsprout.formats.image_matching import make_mask_names
from segsprout.imaging.calibration import Calibration
from segsprout.imaging.sources import FileImage
from segsprout.imaging.stacks import SliceImage, group_slices

_IMAGEJ_CALIBRATION_KEYS = ("unit", "yunit", "zunit", "spacing", "tunit", "finterval", "xorigin", "yorigin", "zorigin")
_OME_CALIBRATION_PREFIXES = ("PhysicalSize", "TimeIncrement")
_STEP_KEYS = {"Z": ("spacing", "PhysicalSizeZ"), "T": ("finterval", "TimeIncrement")}
"""The ImageJ key and the OME attribute of the distance between slices, by axis."""
_OME_UNITS = {"um": "\N{MICRO SIGN}m", "angstrom": "\N{LATIN CAPITAL LETTER A WITH RING ABOVE}"}
"""The units that OME spells differently from `Calibration.unit`."""
_IMAGEJ_UNITS = {"um": "micron", "in": "inch"}


def write_label_volumes(context: ExportContext) -> tuple[ExportContext, list[str]]:
    """Write a volume for each stack. Returns the context of the images that remain, and messages for the user.

    The pages of a GeoTIFF remain, because GIS software reads only the first page of a file.
    """
    slices_by_stack = {
        stack: slices for stack, slices in group_slices(context.images).items() if not _is_map(slices[0])
    }
    if not slices_by_stack:
        return context, []
    other_images = [image for image in context.images if getattr(image, "stack", None) not in slices_by_stack]
    mask_names = make_mask_names([*(image.name for image in other_images), *(stack.name for stack in slices_by_stack)])
    missing_count = 0
    off_step_count = 0
    for stack, slices in slices_by_stack.items():
        frame_step = slices[0].settings.frame_step
        selected = {image.number: image for image in slices if stack.is_on_step(image.number, frame_step)}
        _write_volume(context, mask_names[stack.name].removesuffix(".png") + ".tif", slices[0], selected)
        missing_count += int(np.prod(stack.compute_sampled_sizes(frame_step))) - len(selected)
        off_step_count += len(slices) - len(selected)

    messages = [f"Label volumes: {len(slices_by_stack):,}, each with the axes and the calibration of its stack."]
    if missing_count:
        ignore_index = context.classes.ignore_index
        messages.append(f"Slices that are not part of this export are filled with {ignore_index}: {missing_count:,}.")
    if off_step_count:
        messages.append(
            f"Labelled slices between the steps of --frame-step, which are only in the run's masks: {off_step_count:,}."
        )
    return replace(context, images=other_images), messages


def make_calibration_options(context: ExportContext, image: FileImage) -> dict[str, Any]:
    """Return the arguments of `tifffile.imwrite` that give the mask of a single image its pixel size, if it has one."""
    calibration = context.get_calibration(image)
    if not calibration.is_calibrated:
        return {}
    # ImageJ reads no tiles.
    options: dict[str, Any] = {"imagej": True, "tile": None, "metadata": {}}
    _apply_calibration(calibration, options["metadata"], options, is_ome=False)
    return options


def _is_map(image: SliceImage) -> bool:
    with image.open() as raster:
        return raster.geotransform is not None


def _write_volume(
    context: ExportContext, relative_path: str, example: SliceImage, slices: Mapping[int, SliceImage]
) -> None:
    """Write the masks of `slices`, by number. `example` is any slice of their stack."""
    import tifffile

    stack = example.stack
    frame_step = example.settings.frame_step
    is_ome, metadata, tags = _read_file_calibration(example)
    needs_conversion = "P" in stack.axes and not is_ome
    if needs_conversion:
        is_ome, metadata = True, {}
    # The masks are upright, so an orientation can exchange the width and the height of a pixel.
    if needs_conversion or context.pixel_size is not None or example.orientation != 1:
        _apply_calibration(context.get_calibration(example), metadata, tags, is_ome)
    _apply_frame_step(metadata, stack.step_axis, frame_step, is_ome)
    # ImageJ has a fixed order of axes.
    axes = [axis for axis in (stack.axes if is_ome else "TZ") if axis in stack.axes and axis != "P"]
    metadata["axes"] = "".join(axes) + "YX"
    if not is_ome:
        # The display range, without which ImageJ shows small class ids as black.
        metadata |= {"min": 0.0, "max": float(len(context.classes) - 1)}

    indices = [stack.list_sampled_indices(axis, frame_step) for axis in axes]
    with tifffile.TiffWriter(context.prepare_path(relative_path), imagej=not is_ome, ome=is_ome) as writer:
        for stage_index in stack.list_sampled_indices("P", frame_step):
            positions = (dict(zip(axes, index, strict=True)) for index in itertools.product(*indices))
            numbers = [stack.get_number({**position, "P": stage_index}) for position in positions]
            shape = replace(example, number=numbers[0]).shape
            writer.write(
                _iter_masks(context, [slices.get(number) for number in numbers], shape),
                shape=(*map(len, indices), *shape),
                dtype=context.classes.dtype,
                photometric="minisblack",
                compression="zlib",
                metadata=dict(metadata),
                **tags,
            )


def _iter_masks(context: ExportContext, slices: Sequence[SliceImage | None], shape: tuple[int, int]) -> Iterator[Mask]:
    """Yield the mask of each slice, or an unlabeled one of `shape` in place of None."""
    masks = replace(context, images=list(filter(None, slices))).map_images(lambda _, mask: mask)
    unlabeled_mask = np.full(shape, context.classes.ignore_index, context.classes.dtype)
    for image in slices:
        yield unlabeled_mask if image is None else next(masks)


def _read_file_calibration(image: SliceImage) -> tuple[bool, dict[str, Any], dict[str, Any]]:
    """Return whether the file of `image` is OME, and its calibration as tifffile's `metadata` and resolution arguments.

    The values are copied without interpretation, so that units which segsprout does not know are kept too.
    """
    import tifffile

    stack = image.stack
    if stack.is_video:
        from segsprout.imaging.video import get_video_index

        frames_per_second = get_video_index(stack.path).frames_per_second
        return False, {"finterval": 1 / frames_per_second} if frames_per_second else {}, {}
    # `_multifile=False` stops tifffile from opening other files that OME metadata names.
    with tifffile.TiffFile(stack.path, _multifile=False) as tiff:
        page = tiff.pages.first
        tags = {"resolution": page.resolution, "resolutionunit": page.resolutionunit}
        if "XResolution" in page.tags and "YResolution" in page.tags:
            # The exact fractions.
            tags["resolution"] = (page.tags["XResolution"].value, page.tags["YResolution"].value)
        is_ome = bool(tiff.ome_metadata)
        if is_ome:
            metadata = _parse_ome_calibration(tiff.ome_metadata or "")
        else:
            values = tiff.imagej_metadata or {}
            metadata = {key: values[key] for key in _IMAGEJ_CALIBRATION_KEYS if key in values}
    return is_ome, metadata, tags


def _parse_ome_calibration(ome_xml: str) -> dict[str, Any]:
    """Return the attributes for sizes and time step that the calibrated images of an OME-XML document share."""
    from defusedxml import ElementTree

    calibrations = [
        {key: value for key, value in pixels.attrib.items() if key.startswith(_OME_CALIBRATION_PREFIXES)}
        for pixels in ElementTree.fromstring(ome_xml).iterfind("{*}Image/{*}Pixels")
    ]
    first, *others = list(filter(None, calibrations)) or [{}]
    return {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}


def _apply_calibration(calibration: Calibration, metadata: dict[str, Any], tags: dict[str, Any], is_ome: bool) -> None:
    """Replace the lengths in tifffile's `metadata` and resolution `tags`, unless `calibration` has none."""
    if not calibration.is_calibrated:
        return
    tags |= {"resolution": (1 / calibration.pixel_width, 1 / calibration.pixel_height), "resolutionunit": "NONE"}
    if is_ome:
        sizes = {"X": calibration.pixel_width, "Y": calibration.pixel_height, "Z": calibration.slice_spacing}
        for axis, size in sizes.items():
            if size is not None:
                metadata[f"PhysicalSize{axis}"] = size
                metadata[f"PhysicalSize{axis}Unit"] = _OME_UNITS.get(calibration.unit, calibration.unit)
        return
    metadata.pop("yunit", None)
    metadata["unit"] = _IMAGEJ_UNITS.get(calibration.unit, calibration.unit)
    if calibration.slice_spacing is None:
        # ImageJ would otherwise show an unknown spacing as 1 of the unit.
        metadata["zunit"] = "pixel"
    else:
        metadata.pop("zunit", None)
        metadata["spacing"] = calibration.slice_spacing


def _apply_frame_step(metadata: dict[str, Any], axis: str, frame_step: int, is_ome: bool) -> None:
    """Multiply the distance between the slices along `axis` in tifffile's `metadata` by `frame_step`."""
    if frame_step == 1 or axis not in _STEP_KEYS:
        return
    key = _STEP_KEYS[axis][is_ome]
    # ImageJ omits a spacing of 1.
    if key in metadata or key == "spacing":
        metadata[key] = float(metadata.get(key, 1)) * frame_step
