"""One file read and written by eight clients on 1, 2, 4 and 8 OSSs, each behind a rate-limited link.

Each OSS has a network namespace, and `tc tbf` limits its link both ways. `benches/run` gives the
clients one too. Reads and writes are of 1 MiB. It needs root, and exits 1 if a median share of the
links' sum is below 90%.
"""

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import MIB, SHEEN, bench, empty, fio_report, output, parser, running, scratch, show

TARGET = 0.9
CLIENTS = 8
SIZES = (1, 2, 4, 8)
# These addresses exist only inside the namespaces.
NETWORK = "192.0.2"


def run(command: str) -> None:
    output(*command.split())


def wire(link_mib: int) -> None:
    limit = f"root tbf rate {link_mib * MIB * 8}bit burst 256kb latency 20ms"
    run("ip link set lo up")
    run("ip link add switch mtu 9000 up type bridge")
    run(f"ip address add {NETWORK}.100/24 dev switch")
    for number in range(max(SIZES)):
        run(f"ip netns add oss{number}")
        run(
            f"ip link add port{number} mtu 9000 up master switch type veth peer wire mtu 9000 netns oss{number}"
        )
        run(f"ip -n oss{number} address add {NETWORK}.{number + 1}/24 dev wire")
        run(f"ip -n oss{number} link set wire up")
        run(f"tc qdisc add dev port{number} {limit}")
        run(f"tc -n oss{number} qdisc add dev wire {limit}")


@contextmanager
def site(folder: Path, osses: int, ost_mib: int) -> Iterator[list[Path]]:
    """Its mounts. The administrator's configuration is `folder`/site/admin.toml."""

    def device(name: str, mib: int) -> str:
        return f'{{ path = "{folder / name}.img", size = "{mib}M" }}'

    hosts = {"meta": (100, f"mgt = {device('mgt', 32)}\nmdts = [{device('mdt', 64)}]")}
    hosts |= {
        f"oss{number}": (number + 1, f"osts = [{device(f'ost{number}', ost_mib)}]") for number in range(osses)
    }
    servers = [
        f'[[server]]\nhost = "{host}"\nnids = "{NETWORK}.{address}@tcp"\n{devices}\n'
        for host, (address, devices) in hosts.items()
    ]
    (folder / "site.toml").write_text('name = "links"\nreplicas = 1\n' + "".join(servers))
    output(SHEEN, "init", folder / "site.toml", folder / "site")
    with ExitStack() as stack:
        for host in hosts:
            output(SHEEN, "format", config := folder / f"site/hosts/{host}/node.toml")
            inside = [] if host == "meta" else ["ip", "netns", "exec", host]
            server = stack.enter_context(subprocess.Popen([*inside, SHEEN, "serve", config]))
            stack.callback(server.terminate)
        output(SHEEN, "status", config := folder / "site/admin.toml", "--wait")
        for mount in (mounts := [folder / f"mount{number}" for number in range(CLIENTS)]):
            mount.mkdir()
            stack.enter_context(running("mounted", SHEEN, "mount", config, mount))
        yield mounts


def one_round(config: Path, mounts: list[Path], mib: int) -> dict[str, float]:
    """Each client moves an eighth of `mib`. The readers all read the whole file, and the writers take turns by the MiB."""
    paths, job = (
        [mount / "file" for mount in mounts],
        ["--bs=1m", f"--size={mib // CLIENTS}m", "--fallocate=none"],
    )
    fio_report(*job, "--rw=write", "--name=fill", f"--filename={paths[0]}")
    readers = [option for path in paths for option in ("--name=reader", f"--filename={path}")]
    rates = {"read, mounts": fio_report(*job, "--rw=read", *readers)[0]["read"]["bw_bytes"] / MIB}
    empty(mounts[0])
    ways: dict[str, list[str | Path]] = {
        "library": [config],
        "relaxed mounts": [*mounts, "--relaxed"],
        "strict mounts": [*mounts],
    }
    for way, places in ways.items():
        rates[f"write, {way}"] = bench(
            "shared", *places, f"--ranks={CLIENTS}", "--record-size=1M", f"--size={mib}M"
        )
        empty(mounts[0])
    return rates


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=1)
    arguments.add_argument("--link-mib", type=int, default=32, help="what a link carries in a second")
    arguments.add_argument("--seconds", type=int, default=3, help="the file's size, in seconds of all links")
    args = arguments.parse_args()

    wire(args.link_mib)
    print(f"Medians of {args.rounds} rounds (lowest to highest), in MiB/s.")
    met, each = True, args.link_mib * args.seconds
    for osses in SIZES:
        with scratch(args.dir) as folder, site(folder, osses, 16 * each) as mounts:
            config = folder / "site/admin.toml"
            results = [one_round(config, mounts, each * osses) for _ in range(args.rounds)]
        for row in results[0]:
            rates, links = [result[row] for result in results], [osses * args.link_mib] * args.rounds
            met &= show(f"{osses} OSSs, {row}", rates, links, "the links' sum") >= TARGET
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
