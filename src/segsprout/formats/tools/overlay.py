"""Export of overlays for visual inspection: each image blended with its class colors, and a legend."""

import html

from PIL import Image

from segsprout.core.arrays import Mask
from segsprout.core.classes import ClassTable
from segsprout.formats.export_context import ExportContext
from segsprout.imaging.colormap import blend_label_overlay
from segsprout.imaging.raster import split_into_strips
from segsprout.imaging.sources import FileImage

_MAX_JPEG_SIDE = 65_500
"""The largest width or height that libjpeg encodes. Larger overlays are saved as PNG."""
_JPEG_QUALITY = 90


def write_dataset(context: ExportContext) -> list[str]:
    """Write an overlay per image, with opaque class boundaries, and `legend.html`. The background is not colored."""
    import cv2

    classes = context.classes
    palette = context.class_colors
    structuring_element = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))

    def export_image(image: FileImage, mask: Mask) -> None:
        pixels = image.read()
        if classes.background_id is not None:
            mask[mask == classes.background_id] = classes.ignore_index
        is_boundary = cv2.morphologyEx(mask, cv2.MORPH_GRADIENT, structuring_element) > 0
        is_boundary &= mask != classes.ignore_index
        # Blending in strips bounds the size of the temporary arrays.
        for pixel_strip, mask_strip in zip(split_into_strips(pixels), split_into_strips(mask), strict=True):
            pixel_strip[:] = blend_label_overlay(pixel_strip, mask_strip, palette)
        pixels[is_boundary] = palette[mask[is_boundary]]
        suffix = ".jpg" if max(mask.shape) <= _MAX_JPEG_SIDE else ".png"
        path = context.prepare_path(context.get_stem(image) + suffix)
        Image.fromarray(pixels).save(path, quality=_JPEG_QUALITY, subsampling=0)

    context.process_images(export_image)
    context.write_text("legend.html", _render_legend(classes, context.list_hex_colors(len(classes))))
    return ["legend.html lists the class colours. These images are for visual inspection; they are not masks."]


def _render_legend(classes: ClassTable, colors: list[str]) -> str:
    """Return an HTML page with the color, id and name of each class."""
    lines = ["<!doctype html>", '<meta charset="utf-8">', "<title>Classes</title>"]
    for class_id, name in enumerate(classes.names):
        color = "transparent" if class_id == classes.background_id else colors[class_id]
        lines.append(f'<p><span style="color:{color}">■</span> {class_id} {html.escape(name)}</p>')
    return "\n".join(lines) + "\n"
