"""Listing the image files in a directory tree, excluding the masks and system files stored among them.

A "name" here is a file's path relative to the root directory, with forward slashes.
"""

import base64
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from segsprout.core.errors import SegsproutError

JPEG_SUFFIXES = frozenset({".jpg", ".jpeg", ".jpe", ".jfif", ".jfi", ".jif", ".pjpeg", ".pjp", ".jpg_large"})
_COMMON_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"})
"""The formats to which users convert images that their other tools do not read."""
JPEG_2000_SUFFIXES = frozenset({".jp2", ".j2k", ".j2c", ".jpf", ".jpx"})
_OTHER_SUFFIXES = frozenset({".gif", ".apng", ".avif", ".heic", ".heif", ".hif"})
IMAGE_SUFFIXES = _COMMON_SUFFIXES | JPEG_SUFFIXES | JPEG_2000_SUFFIXES | _OTHER_SUFFIXES
TIFF_SUFFIXES = frozenset({".tif", ".tiff"})
VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi"})
STACK_SUFFIXES = TIFF_SUFFIXES | VIDEO_SUFFIXES
_LIVE_PHOTO_SUFFIXES = frozenset({".jpg", ".jpeg", ".heic"})
"""A `.mov` file with the stem of such an image is the motion clip of an iPhone's Live Photo."""
UNSUPPORTED_IMAGE_SUFFIXES = frozenset(
    {".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".srw"}  # Cameras.
    | {".czi", ".dm3", ".dm4", ".ims", ".lif", ".lsm", ".mrc", ".nd2", ".oib", ".oir", ".vsi"}  # Microscopes.
    | {".dcm", ".dicom", ".mha", ".mrxs", ".ndpi", ".nii", ".nrrd", ".qptiff", ".scn", ".svs"}  # Medical scanners.
    | {".btf", ".ecw", ".fits", ".img", ".ntf", ".sid", ".tf8"}  # Remote sensing and astronomy.
    | {".cbf", ".dib", ".dpx", ".geotiff", ".gtiff", ".pam", ".pfm", ".psb", ".ras", ".sgi", ".tf2", ".wdp"}
    | {".dds", ".exr", ".jxl", ".jxr", ".mpo", ".pbm", ".pcx", ".pgm", ".pnm", ".ppm", ".psd", ".qoi", ".tga", ".xcf"}
)
"""Image formats that are not decoded. Their files are listed anyway, so that each is reported as skipped."""
IMAGE_DIRECTORY_NAMES = frozenset({"images", "image", "imgs", "img", "jpegimages", "photos"})
MASK_DIRECTORY_NAMES = frozenset({"masks", "mask", "labels", "label", "annotations", "scribbles", "strokes", "gt"})
MASK_FILE_STEMS = frozenset({"label", "labels", "mask", "gt", "segmentation"})
"""Stems of mask files in datasets that have one directory per image."""
_UNAMBIGUOUS_MASK_SUFFIXES = (
    r"(cp_|watershed_|color_)?masks?([-_]?\d+)?|seg|(simple[ _])?segmentation|gt|ground[-_ ]?truth|scribbles?"
    r"|(gt(fine|coarse)_)?label(train)?ids|manual1|1stho"
)
MASK_SUFFIX_PATTERN = re.compile(
    rf"[-_. ]({_UNAMBIGUOUS_MASK_SUFFIXES}|labels?|annotations?|annotated|anno|strokes?|segmented|manual|lab|l)$",
    re.IGNORECASE,
)
"""Suffixes that are appended to the stem of an image to name its mask, as in `a_mask.png` or `a_mask_2.png`."""
IMAGE_MARKER_PATTERN = re.compile(
    r"[-_. ](image|img|photo|sat|rgb|raw|orig|original|input|leftimg8bit|training|test|ome)$", re.IGNORECASE
)
"""Suffixes that an image has in place of the suffix of its mask, as in `a_sat.jpg` next to `a_mask.png`."""
STATE_DIRECTORY_NAME = ".segsprout"
"""The subdirectory that holds the manifest of a run. Its presence identifies an output directory."""
EXPORT_MARKER = ".segsprout-export"
"""The file that identifies an export directory, whose image copies and masks must not be listed as input images."""

_UNAMBIGUOUS_MASK_SUFFIX_PATTERN = re.compile(rf"[-_.]({_UNAMBIGUOUS_MASK_SUFFIXES})$", re.IGNORECASE)
"""Omits suffixes that images have too, such as `_L` (the left of a stereo pair) and `_label` (a product's label)."""
_VOC_MASK_DIRECTORY_PREFIXES = ("segmentationclass", "segmentationobject")
_SIDECAR_SUFFIXES = (".json", ".xml", ".txt")
"""Suffixes of annotation files that share the stem of their image."""

_IMAGE_SIGNATURE_PATTERN = re.compile(
    rb"\xff\xd8\xff|\x89PNG|II[*+]\0|MM\0[*+]|RIFF....WEBP|GIF8[79]a|.{128}DICM", re.DOTALL
)
"""The first bytes of a JPEG, PNG, TIFF, WebP, GIF or DICOM file."""
_SIGNATURE_BYTES = 132
_LABELME_IMAGE_DATA_PATTERN = re.compile(rb'"imageData"\s*:\s*"([^"]+)"')
_LABELME_KEY_PATTERN = re.compile(rb'"(shapes|imageData|imagePath)"\s*:')
_LABELME_PROBE_BYTES = 1 << 14
_MAX_LABELME_BYTES = 1 << 28


def is_system_file(name: str) -> bool:
    """Return whether a base name is that of a hidden file, or of a macOS, Windows, Office or Synology artifact."""
    return name.startswith((".", "~$")) or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def split_suffix(name: str) -> tuple[str, str]:
    """Split a path at its last extension, which is lowercased: `a/B.JPG` gives `("a/B", ".jpg")`."""
    stem, dot, suffix = name.rpartition(".")
    if not stem or "/" in suffix:
        return name, ""
    return stem, dot + suffix.lower()


def list_unmarked_stems(stem: str, suffix_pattern: re.Pattern[str] = MASK_SUFFIX_PATTERN) -> list[str]:
    """Return `stem` without each suffix that matches, longest result first: `a_cp_masks` gives `a_cp` and `a`."""
    stems = []
    start = 0
    while match := suffix_pattern.search(stem, start):
        stems.append(stem[: match.start()])
        start = match.start() + 1
    return stems[::-1]


def walk_files(directory: Path) -> Iterator[str]:
    """Yield the names of all files below `directory`, including broken symbolic links, in no particular order.

    Symbolic links are followed unless they form a cycle. System files, and segsprout's output and export directories,
    are skipped.
    """
    # Each stack item is the name prefix of a subdirectory, and the real paths from the root down to that subdirectory.
    stack: list[tuple[str, tuple[str, ...]]] = [("", (os.path.realpath(directory),))]
    while stack:
        prefix, ancestors = stack.pop()
        for entry in _list_directory(directory / prefix):
            if entry.is_dir():
                real_path = os.path.realpath(entry.path)
                is_cycle = any(Path(ancestor).is_relative_to(real_path) for ancestor in ancestors)
                if not is_cycle and not _is_generated_directory(real_path):
                    stack.append((f"{prefix}{entry.name}/", (*ancestors, real_path)))
            elif entry.is_file() or not Path(entry.path).exists():
                yield prefix + entry.name


def mark_export(path: Path) -> None:
    """Write the hidden marker that keeps `list_image_names` from listing an exported directory or TIFF file."""
    if path.is_dir():
        (path / EXPORT_MARKER).touch()
    elif path.suffix.lower() in TIFF_SUFFIXES:
        # The size distinguishes the export from an image that later replaces it.
        _get_file_marker_path(path).write_text(str(path.stat().st_size), "ascii")


def list_image_names(directory: Path, label_paths: Collection[Path]) -> list[str]:
    """Return the sorted names of the image and video files below `directory`.

    Files that are recognizable as masks are excluded. A file without an extension is judged by its first bytes. A
    labelme file counts as an image if it embeds one whose own file is missing. An original such as `a.heic` or `a.nef`
    is represented by its converted copy `a.jpg`, if there is one.

    Args:
        directory: The root of the search.
        label_paths: Files and directories that the user passed as annotations. Masks are detected more aggressively
            inside them.
    """
    file_names = set(walk_files(directory))
    suffixes = IMAGE_SUFFIXES | VIDEO_SUFFIXES | UNSUPPORTED_IMAGE_SUFFIXES
    names = {name for name in file_names if split_suffix(name)[1] in suffixes}
    names |= {name for name in file_names if not split_suffix(name)[1] and _has_image_signature(directory / name)}
    names -= {name for name in names if split_suffix(name)[1] in TIFF_SUFFIXES and _is_exported_file(directory / name)}
    names -= _find_files_in_mask_directories(names)
    # Outside `label_paths`, a JPEG such as face_mask.jpg next to face.jpg is more likely an image than a mask.
    names -= {name for name in _find_suffixed_siblings(names, _UNAMBIGUOUS_MASK_SUFFIX_PATTERN) if not _is_jpeg(name)}

    root = directory.resolve()
    for label_path in label_paths:
        resolved_path = label_path.resolve()
        if root.is_relative_to(resolved_path):
            names -= _find_masks_in_label_directory(names, file_names, prefix="")
        elif resolved_path.is_relative_to(root):
            label_name = resolved_path.relative_to(root).as_posix()
            names -= _find_masks_in_label_directory(names, file_names, prefix=f"{label_name}/")
            names.discard(label_name)

    names -= find_converted_originals(names) | _find_live_photo_clips(names)
    image_stems = {_get_base_stem(name) for name in names}
    for name in file_names:
        is_unmatched_json = split_suffix(name)[1] == ".json" and _get_base_stem(name) not in image_stems
        if is_unmatched_json and _has_embedded_image(directory / name):
            names.add(name)
    return sorted(names)


def find_converted_originals(names: Collection[str]) -> set[str]:
    """Return the names in an uncommon format that share their directory and stem with one in a common format."""
    converted_stems = {stem for stem, suffix in map(split_suffix, names) if suffix in _COMMON_SUFFIXES}
    retained_suffixes = _COMMON_SUFFIXES | VIDEO_SUFFIXES
    uncommon_names = (name for name in names if split_suffix(name)[1] not in retained_suffixes)
    return {name for name in uncommon_names if split_suffix(name)[0] in converted_stems}


def extract_embedded_image(labelme_json: bytes) -> bytes:
    """Return the encoded image file that a labelme document stores in its base64 `imageData` field."""
    match = _LABELME_IMAGE_DATA_PATTERN.search(labelme_json)
    if match is None:
        raise ValueError("it has no imageData field")
    return base64.b64decode(match[1].replace(b"\\n", b""))


def _find_live_photo_clips(names: Collection[str]) -> set[str]:
    photo_stems = {stem for stem, suffix in map(split_suffix, names) if suffix in _LIVE_PHOTO_SUFFIXES}
    return {name for name in names if name.lower().endswith(".mov") and split_suffix(name)[0] in photo_stems}


def _list_directory(directory: Path) -> list[os.DirEntry[str]]:
    """Return the entries of `directory`, without system files."""
    try:
        with os.scandir(directory) as entries:
            return [entry for entry in entries if not is_system_file(entry.name)]
    except OSError as error:
        raise SegsproutError(f"The directory {directory} cannot be listed: {error.strerror}.") from error


def _is_generated_directory(path: str) -> bool:
    """Return whether `path` is an output or export directory of segsprout."""
    return any(os.path.lexists(Path(path, marker)) for marker in (STATE_DIRECTORY_NAME, EXPORT_MARKER))


def _get_file_marker_path(path: Path) -> Path:
    return path.with_name(f".{path.name}{EXPORT_MARKER}")


def _is_exported_file(path: Path) -> bool:
    """Return whether `mark_export` was called on the file that is now at `path`."""
    try:
        return _get_file_marker_path(path).read_bytes() == str(path.stat().st_size).encode()
    except OSError:
        return False


def _is_jpeg(name: str) -> bool:
    return split_suffix(name)[1] in JPEG_SUFFIXES


def _get_base_stem(name: str) -> str:
    """Return the case-folded base name without its extension: `a/B.jpg` gives `b`."""
    return split_suffix(name.rpartition("/")[2])[0].casefold()


def _find_files_in_mask_directories(names: Collection[str]) -> set[str]:
    """Return the names below a Pascal VOC mask directory, or below a `masks/` that has a sibling such as `images/`."""
    names_by_directory = defaultdict(list)
    for name in names:
        directory_parts = tuple(name.lower().split("/")[:-1])
        names_by_directory[directory_parts].append(name)

    image_directory_parents = set()
    for parts in names_by_directory:
        for depth, part in enumerate(parts):
            if part in IMAGE_DIRECTORY_NAMES:
                image_directory_parents.add(parts[:depth])

    mask_names = set()
    for parts, contained_names in names_by_directory.items():
        for depth, part in enumerate(parts):
            is_sibling_of_images = part in MASK_DIRECTORY_NAMES and parts[:depth] in image_directory_parents
            if is_sibling_of_images or part.startswith(_VOC_MASK_DIRECTORY_PREFIXES):
                mask_names.update(contained_names)
    return mask_names


def _find_suffixed_siblings(names: Collection[str], suffix_pattern: re.Pattern[str]) -> set[str]:
    """Return the names whose stem is another name's stem plus a match of `suffix_pattern`, such as `a_mask.png`."""
    stem_by_name = {name: split_suffix(name)[0] for name in names}
    stems = set(stem_by_name.values())
    stems |= {IMAGE_MARKER_PATTERN.sub("", stem) for stem in stems}
    return {
        name for name, stem in stem_by_name.items() if not stems.isdisjoint(list_unmarked_stems(stem, suffix_pattern))
    }


def _find_masks_in_label_directory(names: Collection[str], file_names: Collection[str], prefix: str) -> set[str]:
    """Return the masks in a directory that was passed as annotations. It may also contain the annotated images.

    Args:
        names: The candidate images below the root.
        file_names: All files below the root.
        prefix: The name of the annotation directory with a trailing slash, or "" for the root itself.
    """
    contained_names = {name for name in names if name.startswith(prefix)}
    # A file that has a sidecar annotation file is an image, whatever its name.
    sidecar_stems = {stem for stem, suffix in map(split_suffix, file_names) if suffix in _SIDECAR_SUFFIXES}
    candidates = {name for name in contained_names if split_suffix(name)[0] not in sidecar_stems}

    jpeg_names = {name for name in contained_names if _is_jpeg(name)}
    jpeg_stems = {split_suffix(name)[0] for name in jpeg_names}
    mask_names = _find_suffixed_siblings(contained_names, MASK_SUFFIX_PATTERN) - jpeg_names
    mask_names |= _find_suffixed_siblings(contained_names, _UNAMBIGUOUS_MASK_SUFFIX_PATTERN)
    mask_names |= {name for name in candidates - jpeg_names if split_suffix(name)[0] in jpeg_stems}
    mask_names |= {name for name in candidates if _get_base_stem(name).removesuffix("_viz") in MASK_FILE_STEMS}
    contains_images = bool(mask_names) or candidates != contained_names
    if contains_images:
        return mask_names & candidates

    # Otherwise every file in the directory is a mask, provided that one is named after an image elsewhere.
    external_stems = {_get_base_stem(name) for name in names if name not in contained_names}
    external_stems |= {IMAGE_MARKER_PATTERN.sub("", stem) for stem in external_stems}
    stack_stems = {_get_base_stem(name) for name in names if split_suffix(name)[1] in STACK_SUFFIXES} & external_stems
    for name in contained_names:
        stem = _get_base_stem(name)
        # The masks of single slices are in a directory that is named after their stack.
        is_slice_mask = stem.isdecimal() and _get_base_stem(name.rpartition("/")[0]) in stack_stems
        if is_slice_mask or not external_stems.isdisjoint([stem, *list_unmarked_stems(stem)]):
            return contained_names
    return set()


def _has_image_signature(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return _IMAGE_SIGNATURE_PATTERN.match(file.read(_SIGNATURE_BYTES)) is not None
    return False


def _has_embedded_image(path: Path) -> bool:
    """Return whether `path` is a labelme file with image data. Other JSON files are rejected from their first bytes."""
    if not path.is_file() or path.stat().st_size > _MAX_LABELME_BYTES:
        return False
    with path.open("rb") as file:
        first_bytes = file.read(_LABELME_PROBE_BYTES)
        if _LABELME_KEY_PATTERN.search(first_bytes) is None:
            return False
        return _LABELME_IMAGE_DATA_PATTERN.search(first_bytes + file.read()) is not None
