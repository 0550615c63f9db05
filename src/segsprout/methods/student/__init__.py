"""Knowledge distillation: a small convolutional student that learns one dataset from the masks of any other model.

The student is sprout's two-stream decoder on a frozen MobileNetV4: a token classifier on the backbone's features, and a
refiner on the pixels. `network` defines it as one ONNX graph, `training` fits its two MLPs, and `distillation` collects
the teacher's masks and evaluates the result. `onnx_export` and `predictor` run the same graph.
"""
