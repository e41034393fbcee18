"""Other recommenders' predictions. What is wrong with them is named, never scored."""
