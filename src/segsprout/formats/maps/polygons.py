"""Placement of vector layers on the images: by their map coordinates, or in pixel coordinates by their file name."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.classes import BACKGROUND, is_background
from segsprout.core.text import format_image_size
from segsprout.formats.class_names import Label, make_name_key
from segsprout.formats.geometry.rasterization import ParsedAnnotation
from segsprout.formats.geometry.shapes import Bounds, InvalidGeometry
from segsprout.formats.maps import qupath
from segsprout.formats.maps.class_attribute import read_layer_labels
from segsprout.formats.maps.grids import (
    WGS84,
    GridIndex,
    MapGrid,
    compute_point_bounds,
    format_bounds,
    parse_crs,
    wrap_gdal_errors,
)
from segsprout.formats.maps.layers import GEOJSON_FORMAT_NAME, Layer
from segsprout.formats.maps.rasterization import rasterize_geometry
from segsprout.formats.source import AnnotationSource
from segsprout.formats.stack_references import StackReference, list_tagged_images, resolve_shape_image, split_image_name
from segsprout.imaging.sources import ImageSource

_MAX_DEGREE_EXTENT = 4
"""Shapes without a coordinate system that together span fewer units than this are not in pixel coordinates."""
_MAX_PIXEL_COORDINATE = 2**30
"""GDAL rasterizes with 32-bit integers."""


@dataclass(eq=False)
class _LabeledLayer:
    """A layer with the label of each feature.

    Attributes:
        layer: The parsed layer.
        labels: The label of each feature.
        placed_indices: The features that cover a pixel of some image.
        overlapping_indices: The features that intersect some image, however small they are.
    """

    layer: Layer
    labels: Sequence[Label]
    placed_indices: set[int] = field(default_factory=set)
    overlapping_indices: set[int] = field(default_factory=set)

    @cached_property
    def geometries(self) -> Array:
        """(N,) object array of the geometries, with None for one that is missing, empty or not finite."""
        import shapely

        geometries = np.array([feature.geometry for feature in self.layer.features], object)
        points, indices = shapely.get_coordinates(geometries, return_index=True)
        geometries[indices[~np.isfinite(points).all(axis=1)]] = None
        geometries[shapely.is_empty(geometries)] = None
        return geometries

    @cached_property
    def valid_indices(self) -> list[int]:
        return [index for index, geometry in enumerate(self.geometries) if geometry is not None]

    @cached_property
    def bounds(self) -> Bounds:
        import shapely

        return compute_point_bounds(shapely.get_coordinates(self.geometries))

    @property
    def has_degree_range(self) -> bool:
        """Whether all coordinates can be longitudes and latitudes."""
        min_x, min_y, max_x, max_y = self.bounds
        return min_x >= -180 and max_x <= 360 and min_y >= -90 and max_y <= 90

    def describe_feature(self, index: int) -> str:
        return f"feature {index + 1} of {self.layer.name}"


def add_layers(layers: Sequence[Layer], source: AnnotationSource) -> None:
    """Rasterize the features of `layers` onto the images that they belong to, and add them to `source`.

    Raises SegsproutError, with the cause, if a layer cannot be located or if no feature lies in any image.
    """
    placer = _LayerPlacer(source, is_single_file=len({layer.file for layer in layers}) == 1)
    labeled_layers = []
    for layer, labels in read_layer_labels(layers, source):
        source.add_format(layer.format_name)
        source.declare_class_ids(dict(enumerate(layer.class_names)))
        labeled_layer = _LabeledLayer(layer, labels)
        with wrap_gdal_errors(layer.file, layer.format_name):
            if placer.place_layer(labeled_layer):
                labeled_layers.append(labeled_layer)
    if placer.mismatches and not placer.annotations:
        raise source.make_error(placer.mismatches[0])
    for labeled_layer in labeled_layers:
        _report_unplaced_features(labeled_layer, source)

    map_annotations = [annotation for annotation in placer.annotations.values() if annotation.has_map_coordinates]
    if map_annotations and source.kind == "masks":
        _decide_uncovered_pixels(map_annotations, labeled_layers, source)
    images = source.context.image_matcher.images
    source.add_matched_annotations([(images[name], annotation) for name, annotation in placer.annotations.items()])


def _decide_uncovered_pixels(
    annotations: Sequence[ParsedAnnotation], layers: Sequence[_LabeledLayer], source: AnnotationSource
) -> None:
    """Mark `annotations` as partial, unless the polygons are objects on a background that none of them shows.

    Training polygons sample a scene, so the rest of it is no class of its own. It is one if the layer has a single
    class, as building footprints do, or if the class list has a background that no polygon has.
    """
    labels = {label for layer in layers for label in layer.labels} - {None}
    class_names = [*source.context.class_names_by_key.values()] or [*source.declared_class_names]
    background_ids = {class_id for class_id, name in enumerate(class_names) if is_background(name)}
    draws_background = any(label in background_ids or make_name_key(str(label)) == BACKGROUND for label in labels)
    if not draws_background and (background_ids or (len(labels) == 1 and not source.declared_class_names)):
        source.add_note("what lies outside the polygons is background; pass them as --scribbles if it is unknown")
        return
    source.add_note("what lies outside the polygons is unlabelled")
    for annotation in annotations:
        annotation.is_partial = True


def _report_unplaced_features(layer: _LabeledLayer, source: AnnotationSource) -> None:
    for index, geometry in enumerate(layer.geometries):
        if geometry is None:
            source.add_warning("skipped features without a valid geometry", layer.describe_feature(index))
        elif index not in layer.overlapping_indices:
            source.add_warning("skipped features that lie outside the images", layer.describe_feature(index))
        elif index not in layer.placed_indices:
            source.add_warning("skipped features that contain no pixel's centre", layer.describe_feature(index))


class _LayerPlacer:
    """Accumulates the regions of several layers by image name.

    Attributes:
        annotations: The regions of each labeled image.
        mismatches: For each layer that labels no pixel, the reason.
    """

    def __init__(self, source: AnnotationSource, is_single_file: bool) -> None:
        self.annotations: dict[str, ParsedAnnotation] = {}
        self.mismatches: list[str] = []
        self._source = source
        self._is_single_file = is_single_file
        self._grids = GridIndex(source.context.image_matcher.images, source.context.unreadable_images)

    def place_layer(self, layer: _LabeledLayer) -> bool:
        """Add the regions of `layer`. Returns False if it is in pixel coordinates and matches no image."""
        if layer.layer.image_names:
            return self._place_export(layer)
        if not layer.valid_indices:
            return True
        matcher = self._source.context.image_matcher
        named_image = self._find_named_image(layer.layer)
        images = list(matcher.images.values()) if named_image is None else list_tagged_images(named_image)
        if not self._has_pixel_coordinates(layer, images):
            self._place_on_map(layer, layer.valid_indices, images)
            return True
        if named_image is None and self._is_single_file and len(matcher.files) == 1:
            (named_image,) = matcher.files.values()
        if named_image is None:
            self._source.unmatched_names.append(layer.layer.file.name)
            return False
        self._place_in_pixels(layer, named_image)
        return True

    def _place_export(self, layer: _LabeledLayer) -> bool:
        """Place a file that segsprout exported. Each feature names its image, and every listed image is complete."""
        indices_by_name = defaultdict(list)
        for index in layer.valid_indices:
            indices_by_name[layer.layer.features[index].attributes.get("image")].append(index)
        names = layer.layer.image_names
        matches = self._source.match_images([[name] for name in names])
        if not any(matches) and layer.layer.crs is not None:
            self._place_on_map(layer, layer.valid_indices, list(self._source.context.image_matcher.images.values()))
            return True
        # A feature that was added in an editor names no image.
        unnamed_indices = [index for name, indices in indices_by_name.items() if not name for index in indices]
        for name, match in zip(names, matches, strict=True):
            if match is None:
                continue
            indices = indices_by_name[name] + unnamed_indices
            is_in_pixels = layer.layer.format_name == qupath.FORMAT_NAME or not layer.valid_indices
            if is_in_pixels:
                self._add_features(layer, indices, layer.geometries[indices], match.image, has_map_coordinates=False)
            elif indices:
                self._place_on_map(layer, indices, [match.image])
            self._get_annotation(match.image, has_map_coordinates=not is_in_pixels).is_completed = True
        return any(matches)

    def _has_pixel_coordinates(self, layer: _LabeledLayer, images: Sequence[ImageSource]) -> bool:
        """GeoJSON without a `crs` is in degrees by its specification, but image tools write it in pixels."""
        if layer.layer.format_name == qupath.FORMAT_NAME:
            return True
        if layer.layer.format_name != GEOJSON_FORMAT_NAME or layer.layer.crs is not None:
            return False
        min_x, min_y, max_x, max_y = layer.bounds
        if layer.has_degree_range and max(max_x - min_x, max_y - min_y) < _MAX_DEGREE_EXTENT:
            return False
        return not any(map(self._grids.get_grid, images))

    def _place_in_pixels(self, layer: _LabeledLayer, image: ImageSource) -> None:
        """Add the features to `image` or, if it is a `StackReference`, to the slices that they name."""
        file_name = layer.layer.file.name
        images_by_plane = {qupath.get_plane(member): member for member in list_tagged_images(image)}
        indices_by_plane = defaultdict(list)
        for index in layer.valid_indices:
            plane = layer.layer.features[index].plane
            if plane is None:
                plane = qupath.get_plane(resolve_shape_image(image))
            elif not isinstance(image, StackReference):
                # A single page (--page) does not tell which of the two axes its stack has.
                plane = (sum(plane), 0) if split_image_name(image.name)[1] is None else qupath.get_plane(image)
            indices_by_plane[plane].append(index)
        for (z, t), indices in indices_by_plane.items():
            if (z, t) in images_by_plane:
                geometries = layer.geometries[indices]
                self._add_features(layer, indices, geometries, images_by_plane[z, t], has_map_coordinates=False)
            elif isinstance(image, StackReference) and not self._source.context.is_scoring:
                raise self._source.make_error(
                    f"{file_name} has shapes on the plane z={z}, t={t}, counted from 0, which {image.stack_name} "
                    "does not have. Check that the labels were drawn on this stack."
                )
        if not layer.placed_indices and image.name not in self._source.context.unreadable_images:
            self.mismatches.append(
                f"the shapes of {file_name} lie outside {image.name}. They span {format_bounds(layer.bounds)}, read as "
                f"pixels, and the image is {format_image_size(image.shape)}. Use the image, page and resolution that "
                "they were drawn on; for map coordinates, the image needs its georeferencing."
            )

    def _place_on_map(self, layer: _LabeledLayer, indices: Sequence[int], images: Sequence[ImageSource]) -> None:
        """Add the features at `indices` to each of `images` that they overlap."""
        import shapely

        grids = [(image, grid) for image in images if (grid := self._grids.get_grid(image))]
        if not grids and self._source.context.is_scoring:
            raise self._source.make_error(
                "it is in map coordinates, which the PNG masks of a run do not have. Export them with --format tiff, "
                "and score that directory."
            )
        if not grids:
            raise self._source.make_error(
                f"{layer.layer.file.name} is in map coordinates ({format_bounds(layer.bounds, layer.layer.crs)}), but "
                f"{'no image has' if len(images) > 1 else f'{images[0].name} has no'} georeferencing. Use the GeoTIFF "
                "files, or keep their world files beside them. An image with only control points or RPCs must be "
                "warped first, for example with gdalwarp."
            )
        tree = shapely.STRtree(layer.geometries[indices])
        for image, grid in grids:
            crs = self._resolve_crs(layer, image, grid)
            nearby = np.take(indices, np.sort(tree.query(shapely.box(*grid.compute_bounds(crs))))).tolist()
            geometries = grid.convert_geometries(layer.geometries[nearby], crs)
            self._add_features(layer, nearby, geometries, image, has_map_coordinates=True)
        if not layer.placed_indices:
            self.mismatches.append(self._explain_map_mismatch(layer, *grids[0]))

    def _resolve_crs(self, layer: _LabeledLayer, image: ImageSource, grid: MapGrid) -> Any:
        """Return the coordinate system of `layer`, which is None if neither it nor `image` names one."""
        crs = layer.layer.crs
        file_name = layer.layer.file.name
        if grid.crs is None and crs is not None:
            raise self._source.make_error(
                f"{image.name} has map coordinates but no coordinate system, so {file_name} cannot be placed on it. "
                "Assign one, for example with gdal_edit -a_srs, or put its .prj beside it."
            )
        if crs is not None or grid.crs is None:
            return crs
        if layer.layer.format_name == GEOJSON_FORMAT_NAME and layer.has_degree_range:
            return parse_crs(WGS84)
        causes = {
            ".shp": f"its {layer.layer.file.stem}.prj is missing",
            ".gpkg": f"that of its layer {layer.layer.name} is undefined",
        }
        cause = causes.get(layer.layer.file.suffix, "it has no crs member, and is not in longitude and latitude")
        raise self._source.make_error(
            f"{file_name} has no coordinate system: {cause}. It spans {format_bounds(layer.bounds)}, and {image.name} "
            f"covers {format_bounds(grid.compute_bounds(grid.crs), grid.crs)}. Assign the right one, in QGIS or with "
            "ogr2ogr -a_srs."
        )

    def _explain_map_mismatch(self, layer: _LabeledLayer, image: ImageSource, grid: MapGrid) -> str:
        if layer.overlapping_indices:
            return f"every polygon of {layer.layer.name} is too small to contain the centre of a pixel. Use points."
        crs = self._resolve_crs(layer, image, grid)
        return (
            f"the polygons of {layer.layer.name} lie outside the images. They span {format_bounds(layer.bounds, crs)}, "
            f"where {image.name} covers {format_bounds(grid.compute_bounds(crs))}. Check that they belong to this "
            "scene, and that their coordinate system is the right one."
        )

    def _add_features(
        self,
        layer: _LabeledLayer,
        indices: Sequence[int],
        geometries: Array,
        image: ImageSource,
        has_map_coordinates: bool,
    ) -> None:
        """Add the features at `indices` to `image`, given their `geometries` in its pixel coordinates."""
        import shapely

        if image.name in self._source.context.unreadable_images:
            self._source.add_warning("skipped labels of images that cannot be read", image.name)
            return
        line_width = 1 if has_map_coordinates else self._source.compute_scribble_width(image.shape)
        frame = shapely.box(0, 0, *image.shape[::-1])
        for index, geometry in _iter_finite_geometries(indices, geometries):
            regions = rasterize_geometry(geometry, image.shape, line_width)
            if regions or frame.intersects(geometry):
                layer.overlapping_indices.add(index)
            for region in regions:
                layer.placed_indices.add(index)
                self._get_annotation(image, has_map_coordinates).add_shape(layer.labels[index], region)
        # On a map, a feature without a geometry is a leftover row of the table and hides no object.
        if not has_map_coordinates and len(layer.valid_indices) < len(layer.labels) and image.name in self.annotations:
            self.annotations[image.name].add_shape(None, InvalidGeometry.UNKNOWN_EXTENT)

    def _get_annotation(self, image: ImageSource, has_map_coordinates: bool) -> ParsedAnnotation:
        if image.name not in self.annotations:
            self.annotations[image.name] = ParsedAnnotation([image.name], has_map_coordinates=has_map_coordinates)
        return self.annotations[image.name]

    def _find_named_image(self, layer: Layer) -> ImageSource | None:
        """Return the image or the `StackReference` that the file of `layer` is named after, if any."""
        # QuPath drops the whole of `.ome.tif`, and appends the name of the series, as in `a.tif - Image0`.
        stem = layer.file.stem
        for name in (stem, f"{stem}.ome", stem.partition(" - ")[0]):
            match = self._source.find_image(layer.file.directory + name)
            if match is not None:
                return match.image
        return None


def _iter_finite_geometries(indices: Sequence[int], geometries: Array) -> Iterator[tuple[int, Any]]:
    """Yield the (index, geometry) pairs without those that are missing or have a point too far away."""
    import shapely

    for index, geometry in zip(indices, geometries, strict=True):
        if geometry is not None and (np.abs(shapely.get_coordinates(geometry)) < _MAX_PIXEL_COORDINATE).all():
            yield index, geometry
