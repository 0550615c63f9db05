"""Weakly supervised training: localize the classes of tags and boxes, then fit the sprout model on pseudo-labels.

The stages, whose hyperparameters are in `config`:

1. `box_outlines` turns some boxes into masks, and `redundancy` decides whether the tags are trained on at all.
2. `region_features` groups each labeled image into segments and regions, and `bags` stacks those as multiple-instance
   learning (MIL) bags, with a center prior.
3. `undertagged_classes` discards the tags of classes that are seldom tagged.
4. `localization` initializes a prototype per class (`prototype_init`), denoises the tags (`tag_noise`), and fits the
   `prototypes`.
5. `pseudo_labels` labels each segment from the prototypes (`prototype_adaptation`), from a classifier that is fitted on
   the pixel labels (`teacher`), and from the boxes (`box_constraints`).
6. `training` fits the sprout model on all labels, and `predictor` conditions it on an image's tags and boxes.

In array shapes, I is the number of images, P the number of segments of an image, R that of its regions, and C that of
the named classes. Where an axis has length C + 1, the last entry is the background: whatever no annotation names.
"""
