"""Export of objects as GeoJSON polygons: in map coordinates for a GIS, or else in pixel coordinates for QuPath.

The polygons follow the edges of the pixels, so rasterizing them gives the mask again. `formats.maps` reads them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from segsprout.core.arrays import Mask
from segsprout.core.errors import SegsproutError
from segsprout.core.text import format_count
from segsprout.formats.export_context import ClassBitmap, ExportContext, serialize_json
from segsprout.formats.image_matching import make_mask_names
from segsprout.formats.maps import qupath
from segsprout.formats.maps.extra import require_geo_extra
from segsprout.formats.maps.grids import WGS84, GridIndex, MapGrid, parse_crs, wrap_gdal_errors
from segsprout.formats.maps.layers import EXPORT_MEMBER
from segsprout.formats.maps.tracing import trace_bitmaps
from segsprout.imaging.sources import FileImage
from segsprout.imaging.stacks import SliceImage, split_slice_name

_MAX_REPROJECTED_EDGE_PIXELS = 32
"""A straight edge is a curve in another coordinate system, so a longer one gets more vertices."""
_MAX_BATCH_PIXELS = 1 << 20
"""Objects are traced in batches whose bounding boxes have about this many pixels in all."""


def write_dataset(context: ExportContext) -> list[str]:
    """Write a feature collection for each image or stack, or one for all if the export is a single file."""
    require_geo_extra("The geojson export")
    grid_index = GridIndex({image.name: image for image in context.images})
    grids = {image.name: grid_index.get_grid(image) for image in context.images}
    images_by_path = _group_by_output_path(context)
    crs_by_path = {
        path: _select_crs([grids[image.name] for image in images]) for path, images in images_by_path.items()
    }
    crs_by_image = {image.name: crs_by_path[path] for path, images in images_by_path.items() for image in images}

    def export_image(image: FileImage, mask: Mask) -> list[str]:
        with wrap_gdal_errors(image.path, "a map"):
            return list(_iter_features(context, image, mask, grids[image.name], crs_by_image[image.name]))

    feature_count = 0
    # The slices of a stack are consecutive, so the results arrive file by file.
    results = context.map_images(export_image)
    for path, images in images_by_path.items():
        with context.open_text_file(path) as file:
            file.write(_format_header(context, images, crs_by_path[path]))
            separator = "\n"
            for features in islice(results, len(images)):
                for feature in features:
                    file.write(separator + feature)
                    separator = ",\n"
                feature_count += len(features)
            file.write("\n]}\n")
    return [f"It has {format_count(feature_count, 'polygon')}.", *_list_import_hints(context, grids)]


def _group_by_output_path(context: ExportContext) -> dict[str, list[FileImage]]:
    file_names = {image.name: split_slice_name(image.name)[0] for image in context.images}
    mask_names = make_mask_names(file_names.values())
    images_by_path = defaultdict(list)
    for image in context.images:
        stem = mask_names[file_names[image.name]].removesuffix(".png")
        images_by_path[context.single_file_name or f"{stem}.geojson"].append(image)
    return images_by_path


def _select_crs(grids: Sequence[MapGrid | None]) -> Any:
    """Return the coordinate system of a file for images with these `grids`; None if they name none.

    It is the images' own, which keeps the coordinates exact, if they share one that GeoJSON can name.
    """
    if len({(grid is None, grid is None or grid.crs is None) for grid in grids}) > 1:
        raise SegsproutError(
            "Only some of the images have a coordinate system, so their polygons cannot share a file. "
            "Set --to to a directory."
        )
    first_crs, *other_systems = (None if grid is None else grid.crs for grid in grids)
    if first_crs is None:
        return None
    is_shared = all(crs == first_crs for crs in other_systems)
    return first_crs if is_shared and first_crs.to_epsg(confidence_threshold=90) else parse_crs(WGS84)


def _format_header(context: ExportContext, images: Sequence[FileImage], crs: Any) -> str:
    """Return the text of a feature collection up to its first feature."""
    members: dict[str, Any] = {"type": "FeatureCollection"}
    if crs is not None:
        epsg_code = crs.to_epsg()
        name = "OGC:1.3:CRS84" if f"EPSG:{epsg_code}" == WGS84 else f"EPSG::{epsg_code}"
        members["crs"] = {"type": "name", "properties": {"name": f"urn:ogc:def:crs:{name}"}}
    members[EXPORT_MEMBER] = {"classes": context.classes.names, "images": [image.name for image in images]}
    return serialize_json(members).removesuffix("}") + ',"features":['


def _iter_features(
    context: ExportContext, image: FileImage, mask: Mask, grid: MapGrid | None, crs: Any
) -> Iterator[str]:
    """Yield the JSON text of a feature for each object. On a map, unlabeled pixels are no-data and get none."""
    classes = context.classes
    calibration = context.get_calibration(image)
    objects = (
        component
        for class_bitmap in context.split_by_class(mask)
        if class_bitmap.class_id != classes.background_id
        and (class_bitmap.class_id != classes.ignore_index or grid is None)
        for component in context.split_into_objects(image, class_bitmap)
    )
    plane_member = ""
    if grid is None and isinstance(image, SliceImage):
        z, t = qupath.get_plane(image)
        plane_member = ',"plane":' + serialize_json({"c": -1, "z": z, "t": t})

    for batch in _split_into_batches(objects):
        for (class_id, left, top, bitmap), geometry in zip(batch, _serialize_outlines(batch, grid, crs), strict=True):
            properties: dict[str, Any] = {
                "class": context.get_label(class_id),
                "class_id": class_id,
                "area": calibration.compute_area(bitmap, left, top),
                "unit": calibration.area_unit,
                "pixel_count": int(np.count_nonzero(bitmap)),
                "image": image.name,
            }
            if grid is None:
                color = None if class_id == classes.ignore_index else context.class_colors[class_id].tolist()
                properties |= qupath.make_properties(properties["class"], color)
            geometry_text = geometry.removesuffix("}") + plane_member + "}"
            yield f'{{"type":"Feature","properties":{serialize_json(properties)},"geometry":{geometry_text}}}'


def _split_into_batches(objects: Iterable[ClassBitmap]) -> Iterator[list[ClassBitmap]]:
    batch = []
    pixel_count = 0
    for component in objects:
        batch.append(component)
        pixel_count += component.bitmap.size
        if pixel_count >= _MAX_BATCH_PIXELS:
            yield batch
            batch = []
            pixel_count = 0
    if batch:
        yield batch


def _serialize_outlines(objects: Sequence[ClassBitmap], grid: MapGrid | None, crs: Any) -> list[str]:
    """Return the GeoJSON geometry of each object: in `crs` if the image has a `grid`, and otherwise in pixels."""
    import shapely

    outlines = trace_bitmaps([item.bitmap for item in objects], np.array([(item.left, item.top) for item in objects]))
    if grid is not None:
        if crs != grid.crs:
            outlines = shapely.segmentize(outlines, _MAX_REPROJECTED_EDGE_PIXELS)
        outlines = shapely.transform(outlines, partial(grid.convert_to_map, crs=crs))
    return list(shapely.to_geojson(shapely.orient_polygons(outlines)))


def _list_import_hints(context: ExportContext, grids: Mapping[str, MapGrid | None]) -> list[str]:
    hints = []
    map_grids = [grid for grid in grids.values() if grid is not None]
    if map_grids:
        hints.append("In QGIS, add it as a vector layer, and categorise it by the attribute class.")
    if any(grid.crs is None for grid in map_grids):
        hints.append("Some images name no coordinate system. Set it for their layers, which are not in WGS 84.")
    if len(map_grids) < len(grids):
        hints.append(
            "Images without georeferencing have pixel coordinates. In QuPath, open an image and choose "
            "File > Import objects from file."
        )
        if context.single_file_name and len({split_slice_name(name)[0] for name in grids}) > 1:
            hints.append("QuPath needs a file for each image: set --to to a directory.")
    return hints
