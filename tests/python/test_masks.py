"""The builders of block masks, against each pair of tokens."""

import numpy as np
import pytest

import ringattn
from ringattn import masks


def blocks_of(seen, size):
    starts = np.arange(0, len(seen), size)
    return np.logical_or.reduceat(np.logical_or.reduceat(seen, starts), starts, axis=1)[None]


def near(shape, window, order):
    places = np.indices(shape).reshape(3, -1)[:, order]
    return (abs(places[:, :, None] - places[:, None]) <= np.array(window)[:, None, None]).all(0)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("window", [(0, 0, 0), (1, 3, 2), (0, 99, 99), (2, 0, 5)], ids=str)
def test_a_3d_window_keeps_exactly_the_blocks_with_a_pair(size, window):
    shape = (5, 9, 37)
    want = blocks_of(near(shape, window, slice(None)), size)
    np.testing.assert_array_equal(masks.window_3d(shape, window, block_size=size), want)

    shape, tile = (4, 16, 24), (size // 64, 8, 8)
    want = blocks_of(near(shape, window, masks.tile_order(shape, tile)), size)
    np.testing.assert_array_equal(masks.window_3d(shape, window, tile=tile, block_size=size), want)


def test_tiles_that_do_not_fit_lose_no_pair():
    shape, tile, window = (5, 13, 21), (2, 8, 8), (1, 1, 1)
    order = masks.tile_order(shape, tile)
    assert sorted(order) == list(range(5 * 13 * 21))
    assert order[:10].tolist() == [0, 1, 2, 3, 4, 5, 6, 7, 21, 22]
    kept = masks.window_3d(shape, window, tile=tile)
    assert (kept >= blocks_of(near(shape, window, order), 128)).all()
    assert not kept.all()


def test_text_sees_and_is_seen_by_all():
    shape, window = (6, 10, 10), (0, 1, 1)
    seen = np.pad(near(shape, window, slice(None)), (0, 77), constant_values=True)
    kept = masks.window_3d(shape, window, text_tokens=77, block_size=64)
    np.testing.assert_array_equal(kept, blocks_of(seen, 64))


@pytest.mark.parametrize(("sinks", "window"), [(0, 0), (4, 128), (129, 129), (64, 10**30)])
def test_sinks_with_a_window(sinks, window):
    query, key = np.ogrid[:1000, :1000]
    seen = (key <= query) & ((key < sinks) | (query - key <= window))
    np.testing.assert_array_equal(
        masks.sinks_with_window(1000, sinks, window), blocks_of(seen, 128)
    )


@pytest.mark.parametrize("lengths", [[256, 0, 128, 300, 0], [100, 1, 400, 0, 139]], ids=str)
def test_documents(lengths):
    owners = np.repeat(np.arange(len(lengths)), lengths)
    kept = masks.documents(lengths, share_blocks=lengths[0] == 100)
    np.testing.assert_array_equal(kept, blocks_of(owners[:, None] == owners, 128))


@pytest.mark.parametrize("earlier", [0, 2, None])
def test_chunks(earlier):
    owners = np.arange(1000) // 192
    behind = owners[:, None] - owners
    seen = (behind >= 0) & (behind <= (np.inf if earlier is None else earlier))
    np.testing.assert_array_equal(
        masks.chunks(1000, 192, earlier, block_size=64), blocks_of(seen, 64)
    )


def test_no_tokens():
    for kept in (masks.documents([]), masks.chunks(0, 128), masks.sinks_with_window(0, 4, 4)):
        assert kept.shape == (1, 0, 0)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: masks.documents([128, 100, 50]), "document 1 ends at token 228"),
        (lambda: masks.documents([128, -1]), r"lengths\[1\] is -1"),
        (lambda: masks.chunks(1000, 100), "chunk is 100, but must be a multiple"),
        (lambda: masks.chunks(1000, 128, block_size=0), "block_size is 0"),
        (lambda: masks.sinks_with_window(10.5, 1, 1), "tokens is 10.5"),
        (lambda: masks.window_3d((4, 4), (1, 1, 1)), "must be .frames, height, width"),
        (lambda: masks.window_3d((4, 4, 4), (1, -1, 1)), r"window\[1\] is -1"),
        (lambda: masks.tile_order((4, 4, 4), (1, 0, 1)), r"tile\[1\] is 0"),
        (lambda: masks.window_3d((4, 4, 4), (1, 1, 1), block_size=128.0), "block_size is 128.0"),
    ],
)
def test_bad_input_is_refused_by_name(build, cause):
    with pytest.raises(ringattn.InvalidInputError, match=cause):
        build()


def test_any_kind_of_whole_numbers_will_do():
    assert masks.documents(iter([128, 100])).tolist() == [[[True, False], [False, True]]]
    assert masks.chunks(200, 128, earlier=10**30).tolist() == [[[True, False], [True, True]]]
    video = masks.window_3d(np.array([2, 8, 16], np.uint64), (0, 1, 1))
    assert video.tolist() == [[[True, False], [False, True]]]
