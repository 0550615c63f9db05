"""Digests that bind an edit to the content of the image file that the user saw when making it."""

from dataclasses import replace
from functools import lru_cache

from segsprout.imaging.sources import FileImage, ImageSource
from segsprout.storage.manifest import get_image_signature


def compute_content_digest(image: ImageSource, listed_signature: str | None = None) -> str:
    """Hash the file of `image`. Unlike a signature, the result survives a touch, a copy and another value range.

    The result is cached by the `get_image_signature` of the file: `listed_signature`, or else the current one.
    """
    assert isinstance(image, FileImage)
    return _hash_image_file(image, listed_signature or get_image_signature(image))


@lru_cache(maxsize=256)
def _hash_image_file(image: FileImage, signature: str) -> str:
    # The copy also has no cached digest, so it reads the present content.
    return replace(image, settings=replace(image.settings, value_range=None)).digest
