"""The files in `studio/`: reopening them, using them in runs, editing them externally, and changing their images."""

import csv
import shutil

import numpy as np
import pytest
from PIL import Image
from studios import HttpError, open_studio, read_all_files
from synthetic_data import are_masks_equal, make_scene, read_image, save_image

import segsprout
from segsprout import SegsproutError
from segsprout.storage.annotation_store import AnnotationStore
from segsprout.studio.session import compute_key


def test_new_studio_loads_the_stored_annotations(project, studio_directory):
    with open_studio(project.images, project.out) as client:
        assert client.get_class_names() == ["ground", "=disc; red", "bar"]
        assert client.get_list_keys("labeled") == [compute_key(f"0{index}.png") for index in range(4)]
        assert client.get_image_state("01.png")["hasAcceptedMask"]
        assert client.get_image_state("02.png")["tags"] == [1]


def test_run_uses_the_stored_annotations_as_if_they_were_passed_as_options(project, studio_directory):
    files_before = read_all_files(studio_directory)
    counts = segsprout.run(project.images, project.out)["counts"]
    assert (counts["with_masks"], counts["with_strokes"], counts["with_tags"]) == (1, 2, 2)
    segsprout.run(
        project.images,
        project.directory / "other",
        classes=studio_directory / "classes.txt",
        masks=studio_directory / "masks",
        scribbles=studio_directory / "strokes",
        tags=studio_directory / "tags.csv",
    )
    assert are_masks_equal(project.out / "masks", project.directory / "other/masks")
    # The first row of 01.png has a stroke on top of the accepted mask.
    mask = read_image(project.out / "masks/01.png")
    assert np.array_equal(mask[1:], read_image(studio_directory / "masks/01.png.png")[1:])
    assert (mask[0] == 2).all()
    assert read_all_files(studio_directory) == files_before


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "P"])
def test_label_maps_can_be_resaved_in_another_png_mode(project, studio_directory, mode):
    segsprout.run(project.images, project.out)
    for path in studio_directory.glob("*/*.png"):
        Image.fromarray(read_image(path)).convert(mode).save(path)
    assert segsprout.run(project.images, project.out)["counts"]["made"] == 0


def test_transparent_pixels_are_unlabeled_and_a_color_palette_is_rejected(project, studio_directory):
    segsprout.run(project.images, project.out)
    path = studio_directory / "strokes/00.png.png"
    class_ids = read_image(path)
    rgba = np.dstack([class_ids, class_ids, class_ids, np.full_like(class_ids, 255)])
    rgba[class_ids == 255] = 0
    save_image(path, rgba)
    assert segsprout.run(project.images, project.out)["counts"]["made"] == 0

    rgb = np.dstack([class_ids, class_ids, class_ids])
    rgb[class_ids == 1] = (1, 1, 0)
    Image.fromarray(rgb).quantize().save(path)
    with pytest.raises(SegsproutError, match="holds colours"):
        segsprout.run(project.images, project.out)


