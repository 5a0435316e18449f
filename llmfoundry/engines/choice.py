"""Which engine a config asks for."""

from llmfoundry.config import Config
from llmfoundry.distributed.world import World
from llmfoundry.engines.engine import Engine, Setup
from llmfoundry.engines.replicated import DDPEngine, SingleEngine


def engine_name(config: Config, world: World) -> str:
    return "DDP" if world.size > 1 else "one process"


def build_engine(setup: Setup) -> Engine:
    return DDPEngine(setup) if setup.world.size > 1 else SingleEngine(setup)
