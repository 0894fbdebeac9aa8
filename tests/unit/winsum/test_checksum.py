import pytest

from winsum.checksum import add_checksum, verify_checksum


@pytest.mark.parametrize(
    ("options", "stored_frame"),
    [
        ({"seed": 3}, bytes.fromhex("48015b91919aaea9") + b"payload"),
        ({"hexadecimal": True}, b"32fe61f05b2d8d7bpayload"),
    ],
)
def test_frames_match_the_stored_formats_and_detect_corruption(options, stored_frame):
    assert add_checksum(b"payload", **options) == stored_frame
    assert verify_checksum(stored_frame, **options) == b"payload"
    assert verify_checksum(stored_frame, **options | {"seed": 4}) is None
    assert verify_checksum(stored_frame.replace(b"pay", b"PAY"), **options) is None
    assert all(verify_checksum(stored_frame[:length], **options) is None for length in range(len(stored_frame)))
