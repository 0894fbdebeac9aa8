"""Summary quality: metrics, error rates, confidence calibration, validation and test scoring."""
