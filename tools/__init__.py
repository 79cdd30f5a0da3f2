"""The `ral-recrit` commands. In a checkout, `python -m tools` is the same."""
