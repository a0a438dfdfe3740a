"""Sharding plans: which tensors are cut into shards, along which axis, and how large each is."""

from ._native import AxisSplit, ShardingPlan, ShardTensorInfo

__all__ = ["AxisSplit", "ShardTensorInfo", "ShardingPlan"]
