"""Nothing that a release has offered is gone or changed. docs/building.md says how to add one."""

import shutil

import pytest

import ringattn
import surface


def broken(part):
    records = sorted(surface.HERE.glob(f"*/{part}.txt"))
    assert records
    now = set(surface.PARTS[part]())
    return [fact for file in records for fact in file.read_text().splitlines() if fact not in now]


@pytest.mark.parametrize("part", surface.PARTS)
def test_all_that_was_released_still_holds(part):
    if facts := broken(part):
        pytest.fail("\n  ".join(["These were released, and are gone or changed:", *facts]))


@pytest.mark.parametrize("part", surface.PARTS)
def test_a_released_version_number_stands_for_that_release_alone(part):
    """The number is all that keeps the daemons, and the shared libraries, of two releases apart."""
    record = surface.HERE / ringattn.__version__ / f"{part}.txt"
    if record.exists():
        added = set(surface.PARTS[part]()) - set(record.read_text().splitlines())
        assert not added, f"{ringattn.__version__} lacked these, so raise __version__"


PROTO = "proto/ringattn/v1/ringattn.proto"
SPEC = "ringattn/include/ringattn/spec.h"


@pytest.mark.parametrize(
    ("file", "old", "new", "count"),
    [
        (PROTO, "int32 ids = 1;", "int32 ids = 99;", 1),
        (PROTO, "int32 ids = 1;", "int32 ids = 1; bool added = 99;", 0),
        (SPEC, "float softcap = 0;", "float softcap = 1;", 1),
        (SPEC, "kUlysses, kHybrid", "kHybrid, kUlysses", 2),
        (SPEC, "kUlysses, kHybrid", "kUlysses, kHybrid, kAdded", 0),
        (SPEC, "int64_t right = 0;", "int64_t right = 0; int added = 0; int Added() const;", 0),
        (SPEC, "int64_t right = 0;", "int added = 0; int64_t right = 0;", 1),
    ],
)
def test_a_change_is_found_and_an_addition_passes(tmp_path, monkeypatch, file, old, new, count):
    for folder in ("proto", "kernels/include", "ringattn/include", "client/cpp/include"):
        shutil.copytree(surface.ROOT / folder, tmp_path / folder)
    text = (tmp_path / file).read_text()
    assert old in text
    (tmp_path / file).write_text(text.replace(old, new))
    monkeypatch.setattr(surface, "ROOT", tmp_path)
    assert len(broken("protos" if file == PROTO else "cpp")) == count
