"""An evaluator that tags, untags and annotates, and what it may then count on."""

import random
from contextlib import suppress

from cloudckpt._errors import ConfigError, NotFoundError
from cloudckpt._repository.maintenance import tagging


class Annotator:
    def __init__(self, world, seed):
        self._world, self._random = world, random.Random(f"marks {seed}")
        self.is_active = self._random.random() < 0.5
        self._there_at_first = []  # the copies of the chosen checkpoint, as the call began
        self._held = {}  # a tag that has returned: its checkpoint, and the locations that were named
        self._ended = {}  # an untag that has returned: the locations that it wrote to
        self._names = 0
        for location in world.locations:
            location.on_change = self._require_tagged_stay

    def work(self):
        world = self._world
        primary = self._random.choice([world.primary, world.other])
        choices = [[primary], [primary], [primary, world.backup], [world.backup]]
        locations = self._random.choice(choices if world.backup else choices[:1])
        for _ in range(3):
            catalog = world.catalog(locations[0], *locations[1:] or [None])
            if listed := [commit for location in locations for commit in location.listed()]:
                at_risk = [c for c in locations[0].listed() if c not in locations[0].get_required_commits()]
                checkpoint = self._random.choice(listed + 3 * at_risk)["summary"]["id"]
                act = self._random.choice([self._tag, self._tag, self._move, self._untag, self._annotate])
                self._there_at_first = [location.find_copy(checkpoint) for location in locations]
                with suppress(ConfigError):  # two disks may have begun two runs
                    heads = catalog.read_heads()
                    act(
                        catalog,
                        heads,
                        [p for p in locations if p.name in {at.uri for at in heads}],
                        checkpoint,
                    )
            world.scheduler.pause(stall=self._random.randrange(60))

    def _tag(self, catalog, heads, locations, checkpoint, name=None):
        self._names += 1
        name, before = name or f"t{self._names}", self._held.pop(name, None)
        copies = [(location, location.find_copy(checkpoint)) for location in locations]
        try:
            tagging.add_tag(catalog, heads, checkpoint, name, move=bool(before))
        except NotFoundError:
            for location, copy in copies:
                is_new = copy not in self._there_at_first  # so the caller's listing may lack it
                location.require(is_new or not location.is_safe(copy), "a tag fails only if pruning has won")
            self._held.update({name: before} if before else {})
        else:
            self._held[name] = checkpoint, locations
        self._require_tagged_stay()

    def _move(self, catalog, heads, locations, checkpoint):
        name = next((name for name in self._held if name.startswith("moved")), f"moved{self._names}")
        self._tag(catalog, heads, locations, checkpoint, name)

    def _untag(self, catalog, heads, locations, checkpoint):
        name = next((name for name in self._held if name.startswith("t")), None)
        if self._held.pop(name, None):
            with suppress(NotFoundError):  # the tag may be in a location that was not named
                tagging.remove_tag(catalog, heads, name)
                self._ended[name] = [
                    location for location in locations if _get_sequence_number(heads, location) >= 0
                ]

    def _annotate(self, catalog, heads, locations, checkpoint):
        self._names += 1
        loss = -self._names  # the best so far
        for location in self._world.locations:
            location.offered[checkpoint] = loss
            location.has_all_annotations = len(self._world.locations) == 1
        with suppress(NotFoundError):
            tagging.add_late_metrics(catalog, heads, checkpoint, {"loss": loss})
            locations[0].confirmed_loss = loss

    def _require_tagged_stay(self):
        for checkpoint, locations in self._held.values():
            locations[0].require(
                any(location.find_copy(checkpoint) for location in locations), "a tagged checkpoint stays"
            )

    def check_converged(self, locations):
        """After an undisturbed job, each of these locations alone must give the same result."""
        for location in locations:
            catalog = self._world.catalog(location, None)
            heads = catalog.read_heads()
            summaries = catalog.list_summaries(heads)
            tags = {(summary.id, name) for summary in summaries for name in summary.tags}
            for name, (checkpoint, named) in self._held.items():
                if set(named) <= set(locations) and (
                    location is locations[-1] or location.find_copy(checkpoint)
                ):
                    location.require((checkpoint, name) in tags, "a tag and its checkpoint reach the backup")
            undone = {name for _, name in tags if set(self._ended.get(name, ())) & set(locations)}
            location.require(not undone, "an untag is not undone")
            location.require(all(map(location.is_safe, location.listed())), "what is kept can be tagged")


def _get_sequence_number(heads, location):
    return next(head.sequence_number for opened, head in heads.items() if opened.uri == location.name)
