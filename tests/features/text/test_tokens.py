import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cookoff.features.text.tokens import MAX_CHARACTERS, N_HASHES, count_tokens, extract_words


def list_words(text):
    return set(extract_words(text).values()) - {""}


def get_counts(rows, row):
    entries = slice(rows.indptr[row], rows.indptr[row + 1])
    return dict(zip(rows.indices[entries].tolist(), rows.data[entries].tolist(), strict=True))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Not  GOOD", {"not", "good", "not  good"}),
        ("sea view|lift;gym", {"sea", "view", "sea view", "lift", "gym"}),
        ("Ｓtraße", {"strasse"}),
        ("хороший дом", {"хороший", "дом", "хороший дом"}),
        ("अच्छा", {"अच्छा"}),
        ("近地铁，新", {"近", "地", "铁", "新", "近地", "地铁"}),
        ("ok👍", {"ok", "👍", "ok👍"}),
        (" ... ", set()),
    ],
)
def test_words_and_bigrams_in_any_script(text, expected):
    assert list_words(text) == expected


def test_hashes_are_those_that_model_files_hold():
    assert count_tokens(["Ab 地"], char_ngrams=True).indices.tolist() == [
        247841,
        392124,
        345130,
        334149,
        189395,
        275703,
        460993,
    ]


@given(st.lists(st.text(st.characters(exclude_categories=())), min_size=1), st.booleans())
def test_a_text_has_the_same_tokens_alone_as_among_others(texts, char_ngrams):
    together = count_tokens(texts, char_ngrams=char_ngrams)
    assert together.indices.max() < N_HASHES
    for row, text in enumerate(texts):
        assert get_counts(together, row) == get_counts(
            count_tokens([text], char_ngrams=char_ngrams), 0
        )


def test_long_texts_are_truncated_and_span_batches():
    rows = count_tokens(["abc " * MAX_CHARACTERS] * 20, char_ngrams=True)
    max_counts = [max(get_counts(rows, row).values()) for row in range(20)]
    np.testing.assert_array_equal(max_counts, MAX_CHARACTERS // 4)
