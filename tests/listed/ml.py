import numpy as np
from onnx import numpy_helper

from forests import classic, newest
from listed.node import Node
from support import random, reference

f32, tensor = np.float32, numpy_helper.from_array
X = random(40, 4)
COUNTS = np.int64([[3, -1, 7], [0, 3, 1 << 40]])
# Values that the trees' thresholds equal, and ones that no comparison orders.
GRID = np.random.default_rng(0).choice(
    f32([-np.inf, -1, -0.0, 0.3, 0.5, 1, 2, np.inf, np.nan]), (300, 4)
)


def ml(op, *inputs, **options):
    return Node(f"ai.onnx.ml.{op}", *inputs, **options)


def floats(*shape, seed=1):
    return random(*shape, seed=seed).ravel().tolist()


def linear(x, labels, rows, **attributes):
    weights = {"coefficients": floats(rows, x.shape[-1]), "intercepts": floats(rows)}
    return ml("LinearClassifier", x, outputs=2, classlabels_ints=labels, **weights, **attributes)


def svc(counts, kernel, probabilities=False, **attributes):
    classes, vectors = len(counts), sum(counts)
    pairs = classes * (classes - 1) // 2
    if probabilities:
        attributes |= {"prob_a": floats(pairs, seed=2), "prob_b": floats(pairs, seed=3)}
    return ml(
        "SVMClassifier",
        X,
        outputs=2,
        classlabels_ints=[7, 3, 5, 1][:classes],
        vectors_per_class=counts,
        support_vectors=floats(vectors, 4),
        coefficients=floats(classes - 1, vectors),
        rho=floats(pairs),
        kernel_type=kernel,
        kernel_params=[0.25, 0.5, 3.0],
        **attributes,
    )


def classifier(labels, trees, x=GRID, **attributes):
    return ml(
        "TreeEnsembleClassifier", x, outputs=2, classlabels_int64s=labels, **trees, **attributes
    )


def regressor(trees, x=GRID, **attributes):
    return ml("TreeEnsembleRegressor", x, **trees, **attributes)


SVR = {"n_supports": 5, "support_vectors": floats(5, 4), "coefficients": floats(5), "rho": [0.1]}

PREPROCESSING = [
    ml("Scaler", X, offset=floats(4), scale=floats(4, seed=2)),
    ml("Scaler", COUNTS, offset=[1.5], scale=[2.0]),
    *(ml("Normalizer", np.vstack([X, 0 * X[:1]]), norm=norm) for norm in ("MAX", "L1", "L2")),
    ml("Normalizer", COUNTS[0], norm="L1"),
    ml("Binarizer", X, threshold=0.25),
    ml("Imputer", GRID, imputed_value_floats=floats(4), replaced_value_float=np.nan),
    ml("Imputer", COUNTS, imputed_value_int64s=[9], replaced_value_int64=3),
    ml("ArrayFeatureExtractor", X, np.int64([[3], [0]])),
    ml("ArrayFeatureExtractor", X[0], np.int64([[3, 1], [0, 0]]), fed=1),
    ml("FeatureVectorizer", X, random(40, 2), inputdimensions=[3, 4]),
    ml("OneHotEncoder", COUNTS, cats_int64s=[7, 3, 1 << 40]),
    ml("OneHotEncoder", f32([1, 2.5, 4]), cats_int64s=[4, 2, 1], zeros=0),
    ml("LabelEncoder", COUNTS, imports=2, keys_int64s=[7, 3, -1], values_floats=floats(3)),
    ml(
        "LabelEncoder",
        GRID,
        imports=4,
        keys_floats=[2.0, np.nan, 0.0, -1.0, 0.3],
        values_int64s=[*range(5)],
    ),
    ml(
        "LabelEncoder",
        COUNTS,
        imports=4,
        keys_int64s=[3, 1 << 40],
        values_tensor=tensor(np.float64([1, 2])),
        default_tensor=tensor(np.float64([9])),
    ),
]

LINEAR = [
    ml("LinearRegressor", X, targets=2, coefficients=floats(2, 4), intercepts=floats(2)),
    ml("LinearRegressor", X[0], coefficients=floats(4)),
    *(linear(X, [7, 3, 5], 3, post_transform=t) for t in ("NONE", "SOFTMAX", "SOFTMAX_ZERO")),
    linear(X.astype(np.float64), [0, 1], 2, post_transform="LOGISTIC"),
    linear(X, [4, 2], 1),
    linear(X, [4, 2], 1, post_transform="LOGISTIC", witness=reference),
    ml(
        "LinearRegressor",
        abs(X) / 4,
        targets=2,
        coefficients=[0.3] * 8,
        post_transform="PROBIT",
        atol=1e-4,
    ),
    ml("SVMRegressor", X, kernel_type="RBF", kernel_params=[0.3, 0.0, 0.0], **SVR),
    ml("SVMRegressor", X, kernel_type="POLY", kernel_params=[0.3, 1.0, 2.0], one_class=1, **SVR),
    ml("SVMRegressor", X, coefficients=floats(4), rho=[0.5], kernel_params=[0.0] * 3),
    svc([2, 3], "RBF"),
    svc([2, 3], "LINEAR", probabilities=True),
    svc([2, 3, 1, 2], "POLY", atol=1e-4),
    svc([2, 3, 1, 2], "SIGMOID", probabilities=True),
    ml(
        "SVMClassifier",
        X,
        outputs=2,
        classlabels_ints=[7, 3, 5],
        coefficients=floats(3, 4),
        rho=[0.5],
        kernel_params=[0.0] * 3,
    ),
]

TREES = [
    regressor(classic("target", 150, [[0, 0]]), n_targets=1),
    regressor(classic("target", 19, [[0]]), n_targets=1, base_values=[0.5]),
    regressor(
        classic("target", 3, [[0, 1]]),
        X,
        n_targets=2,
        aggregate_function="AVERAGE",
    ),
    regressor(classic("target", 5, [[0], [2], [6, 1]]), n_targets=7, aggregate_function="MIN"),
    regressor(classic("target", 5, [[0], [1]]), n_targets=2, aggregate_function="MAX"),
    regressor(
        classic("target", 4, [[0]], np.float64), GRID.astype(np.float64), imports=3, n_targets=1
    ),
    classifier([7, 3, 5], classic("class", 9, [[0, 1, 2]])),
    classifier(
        [7, 3, 5],
        classic("class", 9, [[0], [1], [2]]),
        base_values=floats(3),
        post_transform="SOFTMAX",
    ),
    classifier([7, 3], classic("class", 9, [[0]]), post_transform="LOGISTIC"),
    classifier([7, 3], classic("class", 9, [[0]]), base_values=[0.25]),
    classifier([7, 3], classic("class", 9, [[0]], probabilities=True)),
    classifier([7, 3], classic("class", 9, [[1]])),
    classifier([7, 3], classic("class", 9, [[0, 1]]), X, base_values=[0.5, 1.0], witness=reference),
    ml("TreeEnsemble", GRID, imports=5, witness=reference, **newest(11, 3)),
    ml(
        "TreeEnsemble",
        GRID.astype(np.float64),
        imports=5,
        aggregate_function=0,
        post_transform=3,
        **newest(4, 2, np.float64, members=False),
    ),
]

ZIP_MAP = ml("ZipMap", X, classlabels_int64s=[4, 3, 2, 1])
NODES = [*PREPROCESSING, *LINEAR, *TREES, ZIP_MAP]
