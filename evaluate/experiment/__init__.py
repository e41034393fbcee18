"""`experiment`: what readers did with each arm of an A/B test."""
