"""Where scores come from: a run, popularity, anyone's predictions, or one flat table."""
