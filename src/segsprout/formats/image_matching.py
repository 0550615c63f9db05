"""Resolution of the image names in annotation files to the images of the dataset.

A name is matched by its file name first. Directories then choose among the images with that file name, by the longest
common path suffix, so that paths recorded on another computer still resolve. A relative path whose directories
contradict the image's does not; see `directory_conflicts`.

A slice is matched like an image that is named after its number, in a directory that is named after its stack. The name
of the stack's file matches a `StackReference`.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from math import inf
from typing import NamedTuple, TypeAlias
from urllib.parse import unquote

from segsprout.core.errors import SegsproutError
from segsprout.formats.class_names import format_truncated_list, is_number, make_name_key
from segsprout.formats.directory_conflicts import are_unrelated_paths, has_sibling_conflict
from segsprout.formats.stack_references import StackReference, group_by_file, split_image_name
from segsprout.imaging.discovery import (
    IMAGE_DIRECTORY_NAMES,
    IMAGE_MARKER_PATTERN,
    IMAGE_SUFFIXES,
    MASK_DIRECTORY_NAMES,
    STACK_SUFFIXES,
    list_unmarked_stems,
    split_suffix,
)
from segsprout.imaging.sources import ImageSource

DirectoryParts: TypeAlias = tuple[str, ...]
"""The case-folded components of a directory path, without generic names; see `split_directory`."""

GENERIC_DIRECTORY_NAMES = IMAGE_DIRECTORY_NAMES | MASK_DIRECTORY_NAMES | {"", ".", "..", "segmentationclass"}
"""Directory names that indicate a type of file, and do not help to identify an image."""

_UPLOAD_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}(-|__)")
"""The prefix that Label Studio adds to an uploaded file (`-`), or to a file from storage in its exports (`__`)."""
_UNSAFE_CHARACTER_PATTERN = re.compile(r"[^-\w.]")
_ROLE_PREFIX_PATTERN = re.compile(r"^(?:(image|img|photo)|mask|label|seg|gt)[-_ ]?(?=\d)|^(?:mask|label|seg|gt)[-_]")
"""The prefix in `image_01` (group 1), or in the name of its mask, `mask_01`."""
_ABSOLUTE_PATH_PATTERN = re.compile(r"^[/~]|:(/|$)")
"""A root, a home directory, a drive or a URL scheme."""
_ROOT = "/"
"""The first component of a complete path, which distinguishes it from a path suffix."""


class ImageMatch(NamedTuple):
    """The image that a name resolves to, and the quality of the match.

    Attributes:
        image: The matched image.
        directories: The directories in the name. Empty if the name equals the image's name.
        directory_score: The number of trailing directories that the name shares with the image, or infinity if all
            directories are equal.
        fallback_rank: The number of file name variants that were tried before the one that matched. Lower is better.
        is_unrelated: Whether the name is a relative path whose directories have nothing in common with the image's.
    """

    image: ImageSource
    directories: DirectoryParts
    directory_score: float
    fallback_rank: int
    is_unrelated: bool = False

    @property
    def is_partial(self) -> bool:
        """Whether the name has directories, and they differ from the image's."""
        return bool(self.directories) and self.directory_score < inf


class AmbiguousNameError(SegsproutError):
    """A name matches several images equally well."""


