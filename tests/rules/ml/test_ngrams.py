import numpy as np
import pytest

from support import check_node


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_weighted_ngrams_with_skips(mode):
    check_node(
        "TfIdfVectorizer",
        [np.random.default_rng(0).integers(0, 3, [2, 12])],
        form="symbolic",
        mode=mode,
        min_gram_length=1,
        max_gram_length=3,
        max_skip_count=2,
        ngram_counts=[0, 2, 6],
        ngram_indexes=[4, 0, 3, 1, 2],
        pool_int64s=[1, 7, 0, 1, 2, 2, 1, 0, 0],
        weights=[0.5, 1.5, 2.5, 3.5, 4.5],
    )
