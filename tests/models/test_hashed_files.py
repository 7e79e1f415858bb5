"""Reading a model's files once, for both their hashes and their tensors."""

import hashlib
import random

import pytest

from octavo_common import hashed_files, weights
from octavo_common.hashed_files import HashedFiles
from tests.support.servers import wait_until

PIECE = 64


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(hashed_files, "_PIECE_BYTES", PIECE)
    rng = random.Random(0)
    sizes = [0, 1, PIECE, *(rng.randrange(1000) for _ in range(12))]
    contents = {tmp_path / str(index): rng.randbytes(size) for index, size in enumerate(sizes)}
    for path, content in contents.items():
        path.write_bytes(content)
    return contents


@pytest.mark.parametrize("room", [0, 3 * PIECE, 1 << 20])
def test_any_order_of_reads_gets_the_right_bytes_and_hashes_within_the_room(files, room):
    hashed = HashedFiles(list(files), room)
    ranges = [(path, start) for path, data in files.items() for start in range(0, len(data), 100)]
    random.Random(room).shuffle(ranges)
    missed = 0
    for path, start in ranges:
        end = min(start + 100, len(files[path]))
        while start < end:
            target = memoryview(bytearray(end - start))
            count, is_filled = hashed.take(path, start, target)
            assert not is_filled or target[:count] == files[path][start : start + count]
            missed += count * (not is_filled)
            start += count
    assert hashed.digest() == weights.digest(hashlib.sha256(d).hexdigest() for d in files.values())
    held = sum(len(piece) for file in hashed._files for piece, _ in file.held.values())
    assert held <= room and (missed == held == 0) == (room == 1 << 20)


def test_a_missing_file_is_an_error_and_no_reader_waits_for_it(files):
    path = list(files)[5]
    path.unlink()
    hashed = HashedFiles(list(files), 1 << 20)
    assert hashed.take(path, 0, memoryview(bytearray(8))) == (8, False)
    with pytest.raises(FileNotFoundError):
        hashed.digest()
    hashed.close()
    wait_until(lambda: not any(file.held for file in hashed._files))
