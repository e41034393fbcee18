"""What several stages share: errors, the console, Spark, tokenizers and the metric kernel."""
