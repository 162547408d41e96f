"""Ranks on two machines, which are network namespaces. Their host names are usually `localhost`."""

import ctypes
import logging.handlers
import os
import secrets
import socket
import subprocess

import pytest
import torch
import torch.distributed as dist

import cloudckpt
from tests.distributed.jobs import checkpointer, launch, load, steps

NEW_UTS, NEW_NET = 0x04000000, 0x40000000
MASTER, MASTER_V6 = "10.1.0.1", "fd01::1"


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


@pytest.fixture
def machines():
    """The links `front` and `back` join the two. `island` comes first on each, and leads nowhere."""
    names = []
    try:
        try:
            for _ in range(2):
                ip(f"netns add {(name := f'cloudckpt-{secrets.token_hex(4)}')}")
                names.append(name)
                ip(f"-n {name} link add island type veth peer name shore")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces need Linux, root and iproute2")
        for link in ("front", "back"):
            ip(f"-n {names[0]} link add {link} type veth peer name {link} netns {names[1]}")
        for host, name in enumerate(names, 1):
            for link, network in {"island": f"10.9.{host}", "front": "10.1.0", "back": "10.2.0"}.items():
                ip(f"-n {name} address add {network}.{host}/24 dev {link}")
            for link in ("lo", "island", "shore", "front", "back"):
                ip(f"-n {name} link set {link} up")
        yield names
    finally:
        for name in names:
            ip(f"netns delete {name}")


def enter(machine, host_name):
    libc = ctypes.CDLL(None)
    with open(f"/run/netns/{machine}") as namespace:
        assert libc.setns(namespace.fileno(), NEW_NET) == 0
    assert libc.unshare(NEW_UTS) == 0
    socket.sethostname(host_name)


def move(rank, machines, masters=(MASTER, MASTER), interface=None, hosts=("localhost", "localhost")):
    """The last rank goes to the second machine. As with NCCL, training's group works without our help."""
    size = dist.get_world_size()
    machine = int(rank == size - 1)
    dist.barrier()
    dist.destroy_process_group()
    enter(machines[machine], hosts[machine])
    os.environ.update(GLOO_SOCKET_IFNAME="front", MASTER_ADDR=masters[machine], MASTER_PORT="29500")
    dist.init_process_group("gloo", rank=rank, world_size=size)
    del os.environ["GLOO_SOCKET_IFNAME"]
    if interface:
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def listening():
    """Each address and port on which this machine listens, but for the job's store."""
    lines = subprocess.run(["ss", "-Hltn"], check=True, capture_output=True, text=True).stdout.splitlines()
    return {tuple(line.split()[3].rsplit(":", 1)) for line in lines if ":29500 " not in line}


def train(rank, location, *where):
    move(rank, *where)
    before = listening()
    dist.barrier()
    with checkpointer(location, tuning=cloudckpt.Tuning(rank_timeout=60)) as ckpt:
        for _ in ckpt.loop({"rank": cloudckpt.PerRank(rank), "weight": torch.ones(3)}, 2):
            opened = listening() - before
    dist.barrier()
    return {address.strip("[]") for address, _ in opened}


@pytest.mark.parametrize("master_at_home", [MASTER, "localhost", "10.9.1.1"])
def test_ranks_use_the_link_to_the_master_whatever_its_own_machine_calls_it(local, machines, master_at_home):
    used = launch(3, train, local, machines, (master_at_home, MASTER))
    assert used == [{"10.1.0.1"}, {"10.1.0.1"}, {"10.1.0.2"}]
    assert load(local)["rank"] == [0, 1, 2]


@pytest.mark.parametrize("hosts", [("localhost", "localhost"), (MASTER_V6, "10.2.0.2")])
def test_ranks_follow_a_master_on_ipv6(local, machines, hosts):
    for host, name in enumerate(machines, 1):
        try:
            ip(f"-n {name} address add fd01::{host}/64 dev back nodad")
        except subprocess.CalledProcessError:
            pytest.skip("this machine has no IPv6")
    used = launch(2, train, local, machines, ("localhost", MASTER_V6), None, hosts)
    assert used == [{"fd01::1"}, {"fd01::2"}]


