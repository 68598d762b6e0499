import pytest


@pytest.fixture
def saved(tmp_path):
    def save(text, name="file.txt", encoding="utf-8", newline="\n"):
        (tmp_path / name).write_text(text, encoding, newline=newline)
        return tmp_path / name

    return save