class ImageMatcher:
    """Looks up images by name. Only complete file names and stems match, never prefixes or positions in a list.

    Attributes:
        images: The images by name.
        files: The images by file name, with a `StackReference` in place of the slices of each stack.
    """

    def __init__(self, images: Sequence[ImageSource]) -> None:
        self.images = {image.name: image for image in images}
        self.files = group_by_file(images)
        # Keyed by the id() of a candidate list. The cached name indexes keep those lists alive.
        self._suffix_indexes: dict[int, dict[DirectoryParts, list[ImageSource]]] = {}

    def find_image(self, name: str, base_directories: DirectoryParts = ()) -> ImageMatch | None:
        """Find the image that `name` refers to, or return None.

        The extension of `name` may be missing or differ from the image's. `base_directories`, the location of the
        annotation file, is used to break ties. Raises AmbiguousNameError if a tie remains.
        """
        image = self.images.get(name) or self.files.get(name)
        if image is not None:
            return ImageMatch(image, (), inf, 0)
        directory, _, basename = name.replace("\\", "/").strip().rpartition("/")
        directories = split_directory(directory)
        is_relative = not _ABSOLUTE_PATH_PATTERN.search(directory)
        # A source's own directory may be anywhere, so a name such as `2024` says nothing about its images.
        label_directories = directories or tuple(part for part in base_directories[-1:] if not is_number(part))
        for fallback_rank, candidates in enumerate(self._iter_candidates(_fold_case(basename))):
            if not candidates:
                continue
            selected = self._select_by_directory(candidates, directories)
            if len(selected) > 1 and base_directories:
                selected = self._select_by_directory(candidates, base_directories + directories)
            if len(selected) > 1:
                selected = [image for image in selected if _matches_case(image, basename)] or selected
            selected = [image for image in selected if self._is_identified(image, base_directories + directories)]
            if not selected:
                continue
            image_directories = _get_image_directories(selected[0])
            # b/1.png is the mask of b/1.jpg. If that image was deleted, the mask must not be matched to a/1.jpg.
            if directories and directories[-1] in self._parent_names and directories[-1] not in image_directories:
                continue
            if is_relative and all(
                has_sibling_conflict(label_directories, _get_image_directories(image)) for image in selected
            ):
                continue
            if len(selected) > 1:
                raise AmbiguousNameError(
                    f"{name} could refer to any of {format_truncated_list(map(get_matched_name, selected), 5)}. "
                    "Specify the image by its full path relative to the image directory, with its extension."
                )
            score = inf if image_directories == directories else _count_common_suffix(image_directories, directories)
            is_unrelated = is_relative and are_unrelated_paths(directories, image_directories)
            return ImageMatch(selected[0], directories, score, fallback_rank, is_unrelated)
        return None

    def _is_identified(self, image: ImageSource, directories: DirectoryParts) -> bool:
        """Return whether the file name of `image` can refer to it in `directories`. A slice also needs its stack."""
        is_slice = split_image_name(get_matched_name(image))[1] is not None
        if not is_slice or len(self.files) == 1:
            return True
        stack_stem = _get_image_directories(image)[-1]
        return any(stack_stem in (directory, *list_unmarked_stems(directory)) for directory in directories)

    def _iter_candidates(self, basename: str) -> Iterator[list[ImageSource] | None]:
        """Yield the images (None if there are none) for each variant of a case-folded file name, most literal first."""
        stem, suffix = split_suffix(basename)
        if suffix not in IMAGE_SUFFIXES:
            stem = basename
        index = self._images_by_file_name
        yield index.get(basename)
        yield index.get(stem)
        unmarked_stems = list_unmarked_stems(stem)
        yield _find_first(index, unmarked_stems)
        original_names = [_UPLOAD_PREFIX_PATTERN.sub("", name) for name in (basename, stem)]
        yield _find_first(index, original_names)
        original_names += list_unmarked_stems(original_names[1])
        # Label Studio stores names without spaces and brackets, and percent-encodes them in its URLs.
        yield _find_first(self._images_by_safe_name, (_make_safe_name(unquote(name)) for name in original_names))
        yield _find_first(self._images_by_unmarked_stem, unmarked_stems)
        mask_prefix = _ROLE_PREFIX_PATTERN.match(stem)
        if mask_prefix and not mask_prefix[1]:
            identifier = stem[mask_prefix.end() :]
            yield index.get(identifier) or self._images_by_unmarked_stem.get(identifier)
        # A spreadsheet converts the name 007 to 7 or 7.0.
        digits = basename.removesuffix(".0")
        if is_number(digits):
            yield self._images_by_number.get(int(digits))
        # The number of a slice needs no leading zeros.
        for number in filter(is_number, (stem, *unmarked_stems)):
            yield self._slices_by_number.get(int(number))

    def _select_by_directory(self, candidates: list[ImageSource], directories: DirectoryParts) -> list[ImageSource]:
        """Return the candidates whose directories have the longest common suffix with `directories`."""
        if len(candidates) == 1:
            return candidates
        suffix_index = self._get_suffix_index(candidates)
        # The empty suffix is always in the index.
        longest_suffix = next(suffix for suffix in _iter_path_suffixes(directories) if suffix in suffix_index)
        closest = suffix_index[longest_suffix]
        if len(closest) == 1:
            return closest
        # Prefer an image whose entire path is the common suffix: /old/a/1.jpg refers to a/1.jpg, not to b/a/1.jpg.
        common_length = _count_common_suffix(_get_image_directories(closest[0]), directories)
        common_suffix = directories[len(directories) - common_length :]
        return suffix_index.get((_ROOT, *common_suffix), closest)

    def _get_suffix_index(self, candidates: list[ImageSource]) -> dict[DirectoryParts, list[ImageSource]]:
        """Return the candidates grouped by every suffix of their directory path. The result is cached."""
        if id(candidates) not in self._suffix_indexes:
            suffix_index = defaultdict(list)
            for image in candidates:
                for suffix in _iter_path_suffixes(_get_image_directories(image)):
                    suffix_index[suffix].append(image)
            self._suffix_indexes[id(candidates)] = suffix_index
        return self._suffix_indexes[id(candidates)]

    @cached_property
    def _images_by_file_name(self) -> dict[str, list[ImageSource]]:
        """The images by case-folded file name, with and without the extension."""
        index = defaultdict(list)
        for name, image in (self.images | self.files).items():
            basename = _fold_case(name.rpartition("/")[2])
            for key in {basename, split_suffix(basename)[0]}:
                index[key].append(image)
        return index

    @cached_property
    def _images_by_safe_name(self) -> dict[str, list[ImageSource]]:
        """The images by `_make_safe_name` of their file name, with and without the extension."""
        index: dict[str, list[ImageSource]] = defaultdict(list)
        for key, images in self._images_by_file_name.items():
            index[_make_safe_name(key)] += images
        return index

    @cached_property
    def _images_by_unmarked_stem(self) -> dict[str, list[ImageSource]]:
        """The images whose stem marks them as images, by the rest of it: `01_sat` and `image_01` under `01`."""
        index = defaultdict(list)
        for name, image in self.files.items():
            stem = split_suffix(_fold_case(name.rpartition("/")[2]))[0]
            prefix = _ROLE_PREFIX_PATTERN.match(stem)
            unmarked_stem = stem[prefix.end() :] if prefix and prefix[1] else IMAGE_MARKER_PATTERN.sub("", stem)
            if unmarked_stem != stem:
                index[unmarked_stem].append(image)
        return index

    @cached_property
    def _images_by_number(self) -> dict[int, list[ImageSource]]:
        """The images whose stem is an integer, by its value."""
        index: dict[int, list[ImageSource]] = defaultdict(list)
        for key, images in self._images_by_file_name.items():
            if is_number(key):
                index[int(key)] += images
        return index

    @cached_property
    def _slices_by_number(self) -> dict[int, list[ImageSource]]:
        """The slices of all stacks, by their 1-based number."""
        index = defaultdict(list)
        for name, image in self.images.items():
            if (number := split_image_name(name)[1]) is not None:
                index[number].append(image)
        return index

    @cached_property
    def _parent_names(self) -> set[str]:
        """The innermost non-generic directory name of every image."""
        return {directories[-1] for directories in map(_get_image_directories, self.files.values()) if directories}


