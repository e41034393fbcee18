"""What all sources share: parts, the catalogue, tokens, popularity and health checks."""
