"""QuPath's GeoJSON, and other GeoJSON in pixel coordinates."""

import numpy as np
import pytest
import tifffile
from geodata import write_raster
from labelled import IMAGE_SHAPE, DatasetBuilder, make_mask
from shapely import LineString, box
from shapely.geometry import mapping

from segsprout import SegsproutError

RING = box(2, 2, 12, 12) - box(5, 5, 8, 9)
RING_MASK = make_mask((1, 2, 2, 12, 12), (0, 5, 5, 8, 9))


def make_feature(geometry, classification="Tumor", plane=None, **properties):
    if isinstance(classification, str):
        classification = {"name": classification, "color": [200, 0, 0]}
    return {
        "type": "Feature",
        "geometry": {**mapping(geometry), **({"plane": {"c": -1, **plane}} if plane else {})},
        "properties": {"objectType": "annotation", "classification": classification, **properties},
    }


def make_collection(*features):
    return {"type": "FeatureCollection", "features": features}


@pytest.mark.parametrize("file_name", ["a.geojson", "a.jpg.geojson", "a.json", "a.jpg - Series 1.geojson"])
@pytest.mark.parametrize("wrap", [make_collection, lambda feature: [feature], lambda feature: feature])
def test_annotations_are_matched_by_file_name(dataset, file_name, wrap):
    dataset.write_file(f"labels/{file_name}", wrap(make_feature(RING)))
    result = dataset.load_annotations("labels")
    assert result.class_names == ["background", "Tumor"]
    assert list(result.annotations.images) == ["a.jpg"]
    assert np.array_equal(result.load_mask(), RING_MASK)


def test_coordinates_are_pixels_even_on_a_georeferenced_image(tmp_path):
    dataset = DatasetBuilder(tmp_path)
    write_raster(dataset / "images/scene.tif")
    dataset.write_file("objects.geojson", [make_feature(RING)])
    assert np.array_equal(dataset.load_annotations("objects.geojson").load_mask("scene.tif"), RING_MASK)


def test_special_classes_child_objects_and_lines(dataset):
    child = make_feature(box(4, 4, 6, 6), {"names": ["Tumor", "Positive"]})
    features = [
        make_feature(box(0, 0, 30, 20), "Region*", childObjects=[child]),
        make_feature(box(10, 0, 20, 5), "Ignore*"),
        make_feature(box(10, 0, 12, 2), None),
        make_feature(LineString([(-5, 15.5), (40, 15.5)]), "Stroma"),
    ]
    dataset.write_file("a.geojson", features)
    result = dataset.load_annotations(scribbles="a.geojson")
    assert result.class_names == ["background", "Stroma", "Tumor: Positive"]
    expected = make_mask((2, 4, 4, 6, 6), (0, 10, 0, 20, 5), (255, 10, 0, 12, 2), (1, 0, 14, 30, 17), fill=255)
    assert np.array_equal(result.load_scribbles(), expected)


def test_plain_geojson_on_a_plain_image_is_in_pixels(dataset):
    dataset.write_file("a.geojson", {"type": "Feature", "geometry": mapping(RING), "properties": {"label": "cell"}})
    result = dataset.load_annotations("a.geojson")
    assert result.class_names == ["background", "cell"]
    assert np.array_equal(result.load_mask(), RING_MASK)


def test_planes_select_the_slices_of_a_stack(tmp_path):
    dataset = DatasetBuilder(tmp_path)
    tifffile.imwrite(dataset / "images/s.ome.tif", np.zeros((2, 5, *IMAGE_SHAPE), np.uint8), metadata={"axes": "TZYX"})
    dataset.write_file("s.geojson", [make_feature(box(0, 0, 3, 3)), make_feature(RING, plane={"z": 2, "t": 1})])
    result = dataset.load_annotations("s.geojson")
    assert list(result.annotations.images) == ["s.ome.tif/000001", "s.ome.tif/000008"]
    assert np.array_equal(result.load_mask("s.ome.tif/000008"), RING_MASK)
    dataset.write_file("s.geojson", [make_feature(RING, plane={"z": 5, "t": 0})])
    with pytest.raises(SegsproutError, match=r"z=5, t=0, counted from 0, which s\.ome\.tif does not have"):
        dataset.load_annotations("s.geojson")


def test_shapes_outside_the_image_or_for_no_image_are_rejected(dataset):
    dataset.write_file("a.geojson", [make_feature(box(4000, 4000, 4100, 4100))])
    with pytest.raises(SegsproutError, match=r"lie outside a\.jpg. They span x 4000 to 4100.*30×20"):
        dataset.load_annotations("a.geojson")
    dataset.write_file("c.geojson", [make_feature(RING)])
    with pytest.raises(SegsproutError, match=r"no label matches an image.*c\.geojson"):
        dataset.load_annotations("c.geojson")
