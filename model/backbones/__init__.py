"""From token ids to token states: a pretrained language model, in a frozen and a tuned half."""
