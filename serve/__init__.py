"""An exported model: a folder that recommends with no dataset, Spark, DeepSpeed or network."""
