"""Selection of the attribute that holds the class of a layer's features, and conversion of its values to labels."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from segsprout.formats.class_names import Label, format_truncated_list, is_number, make_name_key, parse_label
from segsprout.formats.maps import qupath
from segsprout.formats.maps.layers import Layer
from segsprout.formats.source import AnnotationSource

_Columns: TypeAlias = dict[str, list[str | None]]
"""The value of each feature, by attribute name."""

_LAYER_ATTRIBUTE = "layer"
"""As the value of `--class-attribute`, this selects the layer's name unless there is such an attribute."""
_UNNAMED_CLASS = "object"
_CLASS_NAME_PATTERN = re.compile(
    r"(class|label|category|landcover|landuse|cover|lulc|lc|klasse|classe|clase)(name|type|id|value|code|no|num)?"
    r"|classifica(tion)?|c(name|id)"
)
"""The usual names of a class attribute, in lower case and without separators. A shapefile cuts them to 10 letters."""
_METADATA_NAME_PATTERN = re.compile(r"(f|o|object|osm|uu|ogcf)?id|(shape)?(area|leng(th)?|perimeter)|objecttype")
"""The names of attributes that describe one feature, if their values are all different."""
_MAX_DISTINCT_FEATURES = 20
"""An attribute of any name that differs for each of more features than this is an identifier."""
_MAX_CODE_AS_ID = 254
"""Without a class list, codes up to this are kept as class ids. Higher ones, such as CORINE's 311, become names."""


def read_layer_labels(layers: Sequence[Layer], source: AnnotationSource) -> list[tuple[Layer, list[Label]]]:
    """Return each layer that holds labels with the label of each feature, and note on `source` where they came from.

    Raises SegsproutError if the `class_attribute` option names no attribute, or if it is unset and the class
    attribute or the layers to read are ambiguous.
    """
    tables = [(layer, _read_columns(layer)) for layer in layers]
    requested_name = source.context.options.class_attribute
    if requested_name not in (None, _LAYER_ATTRIBUTE):
        tables = _select_tables(tables, str(requested_name), source)
    labeled_layers = []
    ranked_layers = []
    for layer, columns in tables:
        name = _select_attribute(layer, columns, source) if layer.features else None
        labels = _read_labels(layer, columns, name, source) if layer.features else []
        labeled_layers.append((layer, labels))
        if labels and layer.format_name != qupath.FORMAT_NAME:
            rank = 0 if name is None else 1 + _matches(_CLASS_NAME_PATTERN, name)
            ranked_layers.append(_RankedLayer(rank, layer.name, name, labels))
    if requested_name is None and ranked_layers:
        _reject_unrelated_layers(ranked_layers, source)
    return labeled_layers


class _RankedLayer(NamedTuple):
    """`rank` is 2 if the class `attribute` has a usual name, 1 if it has another name, and 0 if there is none."""

    rank: int
    name: str
    attribute: str | None
    labels: Sequence[Label]


def _read_columns(layer: Layer) -> _Columns:
    names = dict.fromkeys(name for feature in layer.features for name in feature.attributes)
    return {name: [_parse_value(feature.attributes.get(name)) for feature in layer.features] for name in names}


def _select_tables(
    tables: list[tuple[Layer, _Columns]], attribute: str, source: AnnotationSource
) -> list[tuple[Layer, _Columns]]:
    """Remove the layers whose features lack `attribute`, provided that another layer has it."""
    has_attribute = [attribute.casefold() in map(str.casefold, columns) for _, columns in tables]
    if not any(has_attribute):
        return tables
    selected_tables = []
    for (layer, columns), is_selected in zip(tables, has_attribute, strict=True):
        if is_selected or not layer.features:
            selected_tables.append((layer, columns))
        else:
            source.add_warning(f"skipped layers without the attribute {attribute!r}", layer.name)
    return selected_tables


def _reject_unrelated_layers(layers: Sequence[_RankedLayer], source: AnnotationSource) -> None:
    """Raise SegsproutError for a layer that has a less evident class attribute than others, and none of their classes.

    A GIS project keeps layers such as the study area beside its training polygons. Read as a class, that one would
    label the whole scene.
    """

    def make_class_keys(layer: _RankedLayer) -> set[str]:
        return {make_name_key(str(label)) for label in set(layer.labels) - {None}}

    reference = max(layers, key=lambda layer: layer.rank)
    class_keys = set(source.context.class_names_by_key)
    class_keys.update(*(make_class_keys(layer) for layer in layers if layer.rank == reference.rank))
    for layer in layers:
        if layer.rank < reference.rank and class_keys.isdisjoint(make_class_keys(layer)):
            raise source.make_error(
                f"the layer {layer.name} lacks the attribute {reference.attribute!r}, which has the classes of the "
                f"layer {reference.name}, so it may not hold labels. To skip it, pass --class-attribute "
                f"{reference.attribute}. To read it, list its class in --classes, or pass --class-attribute "
                f"{_LAYER_ATTRIBUTE} if each layer is one class."
            )