def test_the_interface_that_the_user_names_wins(local, machines):
    assert launch(2, train, local, machines, (MASTER, MASTER), "back,front") == [{"10.2.0.1"}, {"10.2.0.2"}]


@pytest.mark.parametrize(
    ("hosts", "network"),
    [
        pytest.param(("10.2.0.1", "10.2.0.2"), "10.2.0.", id="on one network"),
        pytest.param(("10.2.0.11", "10.2.0.12"), "10.2.0.1", id="second addresses"),
        pytest.param(("10.2.0.1", "localhost"), "10.1.0.", id="one on loopback"),
        pytest.param(("10.9.1.1", "10.9.2.2"), "10.1.0.", id="on islands"),
        pytest.param(("10.8.0.1", "10.8.1"), "10.1.0.", id="two names of one private address"),
        pytest.param(("no..name", "no..name"), "10.1.0.", id="not even valid"),
    ],
)
def test_host_names_are_kept_where_they_lead_to_each_other(local, machines, hosts, network):
    for host, name in enumerate(machines, 1):
        ip(f"-n {name} address add 10.2.0.1{host}/24 dev back")
        ip(f"-n {name} address add 10.8.0.1/24 dev island")
        ip(f"-n {name} route add 10.9.0.0/16 via 10.1.0.{3 - host}")
    used = launch(3, train, local, machines, (MASTER, MASTER), None, hosts)
    assert used == [{f"{network}1"}, {f"{network}1"}, {f"{network}2"}]


def save_on_one_machine(rank, location, machines, way):
    dist.barrier()
    dist.destroy_process_group()
    enter(machines[0], "localhost")
    del os.environ["GLOO_SOCKET_IFNAME"]
    dist.init_process_group("gloo", way, rank=rank, world_size=2)
    for step in (1, 2):  # the second Checkpointer finds the first one's messages in the store
        with checkpointer(location) as ckpt:
            ckpt.save(step, {})
            used = {address.strip("[]") for address, _ in listening()}
    dist.barrier()
    return used


@pytest.mark.parametrize("way", ["tcp://localhost:29500", f"tcp://{MASTER}:29500", "file://{}/store"])
def test_ranks_on_one_machine_stay_on_loopback(local, machines, tmp_path_factory, way):
    way = way.format(tmp_path_factory.mktemp("meeting"))
    used, _ = launch(2, save_on_one_machine, local, machines, way)
    assert used in ({"127.0.0.1"}, {"::1"}) and steps(local) == [1, 2]


def fail_to_connect(rank, location, machines, interface):
    move(rank, machines, interface=interface)
    warnings = logging.handlers.BufferingHandler(10)
    logging.getLogger("cloudckpt").addHandler(warnings)
    dist.barrier()
    with pytest.raises(cloudckpt.CheckpointError, match="could not connect") as caught:
        checkpointer(location, tuning=cloudckpt.Tuning(rank_timeout=3)).save(1, {})
    dist.barrier()
    return str(caught.value), [record.getMessage() for record in warnings.buffer]


@pytest.mark.parametrize("interface", ["lo", "island", "back"])
def test_an_interface_that_does_not_reach_the_others_is_named_at_rank_timeout(local, machines, interface):
    for host, name in enumerate(machines, 1):  # like a firewall, `back` now loses packets without a word
        ip(f"-n {name} neighbour add 10.2.0.{3 - host} lladdr 02:00:00:00:00:99 dev back")
    results = launch(2, fail_to_connect, local, machines, interface)
    for error, _ in results:
        assert f"the interface {interface} (" in error and "GLOO_SOCKET_IFNAME" in error
        assert "died" not in error
    # One rank of a pair only listens, and gloo alone would keep it waiting far longer.
    waited = [warnings for error, warnings in results if "within rank_timeout, 3 s" in error]
    assert waited and all(f"the interface {interface} (" in warnings[-1] for warnings in waited)
    assert steps(local) == []


def name_a_missing_interface(rank, location):
    os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
    with pytest.raises(
        cloudckpt.ConfigError, match=r"GLOO_SOCKET_IFNAME names 'missing0'.*one of these: .*lo"
    ):
        checkpointer(location).save(1, {})


def test_an_interface_that_does_not_exist_is_refused(local):
    launch(2, name_a_missing_interface, local)
