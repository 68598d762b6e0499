import pytest

from fastdims import InputError
from fastdims.io.text import read_text


def test_a_stray_byte_does_not_turn_a_whole_file_into_another_script(tmp_path):
    row = '{"content": "今天上午，国务院总理在北京会见了来访的外国代表团，双方交换了意见。"}\n'.encode()
    (path := tmp_path / "rows.jsonl").write_bytes(row * 20 + b'{"content": "caf\xe9"}\n' + row * 20)
    with pytest.raises(InputError, match=r"rows\.jsonl: its encoding cannot be told.*save it as UTF-8"):
        read_text(path)
