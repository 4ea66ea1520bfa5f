import json

import pytest

from gpufleet.services.launchers.torchserve_keys import prepare

# As TorchServe writes it, with nanoseconds.
STOCK = {
    "management": {"key": "B-E5KSRM", "expiration time": "2099-02-16T21:12:24.801167215Z"},
    "inference": {"key": "gNRuA7dS", "expiration time": "2099-02-16T21:12:24Z"},
    "API": {"key": "yv9uQajP"},
}


def start(folder, given=None, minutes=60):
    prepare(folder, minutes, given)
    return {kind: one["key"] for kind, one in json.loads((folder / "key_file.json").read_text()).items()}


def test_keys_are_made_once_and_for_their_owner_alone(tmp_path):
    first = start(tmp_path)
    assert (start(tmp_path), len(set(first.values()))) == (first, 3)
    start(tmp_path, "given")
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600, 0o600]


def test_the_keys_that_torchserve_made_itself_are_kept(tmp_path):
    (tmp_path / "key_file.json").write_text(json.dumps(STOCK))
    assert start(tmp_path) == {"management": "B-E5KSRM", "inference": "gNRuA7dS", "API": "yv9uQajP"}


def test_an_expired_key_does_not_come_back(tmp_path):
    first, second = start(tmp_path, minutes=-1), start(tmp_path)
    assert [kind for kind in first if first[kind] == second[kind]] == ["API"]


@pytest.mark.parametrize("text", ["", "[]", '{"inference": 1}', json.dumps(STOCK).replace("gNRuA7dS", "")])
def test_a_damaged_file_gets_a_new_key(tmp_path, text):
    (tmp_path / "key_file.json").write_text(text)
    assert len(start(tmp_path)["inference"]) == 48


def test_its_own_key_returns_when_the_given_one_goes(tmp_path):
    own = start(tmp_path)["inference"]
    given = ["one", "one", "two", None, None]
    assert [start(tmp_path, key)["inference"] for key in given] == ["one", "one", "two", own, own]


def test_a_key_that_was_set_aside_does_not_replace_one_that_clients_have_had_since(tmp_path):
    start(tmp_path, "given")
    (tmp_path / "key_file.json").write_text(json.dumps(STOCK))  # a rollback to a release that makes new keys
    assert start(tmp_path)["inference"] == "gNRuA7dS"


def test_its_own_key_returns_also_if_the_given_one_was_renewed_by_hand(tmp_path):
    own = start(tmp_path)["inference"]
    start(tmp_path, "given")
    live = tmp_path / "key_file.json"
    live.write_text(live.read_text().replace("given", "renewed"))
    assert start(tmp_path)["inference"] == own