def get_matched_name(image: ImageSource) -> str:
    """Return the name under which `image` is matched: that of its file for a `StackReference`, and else its own."""
    return image.stack_name if isinstance(image, StackReference) else image.name


def mirrors_image_directories(match: ImageMatch) -> bool:
    """Return whether the image is in a subdirectory, and the matched name repeats it."""
    return bool(_get_image_directories(match.image)) and match.directory_score > 0


def find_unexplained_directories(
    matches: Sequence[ImageMatch | None], class_keys: Container[str]
) -> set[DirectoryParts]:
    """Return the label directories of unrelated matches that may mirror an image directory that is missing.

    A label directory cannot be such a mirror if it is named after a class (`class_keys` are by `make_name_key`), if it
    labels several image directories, or if it labels an image together with another directory.
    """
    image_directories = defaultdict(set)
    label_directories = defaultdict(set)
    for match in matches:
        if match and match.is_unrelated:
            image_directories[match.directories].add(_get_image_directories(match.image))
            label_directories[match.image.name].add(match.directories)
    explained_directories = {
        directories
        for directories, targets in image_directories.items()
        if len(targets) > 1 or make_name_key(directories[-1]) in class_keys
    }
    explained_directories.update(*(shared for shared in label_directories.values() if len(shared) > 1))
    return image_directories.keys() - explained_directories


