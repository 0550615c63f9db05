"""Adding, renaming, recoloring, removing and merging classes."""

from pathlib import Path

import numpy as np
import pytest
from studios import HttpError, open_studio, read_all_files, scribble_each_class
from synthetic_data import make_scene, read_image, save_image

import segsprout
from segsprout import SegsproutError
from segsprout.core.classes import ClassTable
from segsprout.storage.annotation_store import AnnotationStore
from segsprout.storage.class_colors import assign_hex_colors, read_class_colors


def test_externally_modified_class_list_is_not_overwritten(client, project):
    path = project.out / "studio/classes.txt"
    modified_text = path.read_text() + "sky\n"
    path.write_text(modified_text)
    with pytest.raises(HttpError, match="changed in another program"):
        client.add_classes("sea")
    assert path.read_text() == modified_text


def test_rename_normalizes_whitespace_and_keeps_tags(client, project):
    client.set_tag("00.png", 2)
    client.rename_class(2, "bar", " long  bar ")
    assert client.get_image_state("00.png")["tags"] == [2]
    assert "long bar" in (project.out / "studio/tags.csv").read_text()


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [("DISC", "already a class"), ("long_bar", "already a class 'long_bar'"), (" ", "needs a name")],
)
def test_duplicate_or_empty_name_is_rejected(client, name, expected_message):
    client.add_classes("long bar")
    with pytest.raises(HttpError, match=expected_message):
        client.add_classes(name)


def test_change_to_a_class_that_another_tab_renamed_is_a_conflict(client):
    client.rename_class(2, "bar", "long bar")
    with pytest.raises(HttpError, match=r"409.*another tab"):
        client.rename_class(2, "bar", "rod")


def read_labels_by_name(output_path):
    """Return the studio's labels in class names: tags by image name, and pixels by (image name, "mask"/"scribbles")."""
    store = AnnotationStore(output_path)
    names = np.array([*store.classes.names, *[""] * 256])
    labels = {}
    for image_name, record in store.records.items():
        label_maps = store.decode_label_maps(image_name, record, store.classes)
        for kind, label_map in zip(("scribbles", "mask"), label_maps, strict=True):
            if label_map is not None:
                labels[image_name, kind] = names[label_map].ravel().tolist()
        if record.tags is not None:
            labels[image_name] = sorted(names[list(record.tags)])
    return labels


@pytest.mark.parametrize(("fields", "new_name"), [({"mergeName": "bar"}, "bar"), ({"deleteLabels": True}, "")])
def test_removing_a_used_class_changes_no_other_label(project, studio_directory, fields, new_name):
    old_name = "=disc; red"
    labels_before = read_labels_by_name(project.out)
    # The labels of a missing image must be translated too.
    (project.images / "01.png").unlink()
    with open_studio(project.images, project.out) as client:
        with pytest.raises(HttpError, match=r"used in 00\.png"):
            client.remove_class(1, old_name)
        client.remove_class(1, old_name, **fields)
        assert client.get_class_names() == ["ground", "bar"]
        client.wait_for_model()
        assert set(np.unique(client.get_predicted_mask("04.png"))) == {0, 1}
    expected = {key: [new_name if name == old_name else name for name in row] for key, row in labels_before.items()}
    assert read_labels_by_name(project.out) == {key: row for key, row in expected.items() if any(row)}
    del labels_before["03.png"]
    assert read_labels_by_name(project.out / "kept/1") == labels_before


def test_undo_skips_the_steps_of_a_removed_class(client, project):
    for class_id, x in ((2, 5), (1, 15), (0, 25)):
        client.paint_stroke("00.png", class_id, (x, 5), width=1)
    client.remove_class(1, "disc", deleteLabels=True)
    for kind, expected in (("undo", [1, 255, 255]), ("undo", None), ("redo", [1, 255, 255]), ("redo", [1, 255, 0])):
        client.submit_edit("00.png", kind)
        path = project.out / "studio/strokes/00.png.png"
        assert (read_image(path)[5, [5, 15, 25]].tolist() if path.exists() else None) == expected


def test_queued_edit_follows_its_class_through_renames_merges_and_removals(client):
    client.add_classes("sky", "sea")
    client.rename_class(2, "bar", "rod")
    client.remove_class(2, "rod", mergeName="sea")
    client.remove_class(1, "disc")
    assert client.get_class_names() == ["background", "sky", "sea"]
    for class_id, class_name, expected_id in ((3, "sky", 1), (2, "bar", 2)):
        client.paint_stroke("00.png", class_id, (5, 5), className=class_name)
        assert client.get_scribbles("00.png")[5, 5] == expected_id
    with pytest.raises(HttpError, match="400 The class 'disc' was removed"):
        client.paint_stroke("00.png", 1, (5, 5), className="disc")


