"""A learned ranker over the signals and the language model, for the trainer and the service alike."""
