"""The stored runs stand for what users have on their disks, so no byte of them may change."""

import hashlib
from pathlib import Path

import pytest

DIGESTS = {
    "v1": "74cc7588b674fa6add72f5896cd332876137104f7d7a90db6806dadc8d0dc5e6",
    "v1_jobs": "20959841095bc659847eea3ed9e836e0609b5ab663bed5f7ce45c6d52931af61",
    "v1_stale": "bc1d685198f73164e288189e8a7ed538c8fbfe7c4f11aab60d9bc5d47f208f4b",
    "v2": "4625e3c2ebf9c919806f392c9ce80a9ef103d59473a2d05507630fc8d64ec7c4",
    "v2_damaged": "792cacac0ec33b18f1fcd67ebbb45b9673fb8b99f6745858ce92d4ed098e178a",
    "v2_frameworks": "b6d57758684f7cb58f3baf63ab6e2a28b680faaf52e3fc17077977971f462979",
    "v2_jobs": "e9f367e86eb34f2382bc88560cb369b3a1772b96b2de19594d99ea1f730676b5",
    "v3_accumulation": "281222bfe9928744af369f5abe5861458c0d673e6f962a2daa507b53dd1ba2c9",
    "v3": "6cb39490bbdc397f88424ec7ea847be5e37bc23efae504c9ccbc92e389463290",
    "v3_break": "9e32bc6150804b7e0a39f3954062e635ceb61f0ff44edc0e6c3464ae6acb637a",
    "v3_folder": "26233593c15b37a3148a2b1a6e00144ecbd6e38767dc4f61acae263eb48b5e01",
    "v3_link": "907c64cc1683c318ef4d554c4529395e0a688ede37a3ca17cd106de83735633e",
}


@pytest.mark.parametrize("name", DIGESTS)
def test_no_file_was_changed_added_or_removed(name):
    folder = Path(__file__).with_name(name)
    lines = sorted(
        f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.relative_to(folder).as_posix()}\n"
        for file in folder.rglob("*")
        if file.is_file()
    )
    assert hashlib.sha256("".join(lines).encode()).hexdigest() == DIGESTS[name], (
        f"tests/format/{name} has changed. Restore it from git, and store new runs in a new folder."
    )