def test_prediction_from_before_a_removal_cannot_be_accepted(client):
    client.add_classes("sky", "sea")
    scribble_each_class(client, class_ids=(0, 2, 3))
    _, metadata = client.get_label_map("04.png", "prediction")
    client.remove_class(1, "disc")
    assert 3 not in client.get_predicted_mask("04.png")
    with pytest.raises(HttpError, match="Check it again"):
        client.submit_edit("04.png", "accept", prediction=metadata["id"])


def test_edited_mask_keeps_its_meaning_and_its_file_when_ids_shift(client, project):
    scribble_each_class(client)
    client.run_job()
    edited_mask = make_scene(1)[1]
    save_image(project.out / "masks/06.png", edited_mask)
    client.remove_class(1, "disc", mergeName="background")
    assert client.run_job()["state"] == "done"
    assert np.array_equal(read_image(project.out / "masks/06.png"), edited_mask == 2)
    assert np.array_equal(read_image(project.out / "kept/1/masks/06.png"), edited_mask)


def test_interrupted_removal_is_finished_at_the_next_start(project, studio_directory, monkeypatch):
    replace_path = Path.replace

    def fail_to_move_tags(path, target):
        if target == studio_directory / "tags.csv":
            raise PermissionError(13, "Permission denied", str(target))
        return replace_path(path, target)

    labels_before = read_labels_by_name(project.out)
    with open_studio(project.images, project.out) as client, monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail_to_move_tags)
        with pytest.raises(HttpError, match="Permission denied"):
            client.remove_class(0, "ground", mergeName="bar")
    with pytest.raises(SegsproutError, match="has not finished"):
        segsprout.run(project.images, project.out)
    with open_studio(project.images, project.out):
        pass
    expected = {key: ["bar" if name == "ground" else name for name in row] for key, row in labels_before.items()}
    assert read_labels_by_name(project.out) == expected


def test_removal_with_a_corrupt_label_file_changes_nothing(client, project):
    client.paint_stroke("00.png", 2, (5, 5))
    (project.out / "studio/strokes/01.png.png").write_bytes(b"corrupt")
    files_before = read_all_files(project.out / "studio")
    with pytest.raises(HttpError, match="is corrupt"):
        client.remove_class(1, "disc")
    assert read_all_files(project.out / "studio") == files_before


def test_colors_follow_their_classes_and_new_classes_get_unused_ones(client):
    def get_colors():
        return [entry["color"] for entry in client.call_json_api("GET", "classes")["classes"]]

    gray, orange, blue = get_colors()
    client.call_api("PATCH", "classes/0/color", {"expectedName": "background", "color": "#FF0000"})
    client.rename_class(0, "background", "ground")
    client.remove_class(1, "disc")
    client.add_classes("sky")
    assert get_colors()[:2] == ["#ff0000", blue]
    assert get_colors()[2] in (gray, orange)
    with pytest.raises(HttpError, match="400"):
        client.call_api("PATCH", "classes/0/color", {"expectedName": "ground", "color": "red"})


def test_chosen_color_matches_another_spelling_of_the_name():
    assert assign_hex_colors(ClassTable(("Long_Bar",)), {"long bar": "#010203"}) == ["#010203"]


@pytest.mark.parametrize("content", ["{", "[]", '{"a": "red"}'])
def test_invalid_color_file_is_named(tmp_path, content):
    (tmp_path / "studio").mkdir()
    (tmp_path / "studio/colors.json").write_text(content)
    with pytest.raises(SegsproutError, match=r"colors\.json"):
        read_class_colors(tmp_path, ClassTable(("a",)))


def test_adding_class_id_255_converts_the_ignore_index_to_16_bits(project, fake_method):
    project.classes.write_text("".join(f"class {index}\n" for index in range(255)))
    with open_studio(project.images, project.out, classes=project.classes) as client:
        client.paint_stroke("01.png", 254, (5, 5), width=1)
        client.add_classes("a", "b")
        scribble_each_class(client, class_ids=(0, 255, 256))
        assert client.run_job()["state"] == "done"
    assert np.unique(read_image(project.out / "studio/strokes/01.png.png")).tolist() == [254, 65535]
    assert {0, 255, 256} <= set(np.unique(read_image(project.out / "masks/04.png")))
