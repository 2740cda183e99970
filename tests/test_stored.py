import pytest

from stored_risks import STORED, assert_old_risks


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_run_gives_its_old_risks(stored, tmp_path):
    assert_old_risks(stored, tmp_path)
