"""Fits a classical model to scikit-learn's digits, and converts it with its converter's default
settings: `export_classical.py NAME FILE`.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import lightgbm
import numpy as np
import onnx
import onnxmltools
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import datasets, ensemble, impute, linear_model, pipeline, preprocessing, svm

PIXELS, DIGITS = datasets.load_digits(return_X_y=True)
PIXELS = PIXELS.astype(np.float32)
WORDS = np.array(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])[
    DIGITS
]
INPUT = [("X", FloatTensorType([None, 64]))]


def scikit(target: object, *steps: object) -> onnx.ModelProto:
    model: onnx.ModelProto = skl2onnx.to_onnx(
        pipeline.make_pipeline(*steps).fit(PIXELS, target), PIXELS[:1]
    )
    return model


MODELS: dict[str, Callable[[], onnx.ModelProto]] = {
    "forest": lambda: scikit(WORDS, ensemble.RandomForestClassifier(random_state=0)),
    "boosting": lambda: scikit(DIGITS % 2, ensemble.GradientBoostingClassifier(random_state=0)),
    "logistic": lambda: scikit(
        DIGITS,
        impute.SimpleImputer(),
        preprocessing.StandardScaler(),
        linear_model.LogisticRegression(max_iter=999),
    ),
    "svm": lambda: scikit(
        WORDS, preprocessing.Normalizer(), svm.SVC(probability=True, random_state=0)
    ),
    "xgboost": lambda: onnxmltools.convert_xgboost(
        xgboost.XGBClassifier().fit(PIXELS, DIGITS), initial_types=INPUT
    ),
    "xgboost-regressor": lambda: onnxmltools.convert_xgboost(
        xgboost.XGBRegressor().fit(PIXELS, DIGITS), initial_types=INPUT
    ),
    "lightgbm": lambda: onnxmltools.convert_lightgbm(
        lightgbm.LGBMClassifier(verbose=-1).fit(PIXELS, np.where(DIGITS % 2, "odd", "even")),
        initial_types=INPUT,
    ),
}

if __name__ == "__main__":
    name, file = sys.argv[1:]
    Path(file).write_bytes(MODELS[name]().SerializeToString())
