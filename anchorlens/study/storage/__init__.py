"""The run folder: its lock, its shards and the cache of finished stages."""
