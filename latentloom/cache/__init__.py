"""What is costly to work out and safe to lose: encodings, shards and indexes."""
