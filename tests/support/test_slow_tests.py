import re

from tests.support.slow_tests import TESTS_DIRECTORY, read_entries


def is_defined(entry):
    path, _, function = entry.partition("::")
    file = TESTS_DIRECTORY / path
    return file.is_file() and (not function or re.search(rf"^def {function}\(", file.read_text(), re.M))


def test_every_entry_of_the_slow_list_names_an_existing_test():
    stale_entries = sorted(entry for entry in read_entries() if not is_defined(entry))
    assert not stale_entries, "Rename or delete these entries of tests/slow.txt."
