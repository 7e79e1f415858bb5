"""A manager for each kind of `CacheSpec`. docs/architecture.md lists all that a new kind needs."""

from collections.abc import Callable, Mapping

from octavo_common.cache_specs import CacheSpec, FullAttention, SlidingWindow
from octavo_scheduler.core.kv.block_pool import BlockPool
from octavo_scheduler.core.kv.kinds.full_attention import FullAttentionManager
from octavo_scheduler.core.kv.kinds.manager import GroupManager
from octavo_scheduler.core.kv.kinds.sliding_window import SlidingWindowManager
from octavo_scheduler.core.limits import Limits

MANAGERS: Mapping[type[CacheSpec], Callable[[int, BlockPool, Limits], GroupManager]] = {
    FullAttention: FullAttentionManager,
    SlidingWindow: SlidingWindowManager,
}
