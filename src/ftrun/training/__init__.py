"""What all ranks do together: load, shard, step, evaluate, save and gather."""