def find_best_matches(matches: Iterable[ImageMatch | None]) -> dict[str, ImageMatch]:
    """Return, for each matched image name, the first match with the highest directory score."""
    best_matches: dict[str, ImageMatch] = {}
    for match in matches:
        if match is None:
            continue
        best = best_matches.get(match.image.name)
        if best is None or match.directory_score > best.directory_score:
            best_matches[match.image.name] = match
    return best_matches


def make_mask_names(image_names: Iterable[str]) -> dict[str, str]:
    """Map each image name to a mask path that is unique even on a case-insensitive file system.

    The mask of `a/b.jpg` is `a/b.png`, or `a/b.jpg.png` if another image has the same stem.
    """
    stems = {name: split_suffix(name)[0] for name in image_names}
    # Resolving one collision can cause another: 1.jpg with 1.png, and then with 1.jpg.png.
    while True:
        stem_counts = Counter(map(_fold_case, stems.values()))
        colliding_names = [name for name, stem in stems.items() if stem_counts[_fold_case(stem)] > 1 and stem != name]
        if not colliding_names:
            return {name: f"{stem}.png" for name, stem in stems.items()}
        for name in colliding_names:
            stems[name] = name


@lru_cache(maxsize=4096)
def split_directory(directory: str) -> DirectoryParts:
    """Split a path at forward slashes into case-folded components, dropping `GENERIC_DIRECTORY_NAMES`.

    The name of a stack loses its extension, so that `stack/6.png` matches `stack.tif/000006`.
    """
    parts = (part for part in _fold_case(directory).split("/") if part not in GENERIC_DIRECTORY_NAMES)
    return tuple(split_suffix(part)[0] if split_suffix(part)[1] in STACK_SUFFIXES else part for part in parts)


def _find_first(index: dict[str, list[ImageSource]], keys: Iterable[str]) -> list[ImageSource] | None:
    return next(filter(None, map(index.get, filter(None, keys))), None)


def _make_safe_name(name: str) -> str:
    """Rewrite a file name as Django's `get_valid_filename` does for an upload: `wall (1).jpg` gives `wall_1.jpg`."""
    return _UNSAFE_CHARACTER_PATTERN.sub("", _fold_case(name).strip().replace(" ", "_"))


def _get_image_directories(image: ImageSource) -> DirectoryParts:
    return split_directory(get_matched_name(image).rpartition("/")[0])


def _iter_path_suffixes(directories: DirectoryParts) -> Iterator[DirectoryParts]:
    """Yield the suffixes of a path from longest to shortest: ("/", "a", "b"), ("a", "b"), ("b",), ()."""
    path = (_ROOT, *directories)
    for start in range(len(path) + 1):
        yield path[start:]


def _count_common_suffix(first: DirectoryParts, second: DirectoryParts) -> int:
    """Count the trailing components that are equal in both paths."""
    count = 0
    for first_part, second_part in zip(reversed(first), reversed(second), strict=False):
        if first_part != second_part:
            break
        count += 1
    return count


def _matches_case(image: ImageSource, basename: str) -> bool:
    """Return whether `basename` equals the image's file name or stem, including letter case."""
    image_basename = get_matched_name(image).rpartition("/")[2]
    return basename in (image_basename, split_suffix(image_basename)[0])


def _fold_case(name: str) -> str:
    """Normalize a file name for comparison regardless of letter case and Unicode normalization form."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFKC", name).casefold()
