"""`tag`, `untag` and `annotate`, and what the other commands do with their marks."""

import pytest

from tests.cli.runs import at, flip, steps_in, train, under


def listed(cli, place):
    return {c["step"]: (c["tags"], c["metrics"]) for c in cli("ls", *at(place), "--json").json["checkpoints"]}


def mark(place, ending):
    return next(key for key in under(place, "marks/") if key.endswith(ending))


def test_the_commands_mark_a_checkpoint_and_the_others_show_it(cli, local):
    first, *_ = train(local, best_metric="loss")
    assert cli("tag", local.uri, 1, "Demo").out == f"Tagged step 1 ({first.id}) as Demo.\n"
    scored = cli("annotate", local.uri, "tag:Demo", "loss=-1", "val/a=b=nan", "--json").json["checkpoint"]
    assert (scored["tags"], scored["metrics"]) == (["Demo"], {"loss": -1, "val/a=b": "nan"})
    assert "best tag:Demo" in cli("ls", local.uri).out
    assert cli("show", local.uri, "--checkpoint", "tag:Demo", "--json").json["checkpoint"] == scored
    assert "--move" in cli("tag", local.uri, 2, "Demo", status=2).err
    assert cli("tag", local.uri, 2, "Demo", "--move", "--json").json["checkpoint"]["step"] == 2
    assert cli("untag", local.uri, "Demo", "--json").json["checkpoint"]["tags"] == []
    cli("untag", local.uri, "Demo", status=3)
    cli("tag", local.uri, 9, "Demo", status=3)
    for words in ([], ["loss"], ["=1"], ["loss=low"]):
        assert "METRIC=" in cli("annotate", local.uri, 1, *words, status=2).err


def test_copy_brings_marks_and_the_checkpoints_that_they_keep(cli, local, new_location):
    copy = new_location("local")
    train(local, range(1, 5), best_metric="loss")
    cli("tag", local.uri, 4, "gone")
    cli("copy", local.uri, copy.uri, "--checkpoint", "tag:gone")
    assert listed(cli, copy) == {4: (["gone"], {"loss": 2})}

    cli("untag", local.uri, "gone")
    cli("tag", local.uri, 1, "old")
    cli("annotate", local.uri, 3, "loss=-1")
    cli("annotate", local.uri, 4, "bleu=7")
    cli("copy", local.uri, copy.uri)
    assert listed(cli, copy) == {step: row for step, row in listed(cli, local).items() if step != 2}


@pytest.mark.parametrize("ending", [".tag.a.json", ".metrics.json", ".untag.b.json", ".gate"])
@pytest.mark.parametrize("harm", ["changed", "lost"])
def test_a_damaged_mark_loses_no_checkpoint_and_is_repaired(cli, local, new_location, ending, harm):
    backup = new_location("local")
    train(local, range(1, 6), backup, best_metric="loss")
    for words in (["tag", 1, "a"], ["annotate", 3, "loss=-1"], ["tag", 4, "b"], ["untag", "b"]):
        cli(words[0], *at(local, backup), *words[1:])
    before, key = listed(cli, local), mark(local, ending)
    if harm == "changed":
        local.put(key, local.get(key)[:-9] + b"damage")
    else:
        local.remove(key)
    # Nothing tells of a lost gate, which is made again, or of a lost untag, which errs on the safe side.
    is_noticed = harm == "changed" or ending in (".tag.a.json", ".metrics.json")
    assert len(cli("verify", local.uri, "--json", status=int(is_noticed)).json["damage"]) == is_noticed

    stops = (harm, ending) == ("changed", ".metrics.json")
    cli("prune", local.uri, "--no-backup", "--keep-last", 1, status=int(stops))
    assert {1, 3, 5} <= set(steps_in(local))
    cli("verify", *at(local, backup), "--repair")
    cli("verify", local.uri)
    assert all(listed(cli, local)[step] == before[step] for step in (1, 3, 5))


def test_without_a_backup_a_tag_is_repaired_and_late_metrics_can_be_given_up(cli, local):
    train(local, best_metric="loss")
    cli("tag", local.uri, 1, "a")
    cli("annotate", local.uri, 3, "loss=-1")
    for ending in (".tag.a.json", ".metrics.json"):
        flip(local, mark(local, ending), 60)
    damage = cli("verify", local.uri, "--repair", "--json", status=1).json["damage"]
    assert [found["repaired"] for found in damage] == [True, False]
    assert "does not match its own hash" in cli("prune", local.uri, "--keep-last", 1, status=1).err
    assert steps_in(local) == [1, 2, 3]
    while damage := [found for found in damage if not found["repaired"]]:
        assert f"delete {damage[0]['key']}" in damage[0]["advice"]
        local.remove(damage[0]["key"])
        is_last = damage[0]["key"].endswith(".gate")
        damage = cli("verify", local.uri, "--repair", "--json", status=int(not is_last)).json["damage"]
