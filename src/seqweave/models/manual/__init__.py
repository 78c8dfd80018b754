"""Sharding by hand, on plain shards: plans, sharded inputs and the SDPA drop-in."""
