"""The recipe for open-ended writing: its settings, its judges, and its measures."""