def _read_labels(layer: Layer, columns: _Columns, name: str | None, source: AnnotationSource) -> list[Label]:
    """Return the label of each feature, from the attribute `name` or, if that is None, from the name of the layer."""
    if name is None:
        class_name = _UNNAMED_CLASS if layer.format_name == qupath.FORMAT_NAME else parse_label(layer.name)
        source.add_note(f"features without a class attribute have the class {class_name}", layer.file.name)
        return [class_name] * len(layer.features)
    if name != qupath.CLASS_ATTRIBUTE:
        source.add_note(f"the classes are the values of the attribute {name!r}")
    return list(columns[name]) if layer.class_names else _convert_codes(columns[name], source)


def _select_attribute(layer: Layer, columns: _Columns, source: AnnotationSource) -> str | None:
    """Return the name of the class attribute, or None if all features of the layer have one class."""
    requested_name = source.context.options.class_attribute
    if requested_name is not None:
        matches = [name for name in columns if name.casefold() == requested_name.casefold()]
        if matches or requested_name == _LAYER_ATTRIBUTE:
            return requested_name if requested_name in matches else next(iter(matches), None)
        raise source.make_error(
            f"the layer {layer.name} has no attribute {requested_name!r}. "
            f"It has {_describe_columns(columns) or 'none'}."
        )
    if layer.format_name == qupath.FORMAT_NAME or layer.class_names:
        class_attributes = (qupath.CLASS_ATTRIBUTE, "class")
        # An export of only `__ignore__` regions has no other value.
        names = [name for name in class_attributes if name in columns and (any(columns[name]) or layer.class_names)]
        return next(iter(names), None)

    candidates = {name: values for name, values in columns.items() if any(values)}
    named_candidates = {name: values for name, values in candidates.items() if _matches(_CLASS_NAME_PATTERN, name)}
    candidates = named_candidates or {
        name: values for name, values in candidates.items() if not _is_identifier(name, values)
    }
    # A class often has both a name and a code, which group the features in the same way.
    text_names = [name for name, values in candidates.items() if not _are_codes(values)]
    is_one_grouping = len({_compute_grouping(values) for values in candidates.values()}) <= 1
    if not is_one_grouping or (len(text_names) > 1 and not named_candidates):
        raise source.make_error(
            f"the class of the layer {layer.name} could be in any of the attributes {_describe_columns(candidates)}. "
            f"Choose one with --class-attribute NAME, or pass --class-attribute {_LAYER_ATTRIBUTE} if it has only one "
            "class."
        )
    return next(iter([*text_names, *candidates]), None)


def _parse_value(value: Any) -> str | None:
    """Convert an attribute to a class name. An integer column with a null is read as floats, with NaN for the null."""
    if isinstance(value, float):
        if math.isnan(value):
            return None
        value = int(value) if value.is_integer() else value
    return parse_label(value) if isinstance(value, str | int | float) else None


def _convert_codes(values: Sequence[str | None], source: AnnotationSource) -> list[Label]:
    """Convert integer codes to class ids as the values of a mask are. Any other column is returned unchanged."""
    if not _are_codes(values):
        return list(values)
    options = source.context.options
    codes = {int(value) for value in values if value} - {options.void}
    class_list = source.context.class_list
    has_numeric_names = all(str(code) in source.context.class_names_by_key for code in codes)
    are_names = has_numeric_names or (class_list is None and max(codes) > _MAX_CODE_AS_ID)
    # With a class list, the code of its last class exceeds every id only if the codes start at 1.
    exceeds_ids = class_list is not None and max(codes, default=0) == len(class_list.table)
    starts_at_one = 0 not in codes and not are_names and (exceeds_ids or "ids-from-1" in options.reading_names)
    if starts_at_one:
        source.add_note("the code 1 is the first class")
    labels = {code: str(code) if are_names else code - starts_at_one for code in codes}
    return [labels.get(int(value)) if value else None for value in values]


def _are_codes(values: Sequence[str | None]) -> bool:
    return all(is_number(value) for value in values if value)


def _is_identifier(name: str, values: Sequence[str | None]) -> bool:
    """Return whether a column describes single features: an identifier, or a measurement such as the area."""
    present_values = [value for value in values if value]
    if any(re.fullmatch(r"-?\d+\.\d+", value) for value in present_values):
        return True
    is_distinct = len(set(present_values)) == len(present_values)
    return is_distinct and (_matches(_METADATA_NAME_PATTERN, name) or len(present_values) > _MAX_DISTINCT_FEATURES)


def _matches(pattern: re.Pattern[str], name: str) -> bool:
    return pattern.fullmatch(re.sub(r"[\W_]", "", name.lower())) is not None


def _compute_grouping(values: Sequence[str | None]) -> tuple[int, ...]:
    """Number the distinct values in order of appearance, so that columns with the same partition are equal."""
    indices: dict[str | None, int] = {}
    return tuple(indices.setdefault(value, len(indices)) for value in values)


def _describe_columns(columns: _Columns) -> str:
    """List the attribute names, each with its first distinct values."""
    descriptions = [
        f"{name!r} ({format_truncated_list(dict.fromkeys(filter(None, values))) or 'empty'})"
        for name, values in columns.items()
    ]
    return format_truncated_list(descriptions, 12)
