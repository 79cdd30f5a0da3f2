"""What a run measures and says of its model. None of it goes back into training."""
