import functools

import numpy as np

from listed.node import Node
from support import random

X = random(2, 3, 5, 6)
early = functools.partial(Node, imports=8)

NODES = [
    early("Affine", X, alpha=2.0, beta=-1.0),
    early("Affine", X),
    early("Scale", X, scale=0.25),
    early("ImageScaler", X, scale=0.5, bias=[1.0, 2.0, 3.0]),
    early("ScaledTanh", X, alpha=1.7, beta=0.6),
    early("ParametricSoftplus", 60 * X, alpha=0.5, beta=2.0),
    early("ThresholdedRelu", X),
    early("MeanVarianceNormalization", X),
    early("MeanVarianceNormalization", X, across_channels=1),
    early("MeanVarianceNormalization", X, normalize_variance=0),
    early("Crop", X, border=[1, 2, 3, 0]),
    early("Crop", X, border=[1, 2, 0, 0], scale=[2, 4]),
    early("DynamicSlice", X, np.int64([1, -3]), np.int64([9, -1]), np.int64([1, 3])),
]
