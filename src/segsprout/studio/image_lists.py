"""The gallery's image lists, and the summary that it shows for each image."""

import unicodedata
from typing import Any

from segsprout.core.errors import SegsproutError
from segsprout.evaluation.review_ranking import rank_images
from segsprout.formats import read_csv
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.stacks import SliceImage, group_slices, split_slice_name
from segsprout.storage.output_directory import REVIEW_FILE
from segsprout.studio.background_trainer import BackgroundTrainer
from segsprout.studio.preview_predictor import PreviewPredictor
from segsprout.studio.results import Results
from segsprout.studio.session import Session, compute_key, make_natural_sort_key

_AXIS_TITLES = {"Z": "Slice", "T": "Frame", "P": "Position"}
"""In the order of the page's sliders."""


class ImageLists:
    """Builds the JSON data of the gallery."""

    def __init__(
        self, session: Session, predictor: PreviewPredictor, trainer: BackgroundTrainer, results: Results
    ) -> None:
        self._session = session
        self._predictor = predictor
        self._trainer = trainer
        self._results = results

    def build_list(self, list_name: str, search_text: str) -> dict[str, Any]:
        """Return a list's `description` and the `keys` of its images.

        With `search_text`, return every image whose name contains it instead: first those in the list, then the others.
        """
        all_names = self._session.images_by_name
        description = ""
        if list_name == "all":
            image_names = list(all_names)
        elif list_name == "labeled":
            image_names = sorted(
                (image.name for image in self._session.list_labeled_images()), key=make_natural_sort_key
            )
        elif list_name == "suggested":
            image_names = list(self._trainer.get_status().suggested_names)
            description = "Labels help most on these."
        elif list_name == "review":
            ranked_names, description = self._rank_by_uncertainty()
            image_names = [name for name in ranked_names if self._needs_review(name)]
        else:
            raise SegsproutError(f"There is no list {list_name!r}. Choose from all, labeled, suggested and review.")
        if query := _normalize_search_text(search_text.strip()):
            names = dict.fromkeys([*image_names, *all_names])
            image_names = [name for name in names if query in _normalize_search_text(name)]
            description = ""
        return {"keys": [compute_key(name) for name in image_names if name in all_names], "description": description}

    def compute_revisions(self) -> dict[str, str]:
        """Return, by list name, a string that changes whenever the page should fetch that list again.

        An accepted mask does not change that of the review list, so its image stays on the page to step back to.
        """
        session = self._session
        changes = {
            "all": "",
            "labeled": len(session.list_labeled_images()),
            "suggested": len(self._trainer.get_status().suggested_names),
            "review": (self._results.get_summary_signature(), len(session.reopened_names)),
        }
        return {name: f"{session.image_list_version} {change}" for name, change in changes.items()}

    def describe_stack(self, image: ImageSource) -> dict[str, Any]:
        """Return the `Stack` of static/slice_bar.js that `image` is a slice of. It is empty for any other image."""
        if not isinstance(image, SliceImage):
            return {"axes": [], "slices": []}
        sizes = dict(zip(image.stack.axes, image.stack.sizes, strict=True))
        axes = [axis for axis in _AXIS_TITLES if sizes.get(axis, 0) > 1]
        slices = [
            {
                "key": compute_key(other.name),
                "position": list(map(other.position.get, axes)),
                "isLabeled": self._get_annotation_type(other) is not None,
            }
            for other in group_slices(self._session.dataset.pictures).get(image.stack, ())
        ]
        return {"axes": [{"title": _AXIS_TITLES[axis], "size": sizes[axis]} for axis in axes], "slices": slices}

    def summarize_image(self, image: ImageSource) -> dict[str, Any]:
        """Return an `ImageSummary`, as defined in static/api.js. No file is read."""
        prediction = self._predictor.get_thumbnail_prediction(image)
        file_name, slice_number = split_slice_name(image.name)
        base_name = file_name.rpartition("/")[2]
        return {
            "name": image.name,
            "caption": base_name if slice_number is None else f"{base_name} · {slice_number}",
            "fileVersion": self._session.get_file_version(image),
            "revision": self._session.get_record(image).revision,
            "hasEditedMask": image.name in self._session.edited_masks.signatures,
            "annotationType": self._get_annotation_type(image),
            "thumbnailVersion": None if prediction is None else f"{prediction.generation} {prediction.revision}",
        }

    def _get_annotation_type(self, image: ImageSource) -> str | None:
        """Return the most detailed kind of annotation that `image` has from any source. Boxes count as scribbles."""
        record = self._session.get_record(image)
        input_annotations = self._session.get_input_annotations(image)
        if record.mask or input_annotations.mask or image.name in self._session.edited_masks.signatures:
            return "mask"
        if self._session.store.has_complete_scribbles(image.name, record):
            return "mask"
        if record.scribbles or input_annotations.scribbles or input_annotations.boxes:
            return "scribbles"
        if record.tags or input_annotations.tags:
            return "tags"
        return None

    def _needs_review(self, image_name: str) -> bool:
        """Return whether the image is in the dataset and has no mask."""
        image = self._session.images_by_name.get(image_name)
        return image is not None and self._get_annotation_type(image) != "mask"

    def _rank_by_uncertainty(self) -> tuple[list[str], str]:
        """Return image names, most uncertain first, and a description of the ranking.

        The ranking is that of the last run's review.csv if it is readable, and otherwise that of the studio's model.
        Images whose mask was reopened come first if they have no rank, and images that were added since the run last.
        """
        session = self._session
        summary = self._results.get_summary()
        reopened_names = [*session.reopened_names, *summary.get("review", {}).get("assisted_masks", ())]
        try:
            ranked_names = [row["image"] for row in read_csv(session.output_directory / REVIEW_FILE)]
            skipped_names = {row["image"] for row in summary.get("skipped", ())}
            added_names = [name for name in session.images_by_name if name not in skipped_names]
            description = "Most uncertain first, as of the last run."
        except (FileNotFoundError, SegsproutError):
            ranked_names = [image.name for image in rank_images(self._predictor.collect_uncertainties())]
            added_names = []
            description = f"Most uncertain first, of the {len(ranked_names):,} predicted so far. A run ranks them all."
        unranked_names = sorted(set(reopened_names).difference(ranked_names), key=make_natural_sort_key)
        return list(dict.fromkeys([*unranked_names, *ranked_names, *added_names])), description


def _normalize_search_text(text: str) -> str:
    """Make equal the spellings that differ in case or, as file names from macOS do, in Unicode composition."""
    return unicodedata.normalize("NFC", text).casefold()
