"""Moving the annotations of one page of a TIFF file to that page's slice, once the file is read as a stack.

With `--page N`, and in releases without stacks, a multi-page TIFF is one image under the name of its file.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from segsprout.imaging.discovery import STATE_DIRECTORY_NAME
from segsprout.imaging.sources import FileImage, ImageSource
from segsprout.imaging.stacks import SliceImage, get_page_reader, group_slices
from segsprout.storage.annotation_store import EMPTY_RECORD, AnnotationStore
from segsprout.storage.checkpoint import write_json
from segsprout.storage.image_identity import ImageIdentityChecker
from segsprout.storage.manifest import MaskRecord, split_image_signature
from segsprout.storage.output_directory import OutputDirectory

_FORMER_SLICES_FILE = "former-pages.json"
"""Lists the names of the slices that the output directory once had under the name of their file."""
_SIGNATURE_PAGE_PATTERN = re.compile(r"(?:None|\(.*?\)) (\d+) ")
"""The bands and the page, with which the settings in an image signature start."""


def migrate_page_annotations(output: OutputDirectory, images: Sequence[ImageSource]) -> set[str]:
    """Reassign the masks and the studio's annotations that are stored under the name of a stack to their slice.

    Returns the names of those slices, including the ones of earlier calls. Raises `SegsproutError` if such an
    annotation was made for another image.
    """
    slices_by_name = {stack.name: slices for stack, slices in group_slices(images).items() if not stack.is_video}
    if not slices_by_name:
        return set()
    records = {record.image_name: record for record in output.manifest.iter_records()}
    store = AnnotationStore(output.path)
    checker = ImageIdentityChecker(output.path, images, read_only=True)
    list_path = output.path / STATE_DIRECTORY_NAME / _FORMER_SLICES_FILE
    former_names = _read_names(list_path)

    for stack_name, slices in slices_by_name.items():
        record = records.get(stack_name)
        if record is None and stack_name not in store.records:
            continue
        slices_by_page = dict(zip(get_page_reader(slices[0].path).layout.pages, slices, strict=True))
        run_page = 1 if record is None else _parse_page(record)
        if run_page in slices_by_page:
            # The list is written first, because nothing else tells after an interruption that there was a page.
            former_names.add(slices_by_page[run_page].name)
            write_json(list_path, {"slices": sorted(former_names)})
            if record is not None:
                _reassign_mask(output, checker, record, slices_by_page[run_page], run_page)
        if stack_name in store.records:
            _move_studio_record(output, checker, store, slices_by_page, run_page)
    return former_names


def _reassign_mask(
    output: OutputDirectory, checker: ImageIdentityChecker, record: MaskRecord, image: SliceImage, page: int
) -> None:
    """Record that a mask belongs to the slice `image`. If it is edited, the next run moves it to the slice's path."""
    path = output.masks_directory / record.mask_path
    if path.is_file():
        checker.verify_and_record(_create_page_image(image, page), path, path.read_bytes())
    output.manifest.update_record(record.mask_path, image_name=image.name)


def _move_studio_record(
    output: OutputDirectory,
    checker: ImageIdentityChecker,
    store: AnnotationStore,
    slices_by_page: Mapping[int, SliceImage],
    run_page: int,
) -> None:
    """Move a stack's studio annotations to their slice, unless that has others. Their page may not be `run_page`."""
    first_slice = next(iter(slices_by_page.values()))
    stack_name = first_slice.stack.name
    bands = first_slice.settings.bands
    pages = [run_page, *range(1, max(slices_by_page) + 1)]
    paths = [subdirectory / f"{stack_name}.png" for subdirectory in sorted(store.directory.iterdir())]
    recorded_pages = (checker.find_recorded_page(path, bands, pages) for path in paths if path.is_file())
    page = next(filter(None, recorded_pages), run_page)
    image = slices_by_page.get(page)
    record = store.records[stack_name]
    if image is None or store.records.get(image.name, record) != record:
        return
    store.verify_image_identity(checker, _create_page_image(image, page), record)
    store.write_record(image.name, record)
    store.write_record(stack_name, EMPTY_RECORD)
    output.display.say(f"The studio's labels of page {page} of {stack_name} are now those of {image.name}.")


def _create_page_image(image: SliceImage, page: int) -> FileImage:
    """Return the slice as the image that `--page` makes of it."""
    return FileImage(image.stack.name, image.path, replace(image.settings, page=page))


def _parse_page(record: MaskRecord) -> int:
    match = _SIGNATURE_PAGE_PATTERN.match(split_image_signature(record.image_signature)[1])
    return 1 if match is None else int(match[1])


def _read_names(path: Path) -> set[str]:
    """Return the slice names in the list at `path`, or none if it is missing or corrupt."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return set(json.loads(path.read_bytes())["slices"])
    return set()
