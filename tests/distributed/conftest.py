from tests.cli.conftest import cli
from tests.distributed.rank_parts import places, saved

__all__ = ["cli", "places", "saved"]
