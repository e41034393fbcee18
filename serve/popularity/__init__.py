"""What is popular at a moment: from an export, from observed events, or as a caller gives it."""
