"""Hypothesis strategies."""

from hypothesis import strategies as st

# The second alphabet oversamples edge cases of letter case, markup and the reserved markers.
ANY_TEXT = st.text() | st.text("aAbB ßİıΣσςǅÉé中。\n▁\x01\x04'!<>&;1.-_s\u0301")
