"""The scheduler and the cache manager that the options ask for."""

from latentserve.options import EngineOptions
from latentserve.protocol.step import Capacity
from latentserve.scheduler.kv.manager import CacheManager
from latentserve.scheduler.kv.tiers import TieredCacheManager
from latentserve.scheduler.scheduler import Scheduler
from latentserve.scheduler.speculation import SpeculativeScheduler


def new_scheduler(capacity: Capacity, token_budget: int, overlap_scheduling: bool, options: EngineOptions) -> Scheduler:
    cache = (TieredCacheManager if capacity.host_pages else CacheManager)(capacity, options.enable_prefix_caching)
    stages = options.pipeline_parallel_size
    if options.speculation is None:
        return Scheduler(cache, token_budget, overlap_scheduling, stages)
    return SpeculativeScheduler(cache, token_budget, overlap_scheduling, stages, options.speculation)
