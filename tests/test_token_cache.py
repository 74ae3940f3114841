import os

import pytest
import torch

from dformerpp.token_cache import TokenCache

ENTRY_BYTES = 40_000


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DFORMERPP_CACHE", str(tmp_path))


def misses(cache, numbers, encoder="encoder"):
    """Which of the images had to be encoded."""
    missed = []
    for number in numbers:
        expected = torch.full((ENTRY_BYTES // 4,), float(number))
        image = torch.full((1, 3, 2, 2), float(number))
        tokens = cache.tokens(encoder, image, lambda _, n=number, t=expected: missed.append(n) or t)
        assert torch.equal(tokens, expected)
    return missed


def test_entries_are_keyed_by_pixels_and_encoder():
    assert misses(TokenCache(10**6), [1, 2, 1]) == [1, 2]
    assert misses(TokenCache(10**6), [2, 3]) == [3]
    assert misses(TokenCache(10**6), [2], "another") == [2]


def test_a_full_cache_keeps_what_this_run_uses_and_drops_the_oldest_of_others():
    cache = TokenCache(int(3.5 * ENTRY_BYTES))
    assert misses(cache, [1, 2, 3, 4, 5] * 2) == [1, 2, 3, 4, 5, 4, 5]
    for file in cache.folder.iterdir():
        os.utime(file, (0, 0))
    assert misses(TokenCache(cache.most_bytes), [2, 6, 7, 8, 2, 6, 7]) == [6, 7, 8]
    assert sum(file.stat().st_size for file in cache.folder.iterdir()) <= cache.most_bytes


def test_a_damaged_entry_is_made_again():
    cache = TokenCache(10**6)
    misses(cache, [1])
    (file,) = cache.folder.iterdir()
    file.write_bytes(file.read_bytes()[:1000])
    assert misses(cache, [1, 1]) == [1]


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "tokens").write_text("a file in the way")
    assert misses(TokenCache(10**6), [1, 1]) == [1, 1]
