import cv2
import numpy as np
import pytest
from skimage import data

from segsprout.features.onnx_runtime import Runtime
from segsprout.features.sam2 import CHECKPOINT, PromptPoint, Sam2Model
from segsprout.features.sam2_onnx import PointLabel

PUBLISHED_INPUT_SIZE = 1024


def compute_iou(first_mask, second_mask):
    return (first_mask & second_mask).sum() / (first_mask | second_mask).sum()


def test_the_graphs_match_transformers_for_clicks_boxes_and_a_previous_mask():
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    size = PUBLISHED_INPUT_SIZE
    image = cv2.resize(data.coffee(), (size, size))
    model = Sam2Model(Runtime("cpu"), size)
    embedding = model.encode_image(image)
    # The default configuration is that of the tiny model. The state dict also has the modules for video.
    network = transformers.Sam2Model(transformers.Sam2Config()).eval()
    tensors = {name: torch.tensor(tensor) for name, tensor in CHECKPOINT.load_tensors().items()}
    assert not network.load_state_dict(tensors, strict=False).missing_keys
    normalized = (image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    reference_embedding = network.get_image_embeddings(torch.tensor(normalized).float().permute(2, 0, 1)[None])

    previous_logits = None
    for clicks, box, uses_previous_mask in (
        ([(490, 370, 1)], None, False),
        ([(490, 370, 1), (480, 600, 1), (250, 720, 0)], None, True),
        ([], (550, 160, 730, 840), False),
        ([(610, 730, 1)], (550, 160, 730, 840), True),
    ):
        corners = [(*box[:2], PointLabel.BOX_TOP_LEFT), (*box[2:], PointLabel.BOX_BOTTOM_RIGHT)] if box else []
        points = tuple(PromptPoint((x + 0.5) / size, (y + 0.5) / size, label) for x, y, label in clicks + corners)
        with torch.no_grad():
            output = network(
                image_embeddings=reference_embedding,
                input_points=torch.tensor([[clicks]])[..., :2].float() if clicks else None,
                input_labels=torch.tensor([[clicks]])[..., 2] if clicks else None,
                input_boxes=torch.tensor([[box]]).float() if box else None,
                input_masks=torch.tensor(previous_logits)[None, None] if uses_previous_mask else None,
                multimask_output=len(points) == 1,
            )
        expected_logits = output.pred_masks[0, 0, output.iou_scores.argmax()].numpy()
        logits = model.predict_logits(embedding, points, previous_logits if uses_previous_mask else None)
        assert compute_iou(logits > 0, expected_logits > 0) >= 0.98
        assert np.abs(logits - expected_logits).max() < 0.1
        previous_logits = logits


def test_a_click_segments_an_ellipse_in_an_elongated_image_at_the_default_input_size():
    mask = cv2.ellipse(np.zeros((200, 900), np.uint8), ((600, 80), (220, 90), 0), 1, cv2.FILLED)
    image = np.array([[40, 90, 40], [220, 60, 60]], np.uint8)[mask]
    model = Sam2Model(Runtime("cpu"))
    logits = model.predict_logits(model.encode_image(image), (PromptPoint(600 / 900, 80 / 200, PointLabel.POSITIVE),))
    assert compute_iou(cv2.resize(logits, (900, 200)) > 0, mask == 1) > 0.95
