"""Label precedence, and matching classes by name."""

import numpy as np
import pytest

from segsprout import SegsproutError
from segsprout.core.annotations import NO_ANNOTATIONS, Box, ImageAnnotations
from segsprout.core.classes import ClassTable
from segsprout.storage.annotation_merging import AnnotationMerger, make_class_remapper, merge_class_tables
from segsprout.storage.removed_classes import read_removed_classes

CLASSES = ClassTable(("sky", "cat", "dog"))


def make_loader(*values):
    """Return a function that loads a one-row uint8 label map."""
    return lambda: np.array([values], np.uint8)


def test_classes_are_matched_across_spellings():
    input_classes = ClassTable(("sky", "tabby_cat"))
    studio_classes = ClassTable(("Tabby Cat", "dog", "sky"))
    classes = merge_class_tables(input_classes, studio_classes)
    assert classes.names == ("sky", "tabby_cat", "dog")
    remap = make_class_remapper(studio_classes, classes)
    annotations = remap(ImageAnnotations(mask=make_loader(0, 1, 2, 255), tags=frozenset({0})))
    assert (annotations.mask().tolist(), annotations.tags) == ([[1, 2, 0, 255]], {1})


def test_two_spellings_in_one_table_remain_two_classes():
    assert merge_class_tables(ClassTable(("cat",)), ClassTable(("CAT", "cat"))).names == ("cat", "CAT")


def test_studio_replaces_mask_and_tags_and_overlays_scribbles():
    box = Box(class_id=1, left=0, top=0, right=1, bottom=1)
    input_annotations = ImageAnnotations(make_loader(0, 0, 0), make_loader(1, 1, 255), (box,), frozenset({1}))
    studio_annotations = ImageAnnotations(make_loader(2, 2, 2), make_loader(255, 0, 255), tags=frozenset())
    merged = AnnotationMerger(CLASSES, CLASSES).merge_annotations(input_annotations, studio_annotations)
    assert merged.mask().tolist() == [[2, 2, 2]]
    assert merged.scribbles().tolist() == [[1, 0, 255]]
    assert (merged.boxes, merged.tags) == ((box,), set())


def test_edited_mask_replaces_all_pixel_labels_but_not_tags():
    annotations = ImageAnnotations(make_loader(0, 0), make_loader(1, 1), tags=frozenset({1}))
    merged = AnnotationMerger(CLASSES, CLASSES).merge_annotations(annotations, annotations, make_loader(2, 255))
    assert (merged.mask().tolist(), merged.scribbles, merged.tags) == ([[2, 255]], None, {1})


def test_edited_mask_is_translated_from_run_ids_to_target_ids():
    studio_classes = ClassTable(("dog", "sky", "cat"))
    merger = AnnotationMerger(ClassTable(("sky", "cat")), studio_classes, target_classes=studio_classes)
    assert merger.run_classes == CLASSES
    merged = merger.merge_annotations(NO_ANNOTATIONS, NO_ANNOTATIONS, make_loader(0, 1, 2, 255))
    assert merged.mask().tolist() == [[1, 2, 0, 255]]


def test_tags_and_boxes_of_removed_input_classes_are_dropped_or_merged():
    input_classes = ClassTable(("background", "Puppy", "glare", "shadow", "dog"))
    removed_classes = {"puppy": "dog", "glare": None, "shadow": "background"}
    merger = AnnotationMerger(input_classes, ClassTable(("dog", "background")), removed_classes=removed_classes)
    boxes = tuple(Box(class_id, 0, 0, 2, 2) for class_id in (1, 2, 3))
    merged = merger.merge_annotations(ImageAnnotations(boxes=boxes, tags=frozenset({2})), ImageAnnotations())
    assert merger.run_classes.names == ("background", "dog")
    assert merged == ImageAnnotations(boxes=(Box(1, 0, 0, 2, 2),), tags=None)


@pytest.mark.parametrize("content", ["{", "[]", '{"a": "missing"}', '{"a": []}'])
def test_invalid_file_of_removed_classes_is_named(tmp_path, content):
    (tmp_path / "removed-classes.json").write_text(content)
    with pytest.raises(SegsproutError, match=r"removed-classes\.json"):
        read_removed_classes(tmp_path, CLASSES)