@pytest.mark.parametrize(("separator", "encoding"), [(",", "utf-8-sig"), (";", "utf-8"), ("\t", "utf-16")])
def test_tags_can_be_resaved_by_a_spreadsheet(project, studio_directory, separator, encoding):
    def write_tags(*rows):
        with (studio_directory / "tags.csv").open("w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=separator).writerows([["My tags", ""], ["Image", "Tags"], *rows, ["  "]])

    _, *rows = csv.reader((studio_directory / "tags.csv").read_text().splitlines())
    write_tags(*rows, ["03.png", "ground"], ["04.png", "Bar, ground "])
    records = AnnotationStore(project.out).records
    tags = {name: record.tags for name, record in records.items() if record.tags is not None}
    assert tags == {"02.png": {1}, "03.png": {0, 2}, "04.png": {0, 2}}

    write_tags(["04.png", "baar"])
    with pytest.raises(SegsproutError, match=r"04\.png with 'baar'"):
        AnnotationStore(project.out)
    write_tags(["04.png", "bar", "ground"])
    with pytest.raises(SegsproutError, match="more cells"):
        AnnotationStore(project.out)


def test_annotations_of_a_missing_image_are_kept_with_a_warning(project, studio_directory, capsys):
    (project.images / "02.png").unlink()
    with open_studio(project.images, project.out, display=True) as client:
        client.set_tag("03.png", 0)
    assert "1 missing image, such as 02.png" in capsys.readouterr().err
    assert "02.png" in (studio_directory / "tags.csv").read_text()
    assert "1 missing image" in " ".join(segsprout.run(project.images, project.out)["warnings"])


def test_annotations_are_rejected_for_an_image_of_another_size(project, studio_directory):
    save_image(project.images / "00.png", make_scene(0, (30, 30))[0])
    files_before = read_all_files(studio_directory)
    with pytest.raises(SegsproutError, match=r"made for an image of 64×48, and 00\.png is now 30×30"):
        segsprout.run(project.images, project.out)
    with open_studio(project.images, project.out) as client, pytest.raises(HttpError, match="is now 30×30"):
        client.paint_stroke("00.png", 1, (5, 5))
    assert read_all_files(studio_directory) == files_before


@pytest.mark.parametrize(
    ("image_name", "annotation_file"),
    [("00.png", "strokes/00.png.png"), ("01.png", "masks/01.png.png"), ("06.png", "masks/06.png")],
)
def test_annotations_survive_retouching_but_not_replacement_of_the_image(
    project, studio_directory, image_name, annotation_file
):
    def run_and_count_masks():
        return segsprout.run(project.images, project.out)["counts"]["with_masks"]

    image_path = project.images / image_name
    (studio_directory / "strokes/01.png.png").unlink()
    run_and_count_masks()
    save_image(project.out / "masks/06.png", np.ones((48, 64), np.uint8))
    assert run_and_count_masks() == 2

    gamma_corrected = 255 * (read_image(image_path) / 255) ** 0.6
    save_image(image_path, gamma_corrected.astype(np.uint8))
    assert run_and_count_masks() == 2

    save_image(image_path, make_scene(7)[0][::-1])
    expected_message = f"{annotation_file} was made for another image than {image_name}"
    with pytest.raises(SegsproutError, match=expected_message):
        run_and_count_masks()
    # The studio does not start if its own annotation is affected, and reports an edited mask in its status.
    with pytest.raises(SegsproutError, match=expected_message), open_studio(project.images, project.out) as client:
        raise SegsproutError(client.get_status()["model"]["errorMessage"])

    shutil.rmtree(project.out / ".segsprout/labelled")
    assert run_and_count_masks() == 2


def test_annotations_are_rejected_for_a_neighboring_frame_after_renumbering(project, studio_directory):
    next_frame = np.roll(read_image(project.images / "00.png"), 1, axis=1)
    (project.images / "00.png").rename(project.images / "08.png")
    save_image(project.images / "00.png", next_frame)
    with pytest.raises(SegsproutError, match=r"another image than 00\.png"):
        segsprout.run(project.images, project.out)


def test_stroke_is_rejected_if_the_image_was_replaced_during_the_session(client, project):
    client.paint_stroke("00.png", 1, (5, 5))
    save_image(project.images / "00.png", make_scene(7)[0][::-1])
    with pytest.raises(HttpError, match="another image"):
        client.paint_stroke("00.png", 2, (25, 25))


def test_queued_edit_applies_to_a_touched_image_but_not_to_a_replaced_one(client, project):
    path = project.images / "00.png"
    digest = client.get_image_state("00.png")["contentDigest"]
    original_content = path.read_bytes()
    save_image(path, make_scene(7)[0])
    with pytest.raises(HttpError, match="400 The image file was replaced"):
        client.paint_stroke("00.png", 1, (5, 5), contentDigest=digest)
    assert not (project.out / "studio/strokes").exists()

    path.write_bytes(original_content)
    client.paint_stroke("00.png", 1, (5, 5), contentDigest=digest)
    assert client.get_scribbles("00.png")[5, 5] == 1


def test_different_value_range_does_not_change_the_image_identity(project, fake_method):
    for path in project.images.iterdir():
        save_image(path, read_image(path)[..., 0].astype(np.uint16) * 200)
    with open_studio(project.images, project.out, classes=project.classes, value_range=(0, 255)) as client:
        client.paint_stroke("00.png", 1, (5, 5))
        client.paint_stroke("00.png", 2, (25, 25))
    assert segsprout.run(project.images, project.out)["counts"]["with_strokes"] == 1


def test_annotations_inside_the_image_directory_are_not_listed_as_images(project, fake_method):
    with open_studio(project.images, project.images / "result") as client:
        client.add_classes("disc")
        client.paint_stroke("00.png", 0, (5, 5))
    assert len(segsprout.check(project.images).pictures) == 8
