"""Exports in every format, read back by segsprout and by the library of the target tool."""

import json
import ntpath
import zipfile
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import tifffile
import yaml
from labelled import DatasetBuilder, make_mask
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from synthetic_data import read_image, save_image

from segsprout import SegsproutError
from segsprout.core.classes import ClassTable
from segsprout.formats import make_mask_names, read_mask
from segsprout.formats.exporter import WRITERS, export_masks
from segsprout.formats.geometry.rle import compute_column_run_lengths, decode_coco_counts
from segsprout.formats.geometry.shapes import RunLengthMask
from segsprout.formats.tools.label_studio_rle import decode_brush_rle, encode_brush_rle
from segsprout.imaging.sources import find_images
from segsprout.regions.instances import InstanceOptions

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

CLASS_NAMES = ("background", "tree top", "крыша")
MASK_WITH_HOLES = make_mask(
    (1, 2, 2, 20, 18), (0, 5, 5, 9, 9), (2, 11, 6, 17, 15), (1, 13, 9, 15, 11), (2, 23, 0, 30, 7)
)
MASK_WITH_IGNORED_PIXELS = np.where(MASK_WITH_HOLES == 2, 255, MASK_WITH_HOLES).astype(np.uint8)
MASKS = {"a.jpg": MASK_WITH_HOLES, "b.jpg": make_mask((2, 4, 4, 20, 12))}
MASKS_AS_LISTS = {name: mask.tolist() for name, mask in MASKS.items()}
FORMATS_WITHOUT_IMAGES = ("tiff", "geojson")
READABLE_FORMATS = [format_name for format_name in WRITERS if format_name not in ("overlay", "probabilities")]


def run_export(dataset, format_name, masks=MASKS, class_names=CLASS_NAMES, output_name="export", **options):
    """Save `masks` as a run would, export them to `output_name` in the dataset's directory, and return that path."""
    mask_paths = {name: dataset / f"run/{mask_name}" for name, mask_name in make_mask_names(masks).items()}
    for name, mask in masks.items():
        save_image(mask_paths[name], mask)
    images = [image for image in find_images(dataset / "images") if image.name in masks]
    output_path = dataset.directory / output_name
    export_masks(format_name, output_path, images, mask_paths, ClassTable(tuple(class_names)), **options)
    return output_path


