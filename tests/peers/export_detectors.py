"""Exports one of torchvision's detectors, with seeded weights: `export_detectors.py NAME FILE`."""

import sys
from functools import partial

import torch
from torchvision.models import detection

SIDE = 320
SMALL = {
    "min_size": SIDE,
    "max_size": SIDE,
    "rpn_post_nms_top_n_test": 100,
    "box_detections_per_img": 20,
}
DETECTORS = {
    "ssdlite": partial(detection.ssdlite320_mobilenet_v3_large, detections_per_img=20),
    "faster-rcnn": partial(detection.fasterrcnn_mobilenet_v3_large_320_fpn, **SMALL),
    "mask-rcnn": partial(detection.maskrcnn_resnet50_fpn, **SMALL),
}


def seeded(name: str) -> torch.nn.Module:
    """It has the batch-norm statistics of noise, and scores that lie well apart."""
    torch.manual_seed(0)
    model = DETECTORS[name](weights=None, weights_backbone=None, num_classes=11).eval()
    for own, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(module.weight, 0.2, 0.6)
            torch.nn.init.uniform_(module.bias, 0.0, 1.0)
            module.momentum = 1.0
            module.train()
        elif own.endswith(("cls_logits", "cls_score")):
            torch.nn.init.normal_(module.weight, std=0.05)
    with torch.no_grad():
        model(list(torch.rand(4, 3, SIDE, SIDE)))
    return model.eval()


if __name__ == "__main__":
    name, file = sys.argv[1:]
    outputs = {
        "ssdlite": ["boxes", "scores", "labels"],
        "faster-rcnn": ["boxes", "labels", "scores"],
    }
    names = outputs.get(name, ["boxes", "labels", "scores", "masks"])
    torch.onnx.export(
        seeded(name),
        ([torch.rand(3, SIDE, SIDE)],),
        file,
        input_names=["image"],
        output_names=names,
        dynamic_axes={name: {0: "found"} for name in names},
        opset_version=17,
        dynamo=False,
    )
