"""`overview`: a figure of each stage of the sgp method for one query image."""

from pathlib import Path
from typing import Any, Unpack

from PIL import Image, PngImagePlugin

from segsprout.core.atomic_write import atomic_write
from segsprout.core.errors import SegsproutError
from segsprout.imaging.sources import FileImage, ImageSource
from segsprout.jobs.config import Options, PathInput, parse_options, to_absolute_path
from segsprout.jobs.dataset import Dataset, load_dataset, validate_dataset
from segsprout.methods import sgp
from segsprout.methods.sgp.visualization import draw_overview

# A PNG text entry that identifies a file as an overview, which may be overwritten.
_MARKER_KEY = "Software"
_MARKER_VALUE = "segsprout overview"


def overview(images: Any, query: PathInput, to: PathInput, **options: Unpack[Options]) -> None:
    """Write a PNG to the path `to` that shows every stage of sgp for `query`.

    `query` is one of the images, by name or path, or any other image file. It is excluded from the training data.
    """
    config, context = parse_options({"method": "sgp", **options})
    settings = config.settings
    if settings.method != "sgp":
        raise SegsproutError(f"The overview shows the stages of sgp, not {settings.method}. Leave the method out.")
    figure_path = to_absolute_path(to)
    _check_figure_path(figure_path)

    with context.open_executor() as executor:
        dataset = validate_dataset(load_dataset(images, config, context.thread_executor), settings)
        dataset.report_messages(context.display)
        query_image = _find_query_image(dataset, query)
        query_pixels = query_image.read()
        database_images = {
            image.name: image
            for image in dataset.pictures
            if dataset.labels.get_annotations(image.name).has_pixel_labels and image.digest != query_image.digest
        }
        if not database_images:
            raise SegsproutError(f"{query} is the only labelled image. Choose another query, or label another image.")
        feature_context = context.feature_context.restrict_cache(dataset.pictures)
        fit_result = sgp.fit(list(database_images.values()), dataset.labels, settings, feature_context, executor)
        predictor = fit_result.predictor
        transfer = predictor.transfer_labels(query_image)

    similar_images = (
        (database_images[name].read(), predictor.database.entries[name]) for name in transfer.similar_ranks
    )
    figure = Image.fromarray(draw_overview(query_pixels, transfer, similar_images, predictor.classes))
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text(_MARKER_KEY, _MARKER_VALUE)
    with atomic_write(figure_path) as temporary_path:
        figure.save(temporary_path, "PNG", pnginfo=png_info)


def _find_query_image(dataset: Dataset, query: PathInput) -> ImageSource:
    """Return the image file at the path `query`, or else the dataset's image of that name."""
    path = to_absolute_path(query)
    if path.is_file():
        return FileImage(path.name, path, dataset.image_settings)
    for image in dataset.pictures:
        if image.name == Path(query).as_posix():
            return image
    raise SegsproutError(f"There is no image {query}. Give a file, or a name such as {dataset.pictures[0].name}.")


def _check_figure_path(path: Path) -> None:
    """Raise `SegsproutError` unless `path` is a new PNG or an earlier overview, so that a typo destroys no image."""
    if path.suffix.lower() != ".png":
        raise SegsproutError(f"The overview is a PNG file, and {path} is not named like one. End its name in .png.")
    try:
        with Image.open(path) as existing_image:
            is_writable = existing_image.info.get(_MARKER_KEY) == _MARKER_VALUE
    except (OSError, Image.DecompressionBombError):
        is_writable = not path.exists()
    if not is_writable:
        raise SegsproutError(f"{path} exists, and is not an overview. Choose another name.")