def make_random_mask(rng, class_count):
    """Return a mask of random size whose regions range from smooth blobs to single pixels, with nested holes."""
    shape = rng.integers(1, 50, 2)
    coarse_shape = np.maximum(shape // rng.integers(1, 9), 1)
    coarse_scores = rng.random((*coarse_shape, class_count)).astype(np.float32)
    return cv2.resize(coarse_scores, shape[::-1].tolist()).argmax(axis=2).astype(np.uint8)


def compose_mask(named_bitmaps):
    """Return the label map, as nested lists, of (class name, bitmap) pairs. Later pairs overwrite earlier ones."""
    mask = make_mask()
    for class_name, bitmap in named_bitmaps:
        mask[bitmap > 0] = CLASS_NAMES.index(class_name)
    return mask.tolist()


@pytest.mark.parametrize("format_name", READABLE_FORMATS)
@pytest.mark.parametrize("class_names", [CLASS_NAMES, ("sky", "road", "car", "unused"), ("cat", "background")])
def test_random_masks_round_trip_exactly(tmp_path, format_name, class_names):
    dataset = DatasetBuilder(tmp_path)
    rng = np.random.default_rng(len(class_names))
    image_names = ["x/1.jpg", "y/1.jpg", "2.jpg", "2.png", "v1.2 é&.JPG", *(f"{stem}.png" for stem in range(3, 12))]
    masks = {name: make_random_mask(rng, min(3, len(class_names))) for name in image_names}
    masks["flat.png"] = make_mask(fill=1)
    masks["empty.png"] = make_mask(fill=0)
    for name, mask in masks.items():
        dataset.write_images(name, shape=mask.shape)
    for output_name in ("export", "export.zip"):
        run_export(dataset, format_name, masks, class_names, output_name)
        result = dataset.load_annotations(output_name)
        assert tuple(result.class_names) == class_names
        assert [name for name, mask in masks.items() if not np.array_equal(result.load_mask(name), mask)] == []


@pytest.mark.parametrize("format_name", READABLE_FORMATS)
def test_export_preserves_holes_and_is_self_contained(dataset, format_name):
    run_export(dataset, format_name, {"a.jpg": MASK_WITH_HOLES, "b.jpg": make_mask()})
    result = dataset.load_annotations("export", images="images" if format_name in FORMATS_WITHOUT_IMAGES else "export")
    loaded_masks = [result.load_mask(name).tolist() for name in result.annotations.images]
    assert loaded_masks == [MASK_WITH_HOLES.tolist(), make_mask().tolist()]


@pytest.mark.parametrize(
    ("format_name", "file_name"), [("coco", "x.json"), ("cvat", "x.xml"), ("label-studio", "x.json")]
)
def test_single_file_export_round_trips_without_image_copies(dataset, format_name, file_name):
    run_export(dataset, format_name, output_name=f"out/{file_name}")
    result = dataset.load_annotations(f"out/{file_name}", classes=CLASS_NAMES)
    assert np.array_equal(result.load_mask(), MASK_WITH_HOLES)
    assert not (dataset.directory / "out/images").exists()


@pytest.mark.parametrize("format_name", READABLE_FORMATS)
def test_more_than_255_classes_round_trip_or_are_rejected(dataset, format_name):
    masks = {"a.jpg": (np.arange(600, dtype=np.uint16) // 2).reshape(20, 30)}
    class_names = [f"c{class_id}" for class_id in range(300)]
    if format_name in ("voc", "yolo-semantic"):
        with pytest.raises(SegsproutError, match="at most 255 classes"):
            run_export(dataset, format_name, masks, class_names)
        assert sorted(path.name for path in dataset.directory.iterdir()) == ["images", "run"]
    else:
        run_export(dataset, format_name, masks, class_names)
        assert np.array_equal(dataset.load_annotations("export").load_mask(), masks["a.jpg"])


@pytest.mark.parametrize("format_name", READABLE_FORMATS)
@pytest.mark.parametrize(
    "class_names",
    [
        ["no", '<b>&"x"', "=1+1", "a: b, #c", "{{7*7}}", "007", "!!python/object"],
        ["0 none", "1 mild", "2 severe"],
        ["# of cells", "tray: 1,2,3", "lid"],
    ],
)
def test_class_names_with_special_syntax_round_trip(dataset, format_name, class_names):
    mask = (np.arange(600).reshape(20, 30) * len(class_names) // 600).astype(np.uint8)
    run_export(dataset, format_name, {"a.jpg": mask}, class_names)
    result = dataset.load_annotations("export")
    assert result.class_names == class_names
    assert np.array_equal(result.load_mask(), mask)


@pytest.mark.parametrize("format_name", READABLE_FORMATS)
@pytest.mark.parametrize("class_names", [CLASS_NAMES, ("sky", "road", "car")])
def test_ignored_pixels_round_trip(dataset, format_name, class_names):
    dataset.write_images("empty.jpg")
    masks = {"a.jpg": MASK_WITH_IGNORED_PIXELS, "b.jpg": make_mask((0, 3, 3, 25, 15), fill=255)}
    run_export(dataset, format_name, {**masks, "empty.jpg": make_mask(fill=255)}, class_names)
    result = dataset.load_annotations("export")
    assert tuple(result.class_names) == class_names
    assert list(result.annotations.images) == list(masks)
    assert all(np.array_equal(result.load_mask(name), mask) for name, mask in masks.items())


@pytest.mark.parametrize(("format_name", "file_name"), [("cvat", "cvat_labels.json"), ("label-studio", "config.xml")])
def test_ignore_label_is_declared_only_if_a_mask_uses_it(dataset, format_name, file_name):
    assert "__ignore__" not in (run_export(dataset, format_name) / file_name).read_text("utf-8")
    directory = run_export(dataset, format_name, {"b.jpg": MASK_WITH_IGNORED_PIXELS}, output_name="ignored")
    assert "__ignore__" in (directory / file_name).read_text("utf-8")


def test_yolo_export_without_objects_round_trips(dataset):
    run_export(dataset, "yolo", {"a.jpg": make_mask()})
    assert np.array_equal(dataset.load_annotations("export").load_mask(), make_mask())


def test_voc_mask_uses_the_voc_palette(dataset):
    with Image.open(run_export(dataset, "voc") / "SegmentationClass/a.png") as image:
        assert np.array_equal(image, MASK_WITH_HOLES)
        assert image.getpalette()[:9] == [0, 0, 0, 128, 0, 0, 0, 128, 0]
        assert image.getpalette()[-3:] == [224, 224, 192]


def test_overlay_colors_foreground_classes_and_escapes_the_legend(dataset):
    directory = run_export(dataset, "overlay", class_names=["background", "<script>", "x"])
    overlay = read_image(directory / "b.jpg").astype(int)
    image_gray = 128
    class_color = np.array([0x56, 0xB4, 0xE9])
    assert np.abs(overlay[18, 27] - image_gray).max() < 8
    assert np.abs(overlay[8, 12] - (class_color + image_gray) // 2).max() < 12
    assert "&lt;script&gt;" in (directory / "legend.html").read_text()


@pytest.mark.parametrize("format_name", ["voc", "coco", "labelme"])
def test_image_copies_have_exif_orientation_applied(dataset, format_name):
    dataset.write_images("a.jpg", shape=(30, 20), orientation=6)
    directory = run_export(dataset, format_name)
    with Image.open(next(directory.rglob("a.jpg"))) as copied_image:
        assert copied_image.size == (30, 20)
        assert copied_image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    assert next(directory.rglob("b.jpg")).read_bytes() == (dataset / "images/b.jpg").read_bytes()


@pytest.mark.parametrize("format_name", [name for name in READABLE_FORMATS if name not in FORMATS_WITHOUT_IMAGES])
def test_opencv_decodes_image_copies_as_segsprout_does(dataset, format_name):
    rng = np.random.default_rng(0)
    dataset.write_file("images/gray12.png", rng.integers(0, 4096, (20, 30), np.uint16))
    dataset.write_file("images/transparent.png", rng.integers(0, 256, (20, 30, 4), np.uint8))
    tifffile.imwrite(dataset / "images/float.tif", rng.random((20, 30), np.float32) * 4096)
    five_bands = rng.integers(0, 256, (20, 30, 5), np.uint8)
    tifffile.imwrite(dataset / "images/five.tif", five_bands, photometric="minisblack", planarconfig="contig")
    images = [image for image in find_images(dataset / "images") if image.name not in MASKS]
    directory = run_export(dataset, format_name, {image.name: MASK_WITH_HOLES for image in images})
    assert len(images) == 4
    for image in images:
        paths = directory.rglob(f"{image.path.stem}.png")
        (path,) = (path for path in paths if path.parent.name not in ("masks", "SegmentationClass"))
        assert np.array_equal(cv2.imread(str(path))[..., ::-1], image.read())


@pytest.mark.parametrize("format_name", [name for name in READABLE_FORMATS if name not in FORMATS_WITHOUT_IMAGES])
def test_16_bit_tiff_is_copied_as_png_and_annotations_still_match_it(dataset, format_name):
    tifffile.imwrite(dataset / "images/scan.tif", np.arange(600, dtype=np.uint16).reshape(20, 30))
    directory = run_export(dataset, format_name, {"scan.tif": MASK_WITH_HOLES})
    assert max(read_image(path).max() for path in directory.rglob("scan.png")) == 255
    assert np.array_equal(dataset.load_annotations("export").load_mask("scan.tif"), MASK_WITH_HOLES)


def test_labelme_without_copies_refers_to_the_original_images_even_on_another_drive(dataset, monkeypatch):
    def export_image_path(output_name):
        directory = run_export(dataset, "labelme", output_name=output_name, copy_images=False)
        return json.loads((directory / "a.json").read_bytes())["imagePath"]

    assert export_image_path("same_drive") == "../images/a.jpg"
    monkeypatch.setattr("os.path.relpath", lambda *paths: ntpath.relpath("D:/images", "C:/export"))
    assert export_image_path("other_drive") == str(dataset / "images/a.jpg")


@pytest.mark.parametrize("byteorder", "<>")
def test_tiff_export_preserves_georeferencing(dataset, byteorder):
    geo_keys = (1, 1, 0, 3, 1024, 0, 1, 1, 1026, 34737, 9, 0, 3072, 0, 1, 32640)
    tags = [
        (33550, "d", 3, (0.5, 0.5, 0)),  # ModelPixelScale
        (33922, "d", 6, (0, 0, 0, 3e5, 2.7e6, 0)),  # ModelTiepoint
        (34735, "H", 16, geo_keys),  # GeoKeyDirectory
        (34737, "s", 0, " UTM 40N|"),  # GeoAsciiParams
    ]
    image_path = dataset / "images/map.tif"
    tifffile.imwrite(image_path, np.zeros((20, 30, 3), np.uint8), extratags=tags, byteorder=byteorder)
    world_file_path = dataset.write_file("images/a.jgw", "0.5\n0\n0\n-0.5\n10\n20\n")
    directory = run_export(dataset, "tiff", {"map.tif": MASK_WITH_HOLES, "a.jpg": MASK_WITH_HOLES})
    with tifffile.TiffFile(directory / "map.tif") as mask_tiff, tifffile.TiffFile(image_path) as image_tiff:
        assert mask_tiff.geotiff_metadata == image_tiff.geotiff_metadata
        assert mask_tiff.geotiff_metadata["ProjectedCSTypeGeoKey"] == 32640
        assert np.array_equal(mask_tiff.asarray(), MASK_WITH_HOLES)
    assert (directory / "a.tfw").read_text() == world_file_path.read_text()


def test_tiff_export_keeps_only_the_georeferencing_of_an_aux_xml(dataset):
    dataset.write_file(
        "images/a.jpg.aux.xml",
        "<PAMDataset><SRS>EPSG:25832</SRS><GeoTransform>7, 2, 0, 9, 0, -2</GeoTransform>"
        '<PAMRasterBand band="1"><NoDataValue>0</NoDataValue></PAMRasterBand></PAMDataset>',
    )
    dataset.write_file("images/b.jpg.aux.xml", '<PAMDataset><PAMRasterBand band="1"/></PAMDataset>')
    directory = run_export(dataset, "tiff")
    root = ElementTree.parse(directory / "a.tif.aux.xml").getroot()
    assert {element.tag: element.text for element in root if element.tag != "PAMRasterBand"} == {
        "SRS": "EPSG:25832",
        "GeoTransform": "7, 2, 0, 9, 0, -2",
    }
    assert [element.tag for element in root.find("PAMRasterBand")] == ["CategoryNames"]
    assert not (directory / "b.tif.aux.xml").exists()


def test_georeferenced_mask_is_stored_in_the_orientation_of_its_image(dataset):
    dataset.write_images("a.jpg", shape=(30, 20), orientation=6)
    dataset.write_file("images/a.jgw", "1\n0\n0\n-1\n10\n20\n")
    directory = run_export(dataset, "tiff")
    assert np.array_equal(tifffile.imread(directory / "a.tif"), np.rot90(MASK_WITH_HOLES))
    assert (directory / "a.tfw").exists()
    assert np.array_equal(dataset.load_annotations("export").load_mask(), MASK_WITH_HOLES)


def test_id_masks_get_their_class_names_from_a_cvat_export(dataset):
    dataset.write_file("masks/a.png", MASK_WITH_HOLES)
    run_export(dataset, "cvat", {"b.jpg": MASKS["b.jpg"]}, output_name="fixed.zip")
    result = dataset.load_annotations(["masks", "fixed.zip"])
    assert tuple(result.class_names) == CLASS_NAMES
    assert {name: result.load_mask(name).tolist() for name in MASKS} == MASKS_AS_LISTS


def test_cvat_images_cannot_be_matched_to_the_wrong_frame(dataset):
    """CVAT matches an image by its name without the extension, and otherwise uses its id as a frame number."""
    dataset.write_images("a.png")
    directory = run_export(dataset, "cvat", {**MASKS, "a.png": MASK_WITH_HOLES})
    elements = ElementTree.parse(directory / "annotations.xml").findall("image")
    assert len({element.get("name").rpartition(".")[0] for element in elements}) == 3
    assert len({element.get("id") for element in elements if int(element.get("id")) >= 10**9}) == 3


def test_coco_has_one_annotation_per_object_and_none_for_the_background(dataset):
    two_objects = make_mask((1, 2, 3, 8, 7), (1, 20, 10, 30, 20))
    path = run_export(dataset, "coco", {"a.jpg": two_objects, "b.jpg": make_mask()}, output_name="x.json")
    records = json.loads(path.read_bytes())["annotations"]
    assert [(record["image_id"], record["category_id"], record["bbox"], record["area"]) for record in records] == [
        (1, 2, [2, 3, 6, 4], 24),
        (1, 2, [20, 10, 10, 10], 100),
    ]


@pytest.mark.parametrize(
    ("format_name", "directory_name", "suffix"), [("yolo", "labels", ".txt"), ("yolo-semantic", "masks", ".png")]
)
def test_yolo_labels_are_found_by_replacing_the_last_images_directory(dataset, format_name, directory_name, suffix):
    names = ["train/images/1.jpg", "images/images/2.jpg", "old_images/3.jpg", "images.jpg"]
    dataset.write_images(*names)
    directory = run_export(dataset, format_name, dict.fromkeys(names, MASK_WITH_HOLES))
    image_paths = list((directory / "images").rglob("*.jpg"))
    label_paths = {
        f"/{directory_name}/".join(path.with_suffix(suffix).as_posix().rsplit("/images/", 1)) for path in image_paths
    }
    assert len(label_paths) == 4
    assert label_paths == {path.as_posix() for path in (directory / directory_name).rglob(f"*{suffix}")}
    result = dataset.load_annotations("export")
    assert all(np.array_equal(result.load_mask(name), MASK_WITH_HOLES) for name in names)


@pytest.mark.parametrize("format_name", ["coco", "cvat", "labelme"])
@pytest.mark.parametrize("pixel_values", [(0, 1, 2), (0, 255, 0), ((0, 0, 0), (9, 200, 9), (200, 9, 9))])
def test_export_merges_with_the_original_masks_without_a_class_list(dataset, format_name, pixel_values):
    dataset.write_file("masks/a.png", np.array(pixel_values, np.uint8)[MASK_WITH_HOLES])
    original = dataset.load_annotations("masks")
    run_export(dataset, format_name, {"b.jpg": original.load_mask()}, original.class_names)
    merged = dataset.load_annotations(["masks", "export"])
    assert merged.class_names == original.class_names
    assert np.array_equal(merged.load_mask("a.jpg"), original.load_mask())
    assert np.array_equal(merged.load_mask("b.jpg"), original.load_mask())


def test_mask_resaved_with_a_gray_palette_is_read_by_gray_value(dataset):
    image = Image.fromarray(2 - MASK_WITH_HOLES)
    image.putpalette([2, 2, 2, 1, 1, 1, 0, 0, 0])
    assert np.array_equal(read_mask(dataset.write_file("edited.png", image)), MASK_WITH_HOLES)
    with pytest.raises(SegsproutError, match=r"colou?r"):
        read_mask(dataset.write_file("edited.png", make_mask(fill=(1, 2, 3))))


@pytest.mark.parametrize(
    ("format_name", "output_name", "message"),
    [
        ("labelme", "export", "already exists"),
        ("coco", "export/a.json", "already exists"),
        ("voc", "x.json", "directory or a .zip"),
        ("coco", "export/a.json/below", "Cannot write"),
        ("png", "x", "Choose from voc"),
    ],
)
def test_invalid_export_request_fails_without_overwriting_files(dataset, format_name, output_name, message):
    dataset.write_file("export/a.json", "corrected annotations")
    with pytest.raises(SegsproutError, match=message):
        run_export(dataset, format_name, output_name=output_name)
    assert [path.read_text() for path in (dataset / "export").iterdir()] == ["corrected annotations"]


def make_test_bitmaps():
    """Return random bitmaps, and one whose single run is longer than a block of Label Studio's encoding."""
    rng = np.random.default_rng(5)
    return [*(make_random_mask(rng, 2) > 0 for _ in range(20)), np.ones((200, 300), bool)]


def test_coco_rle_decoding_matches_pycocotools():
    for bitmap in make_test_bitmaps():
        rle = coco_mask.encode(np.asfortranarray(bitmap.view(np.uint8)))
        mask = RunLengthMask.from_counts(decode_coco_counts(rle["counts"]), bitmap.shape, column_major=True)
        left, top, width, height = coco_mask.toBbox(rle)
        assert np.array_equal(mask.to_bitmap(), bitmap)
        assert mask.bounds == (left, top, left + width, top + height)


@pytest.mark.parametrize("margins", [((0, 0), (0, 0)), ((0, 0), (3, 1)), ((2, 0), (1, 0)), ((1, 4), (0, 2))])
def test_run_lengths_of_a_cropped_bitmap_match_pycocotools(margins):
    (top, _), (left, _) = margins
    for bitmap in filter(np.any, make_test_bitmaps()):
        image = np.pad(bitmap, margins)
        expected = decode_coco_counts(coco_mask.encode(np.asfortranarray(image.view(np.uint8)))["counts"])
        assert np.array_equal(compute_column_run_lengths(bitmap, (left, top), image.shape), expected)


def test_brush_rle_matches_label_studio_sdk():
    from label_studio_sdk.converter.brush import decode_rle, mask2rle

    for bitmap in make_test_bitmaps():
        assert np.array_equal(decode_rle(encode_brush_rle(bitmap)), np.repeat(bitmap * 255, 4))
        assert np.array_equal(decode_brush_rle(mask2rle(bitmap * np.uint8(100)), bitmap.shape).to_bitmap(), bitmap)


def test_pycocotools_reads_coco_export(dataset):
    coco = COCO(run_export(dataset, "coco") / "annotations/instances_default.json")
    for image_id, image in coco.imgs.items():
        records = coco.imgToAnns[image_id]
        named_bitmaps = [(coco.cats[record["category_id"]]["name"], coco.annToMask(record)) for record in records]
        assert compose_mask(named_bitmaps) == MASKS_AS_LISTS[image["file_name"]]
        assert all(coco_mask.toBbox(record["segmentation"]).tolist() == record["bbox"] for record in records)
    assert min(coco.cats) == 1


@pytest.mark.parametrize(
    ("format_name", "datumaro_format"), [("voc", "voc_segmentation"), ("cvat", "cvat"), ("coco", "coco_instances")]
)
def test_datumaro_reads_exports_for_cvat(dataset, format_name, datumaro_format):
    datumaro = pytest.importorskip("datumaro")
    imported = datumaro.Dataset.import_from(str(run_export(dataset, format_name)), datumaro_format)
    class_names = [label.name for label in imported.categories()[datumaro.AnnotationType.label]]
    masks = {}
    for item in imported:
        mask_annotations = [annotation for annotation in item.annotations if hasattr(annotation, "image")]
        named_bitmaps = [(class_names[annotation.label], annotation.image) for annotation in mask_annotations]
        masks[f"{item.id}.jpg"] = compose_mask(named_bitmaps)
    assert masks == MASKS_AS_LISTS
    assert all(item.media.data.shape[:2] == (20, 30) for item in imported)


def test_voc_labelmap_declares_every_mask_color(dataset):
    zip_path = run_export(dataset, "voc", {"a.jpg": MASK_WITH_IGNORED_PIXELS}, output_name="x.zip")
    with zipfile.ZipFile(zip_path) as archive, Image.open(archive.open("SegmentationClass/a.png")) as image:
        entries = [line.split(":") for line in archive.read("labelmap.txt").decode().splitlines()[1:]]
        used_colors = {",".join(map(str, color)) for _, color in image.convert("RGB").getcolors()}
    assert {len(fields) for fields in entries} == {4}
    assert used_colors == {"0,0,0", "128,0,0", "224,224,192"}
    assert used_colors <= {fields[1] for fields in entries}


def test_label_studio_sdk_accepts_config_and_predictions(dataset):
    from label_studio_sdk.converter.brush import decode_rle
    from label_studio_sdk.label_interface import LabelInterface

    directory = run_export(dataset, "label-studio")
    config = (directory / "config.xml").read_text("utf-8")
    interface = LabelInterface(config)
    assert [label.get("value") for label in ElementTree.fromstring(config).iter("Label")] == list(CLASS_NAMES)
    for image_name, task in zip(MASKS, json.loads((directory / "tasks.json").read_bytes()), strict=True):
        assert task["data"] == {"image": f"/data/local-files/?d=images/{image_name}"}
        (prediction,) = task["predictions"]
        assert interface.validate_prediction(prediction)
        values = [result["value"] for result in prediction["result"]]
        named_alphas = [
            (value["brushlabels"][0], decode_rle(value["rle"]).reshape(20, 30, 4)[..., 3]) for value in values
        ]
        assert compose_mask(named_alphas) == MASKS_AS_LISTS[image_name]
        values[0]["brushlabels"] = ["unlisted"]
        assert not interface.validate_prediction(prediction)


def test_supervision_reads_yolo_and_labelme_exports(dataset):
    from supervision import DetectionDataset

    def compose_masks(detection_dataset):
        masks = {}
        for image_path, _, detections in detection_dataset:
            class_names = [detection_dataset.classes[class_id] for class_id in detections.class_id]
            masks[image_path.rpartition("/")[2]] = compose_mask(zip(class_names, detections.mask, strict=True))
        return masks

    directory = run_export(dataset, "yolo")
    yolo_dataset = DetectionDataset.from_yolo(
        str(directory / "images"), str(directory / "labels"), str(directory / "data.yaml"), force_masks=True
    )
    assert compose_masks(yolo_dataset) == MASKS_AS_LISTS
    assert yaml.safe_load((directory / "data.yaml").read_bytes())["names"] == dict(enumerate(CLASS_NAMES[1:]))

    # supervision skips labelme's mask shapes, so only the image without holes is exported.
    directory = str(run_export(dataset, "labelme", {"b.jpg": MASKS["b.jpg"]}, output_name="labelme"))
    assert compose_masks(DetectionDataset.from_labelme(directory, directory)) == {"b.jpg": MASKS_AS_LISTS["b.jpg"]}


@pytest.mark.parametrize("format_name", ["coco", "geojson", "labelme", "yolo"])
def test_instance_options_split_touching_objects_and_drop_small_ones(dataset, format_name):
    mask = make_mask((1, 0, 0, 1, 2))
    for center in ((9, 10), (20, 10)):
        cv2.circle(mask, center, 6, 1, cv2.FILLED)
    options = InstanceOptions(split_touching=True, min_area=3)
    directory = run_export(dataset, format_name, {"a.jpg": mask}, instance_options=options)
    if format_name == "yolo":
        objects = (directory / "labels/a.txt").read_text().splitlines()
    else:
        document = json.loads(next(directory.rglob("*json")).read_text())
        objects = document[{"coco": "annotations", "geojson": "features", "labelme": "shapes"}[format_name]]
    assert len(objects) == 2
    mask[:2, 0] = 0
    assert np.array_equal(dataset.load_annotations("export").load_mask(), mask)


def test_instance_options_are_rejected_by_a_format_without_objects(dataset):
    with pytest.raises(SegsproutError, match="the voc format does not have"):
        run_export(dataset, "voc", instance_options=InstanceOptions(min_area=3))
