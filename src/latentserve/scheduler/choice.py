"""The scheduler and the cache manager that the options ask for."""

from latentserve.cache.capacity import Capacity
from latentserve.cache.host_tier import TieredCacheManager
from latentserve.cache.manager import CacheManager
from latentserve.options import EngineOptions
from latentserve.scheduler.scheduler import Scheduler
from latentserve.scheduler.speculation import SpeculativeScheduler


def new_scheduler(capacity: Capacity, token_budget: int, runs_ahead: bool, options: EngineOptions) -> Scheduler:
    cache = (TieredCacheManager if capacity.host_pages else CacheManager)(capacity, options.enable_prefix_caching)
    stages = options.pipeline_parallel_size
    if options.speculation is None:
        return Scheduler(cache, token_budget, runs_ahead, stages)
    return SpeculativeScheduler(cache, token_budget, runs_ahead, stages, options.speculation)
