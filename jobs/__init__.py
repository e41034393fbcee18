"""What runs several stages, or works across their files."""
