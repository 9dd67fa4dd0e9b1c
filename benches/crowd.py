"""Many clients, and many OSTs.

A thousand clients of the library, with one read in flight each, are compared with eight that have
eight each. They read 128 KiB at random from one OSS, and share one process. Then 64 OSTs are compared
with four, streaming through mounts with every file striped over all. Exits 1 if a target is missed.
"""

import subprocess
import time
from pathlib import Path

from harness import (
    DEADLINE,
    SHEEN,
    TOOL,
    empty,
    fio,
    output,
    parser,
    rounds,
    running,
    scratch,
    show,
    two_mounts,
)

TARGET = 0.8
IDLE_TARGET_KIB = 128
CROWD = 1000


def resident_kib(cluster: Path) -> int:
    """Of all the servers."""
    states = [Path(f"/proc/{int(path.read_text())}/status").read_text() for path in cluster.glob("*.pid")]
    return sum(int(state.split("VmRSS:")[1].split()[0]) for state in states)


def many_clients(folder: Path, count: int) -> bool:
    cluster, flags = folder / "cluster", ("--processes", "--osts=1", "--ost-size=1G", "--mdt-size=256M")

    def crowd(clients: int, depth: int) -> tuple[float, float]:
        """MiB/s, and how many KiB the servers grew by for each client, once all had read and gone idle."""
        command = [TOOL, "crowd", str(cluster / "client.toml"), "/stream1.0.0", str(clients), str(depth)]
        before = resident_kib(cluster)
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            process.stdout.readline()
            time.sleep(1)
            grown = resident_kib(cluster) - before
            return float(process.communicate("\n", DEADLINE)[0]), grown / clients

    with running("Ctrl-C", SHEEN, "up", cluster, *flags):
        fio(cluster / "mnt", "write", 1, 512, "--fallocate=none")
        # Only the first crowd shows what it takes, since later ones get the memory that it has left.
        idle_kib = crowd(CROWD, 1)[1]
        rates = rounds(count, lambda: {"few": crowd(8, 8)[0], "many": crowd(CROWD, 1)[0]})
    show("8 clients", rates["few"])
    share = show(f"{CROWD} clients", rates["many"], rates["few"], "that")
    print(f"The servers hold {idle_kib:.0f} KiB for an idle client; target: under {IDLE_TARGET_KIB}")
    return share >= TARGET and idle_kib < IDLE_TARGET_KIB


def many_osts(folder: Path, count: int) -> bool:
    with (
        two_mounts(folder / "4", "--osts=4", "--ost-size=2G", "--mdt-size=64M") as few,
        two_mounts(folder / "64", "--osts=64", "--ost-size=128M", "--mdt-size=64M") as many,
    ):
        output(SHEEN, "setstripe", "-c", "-1", many[0])

        def one_round() -> dict[str, float]:
            rates = {}
            for osts, (writer, reader) in ((4, few), (64, many)):
                rates[f"write {osts}"] = fio(writer, "write", 4, 2048, "--fallocate=none")
                rates[f"read {osts}"] = fio(reader, "read", 4, 2048)
                empty(writer)
            return rates

        rates, shares = rounds(count, one_round), []
    for direction in ("write", "read"):
        show(f"4 OSTs, {direction}", limit := rates[f"{direction} 4"])
        shares.append(show(f"64 OSTs, {direction}", rates[f"{direction} 64"], limit, "that"))
    return min(shares) >= TARGET


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=3)
    args = arguments.parse_args()

    print(f"Medians of {args.rounds} rounds (lowest to highest), in MiB/s.")
    with scratch(args.dir) as folder:
        met = [part(folder, args.rounds) for part in (many_clients, many_osts)]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
