"""What surrounds a training loop: settings, the run folder, metrics and plots. It is called."""
