"""Objects that changed or vanished in the store."""

import shutil

import pytest

import cloudckpt
from cloudckpt import CorruptionError
from tests.run.states import (
    blank,
    delete,
    flip,
    job,
    keys_in,
    listed,
    loaded,
    object_with,
    resumed,
    save_steps,
    state_at,
    step_of,
    truncate,
)
from tests.support.locations import Location


def clone(location, path):
    return Location.of(shutil.copytree(location.uri, path))


def build(location, backup=None, **settings):
    save_steps(location, [1, 2], backup, **settings)
    save_steps(location, [3], backup, **settings)


@pytest.mark.parametrize("harm", [flip, truncate, delete])
@pytest.mark.parametrize("keep_last", [None, 1])
def test_harm_to_any_one_object_gives_no_wrong_tensor_and_stops_no_save(local, tmp_path, harm, keep_last):
    build(local, keep_last=keep_last)
    base, weights = (object_with(local, state_at(3)[name]) for name in ("base", "weights"))
    older = None if keep_last else 2
    expected = {base: None, weights: older, keys_in(local, "manifests/")[-1]: older}
    if harm is delete and older:
        expected[keys_in(local, "log/")[-1]] = older  # no different from a save that was killed
    for number, key in enumerate(local.keys()):
        run, state = clone(local, tmp_path / str(number)), blank()
        harm(run, key)
        for step in listed(run):
            try:
                assert loaded(run, step) == step
            except CorruptionError:
                assert not key.startswith("log/")
        with job(run, keep_last=1) as ckpt:
            try:
                ckpt.restore(state)
                found = step_of(state)
            except CorruptionError:
                found = None
            assert found == expected.get(key, 3), key
            ckpt.save(4, state_at(4))
        assert resumed(run) == 4, key
        assert listed(run) == [4], key
        assert len(keys_in(run, "data/")) == 2, key


@pytest.mark.parametrize("harm", [flip, truncate, delete])
@pytest.mark.parametrize("side", [0, 1], ids=["primary", "backup"])
def test_with_a_backup_harm_to_any_one_object_loses_nothing(local, new_location, tmp_path, harm, side):
    places = local, new_location("local")
    build(*places)
    for number, key in enumerate(places[side].keys()):
        run, backup = copies = [clone(place, tmp_path / f"{number}-{i}") for i, place in enumerate(places)]
        harm(copies[side], key)
        assert [loaded(run, step, backup) for step in (1, 2, 3)] == [1, 2, 3], key
        assert resumed(run, backup) == 3, key
        save_steps(run, [4], backup, keep_last=1)
        assert loaded(run) == resumed(run, backup) == 4, key
        assert listed(run) == listed(backup) == [4], key


@pytest.mark.parametrize("harm", [flip, truncate, delete])
def test_a_damaged_latest_is_named_and_the_one_before_is_restored(location, harm, caplog):
    *_, latest = save_steps(location, [1, 2])
    harm(location, object_with(location, state_at(2)["weights"]))
    assert resumed(location) == 1
    assert f"step 2 ({latest.id}) is corrupted" in caplog.text
    for name in (2, latest.id):
        with pytest.raises(CorruptionError, match="step 2"):
            loaded(location, name)
    harm(location, object_with(location, state_at(1)["weights"]))
    with pytest.raises(CorruptionError, match="no intact checkpoint"):
        resumed(location)


@pytest.mark.parametrize("harm", [flip, delete])
def test_a_run_whose_whole_log_is_lost_carries_on(location, harm):
    build(location)
    for key in keys_in(location, "log/"):
        harm(location, key)
    assert resumed(location) == 3
    save_steps(location, [4], keep_last=2)
    assert listed(location) == [3, 4] == [loaded(location, 3), loaded(location)]


@pytest.mark.parametrize("folders", [["manifests/"], ["data/"], ["log/", "manifests/"]])
def test_a_run_that_cannot_be_read_is_never_an_empty_run(local, folders):
    build(local)
    for key in (key for folder in folders for key in keys_in(local, folder)):
        (flip if len(folders) > 1 else delete)(local, key)
    with pytest.raises(CorruptionError):
        resumed(local)
    with job(local) as ckpt, pytest.raises(CorruptionError):
        next(ckpt.loop(blank()))
    with pytest.raises(CorruptionError):
        cloudckpt.load(local.uri)
