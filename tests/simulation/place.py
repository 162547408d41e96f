"""The objects of one location, checked at every change by rules written apart from the product's."""

import json
import math

from tests.simulation.scheduler import ViolationError


class StoredLocation:
    def __init__(self, name, keep_last, fail):
        self.name, self._keep_last, self._fail = name, keep_last, fail
        self.objects, self.uploads = {}, {}
        self.commits = []  # of all time, oldest checkpoint first, so the last is the latest commit
        self.claims = []  # of all time: who made them
        self.launches = {}  # number: the process whose claim issued it, in the order of the claims
        self.claims_at_replication = {}  # checkpoint id: the number of claims when it became the latest
        self._needs = {}  # manifest: its data objects
        self._rank_manifests = {}  # of all time, the key of a rank manifest: the data objects that it names
        self._facts = {}  # of all time: what the index may say of a manifest or of late metrics
        self.offered = {}  # checkpoint id: the last late loss that was sent for it, to any location
        self.confirmed_loss = math.inf  # the lowest late loss whose call has returned
        self.has_all_annotations = True  # otherwise a late loss elsewhere may decide what is best here
        self.removed = {}  # checkpoint id that `rm` was given: whether with `force`
        self.on_change = lambda: None
        self.on_claim = lambda record: None

    def require(self, holds, invariant):
        if not holds:
            self._fail(ViolationError(f"{self.name}: {invariant}"))

    def create(self, key, data, process):
        if key in self.objects:
            return False
        self.objects[key] = data
        if key.startswith("marks/"):
            if key.endswith(".metrics.json"):
                self._facts[key] = json.loads(data)["body"]["metrics"]
            return True
        body = json.loads(data)["body"]
        if key.startswith("index/"):
            is_true = all(entry == self._facts.get(name) for name, entry in _entries(data).items())
            self.require(is_true, "the index says only what records, manifests and annotations have said")
        elif key.startswith("manifests/"):
            self._needs[key] = {entry["key"] for entry in body["objects"]}
            for rank_key, *_ in body["parts"]:
                self._needs[key] |= {rank_key, *self._rank_manifests[rank_key]}
        elif body["claim"] == body["slot"]:
            self._claimed(body, process)
        else:
            self._committed(body, process)
        self._check_invariants()
        return True

    def finish(self, key):
        if key in self.uploads:
            self.objects[key] = self.uploads.pop(key)
            if self.objects[key].startswith(b'{"rank":'):
                self._rank_manifests[key] = {
                    entry["key"] for entry in json.loads(self.objects[key])["objects"]
                }
        return key in self.objects

    def delete(self, key):
        if self.objects.pop(key, None) is not None:
            self._check_invariants()

    def listed(self):
        return [commit for commit in self.commits if commit["manifest"] in self.objects]

    def find_copy(self, checkpoint):
        return next((commit for commit in self.listed() if _id(commit) == checkpoint), None)

    def is_safe(self, commit):
        """Whether it is listed, and no pruner has closed one of its deletion guards."""
        if commit not in self.listed():
            return False
        annotation_keys = (key for key in self.objects if key.startswith(_get_annotation_prefix(commit)))
        return not any(self.objects[key] for key in annotation_keys if key.endswith(".gate"))

    def get_required_commits(self):
        """`rm` may delete the checkpoint that it is given, but a last finite one only with `force`."""
        by_rule, recovery = self._select_retained(self.commits)
        by_rule = [commit for commit in by_rule if _id(commit) not in self.removed]
        return self.commits[-1:] + by_rule + [c for c in recovery if not self.removed.get(_id(c))]

    def _select_retained(self, commits):
        best = None if self.offered else min(commits, key=_loss, default=None)
        resumable = [commit for commit in commits if not commit["summary"]["mid_step"]]
        finite = [commit for commit in resumable if commit["summary"]["finite"]]
        not_nan = [commit for commit in resumable if commit["summary"]["finite"] is not False]
        recovery = finite[-1:] + not_nan[-1:] + resumable[-1:]
        return commits[-self._keep_last :] + ([best] if best else []), recovery

    def garbage(self, history):
        """`history` is the run's, with the annotations of all locations."""
        own = [summary for summary in history if self.find_copy(summary.id)]
        annotated = [min(own, key=lambda summary: summary.metrics["loss"]), *(s for s in own if s.tags)]
        by_rule, recovery = self._select_retained(self.listed())
        kept = [*by_rule, *recovery, *(self.find_copy(summary.id) for summary in annotated)]
        expected = {commit["manifest"] for commit in kept}
        expected = expected.union(*(self._needs[manifest] for manifest in expected))
        prefixes = ("log/", "index/", "marks/999999999999-", *map(_get_annotation_prefix, kept))
        left = (key for key in self.objects if key not in expected and not key.startswith(prefixes))
        return [*(key for key in left if ".untag." not in key), *self.uploads]

    def check_index(self, batch):
        """After an undisturbed job."""
        pages = [_entries(data) for key, data in self.objects.items() if key[:6] == "index/"]
        if len(self.listed()) >= 2 * batch:
            lacking = [c for c in self.listed() if not any(c["manifest"] in page for page in pages)]
            self.require(len(lacking) < batch, "the index lacks less than a batch")
            is_compact = sum(map(len, pages)) < 2 * len(self._facts.keys() & self.objects.keys())
            self.require(is_compact, "most of the index is about what is still there")

    def _claimed(self, record, process):
        self.require(
            [record["tip"]] == (self.commits[-1:] or [None]), "a claim carries the latest commit forward"
        )
        since_restore = self.claims[process.claims_at_restore.get(self.name, len(self.claims)) :]
        self.require(
            set(since_restore) <= {process}, "a writer that restored before another's claim is stale"
        )
        self.claims.append(process)
        self.on_claim(record)
        if self.name == "backup":
            self.require(record["launch"] > max(self.launches, default=0), "each launch gets a higher number")
            self.launches[record["launch"]] = process

    def _committed(self, record, process):
        self.require(self.claims[-1] is process, "a fenced writer never commits")
        commit, latest = record["added"] or record["tip"], self.commits[-1] if self.commits else None
        self.require(commit["manifest"] in self.objects, "a commit names a stored manifest")
        self.require(_id(commit) not in map(_id, self.listed()), "no checkpoint is listed twice")
        self._facts[commit["manifest"]] = commit, self._needs[commit["manifest"]]
        if record["added"]:
            self.require(record["tip"] == latest, "an older checkpoint leaves the latest commit")
            self.require(_get_sort_key(commit) < _get_sort_key(latest), "only an older checkpoint is added")
            others = [earlier for earlier in self.commits[:-1] if _id(earlier) != _id(commit)]
            self.commits = [*sorted([*others, commit], key=_get_sort_key), latest]
        else:
            # A copy also commits adopted checkpoints, whose own numbers are lower.
            orders = (
                [_get_sort_key] if process.name.startswith("operate") else [_get_sort_key, get_own_sort_key]
            )
            ascends = latest is None or all(order(commit) > order(latest) for order in orders)
            self.require(ascends, "latest commits ascend")
            self.commits = [*sorted(self.commits, key=_get_sort_key), commit]
            self.claims_at_replication[_id(commit)] = len(self.launches)

    def _check_invariants(self):
        listed = self.listed()
        for commit in listed:
            whole = self._needs[commit["manifest"]] <= self.objects.keys()
            self.require(whole, "a listed checkpoint has all its data")
        self.require(
            all(commit in listed for commit in self.get_required_commits()), "what the rules keep stays"
        )
        if self.commits and self.has_all_annotations:
            removed = [commit for commit in self.commits if _id(commit) in self.removed]
            lowest = min(self.offered.get(_id(commit), _loss(commit)) for commit in [*listed, *removed])
            self.require(lowest <= min(self.confirmed_loss, *map(_loss, self.commits)), "the best stays")
        self.on_change()


def _entries(data):
    page = json.loads(data)["body"]
    return page["late_metrics"] | {
        commit["manifest"]: (commit, {key for number in numbers for key in page["groups"][number]})
        for commit, numbers in page["checkpoints"]
    }


def _loss(commit):
    return commit["summary"]["metrics"]["loss"]


def _get_annotation_prefix(commit):
    return f"marks/{commit['manifest'][10:22]}-{_id(commit)}."


def _id(commit):
    return commit["summary"]["id"]


def get_own_sort_key(commit):
    return commit["summary"]["launch"], commit["summary"]["generation"], commit["summary"]["created"]


def _get_sort_key(commit):
    return max(commit["summary"]["launch"], commit["shipped_by"]), *get_own_sort_key(commit)
