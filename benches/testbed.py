"""Sheen on an RDMA fabric, as shares of ib_write_bw, ib_read_bw and fio in the same rounds.

Run it on the client. It copies this build of Sheen to the server, and uses one new folder there,
under --dir. The server needs perftest, fio and rdma-core, and both hosts an unlimited memlock.
TCP is forbidden throughout. Exits 1 if `net selftest` is below 90 percent of ib_write_bw.
"""

import argparse
import json
import re
import shlex
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import (
    BARE_DISK,
    DEADLINE,
    MIB,
    SHEEN,
    empty,
    fio,
    free_port,
    output,
    parser,
    rounds,
    running,
    scratch,
    selftest,
    show,
)

TARGET = 0.9
JOBS = 4
# The server moves the data: a client's read is an RDMA WRITE, and its write an RDMA READ.
PERFTEST = {"read": "ib_write_bw", "write": "ib_read_bw"}


class Server:
    """The other host, and a scratch folder on it."""

    def __init__(self, shell: list[str], parent: Path) -> None:
        self.shell = shell
        self.folder = Path(self.run("mktemp", "-d", parent / "sheen-bench.XXXXXX").strip())
        self.sheen = self.folder / "sheen"

    def run(self, *command: str | Path) -> str:
        return output(*self.shell, shlex.join(map(str, command)))

    def install(self) -> None:
        script = f"cd {shlex.quote(str(self.folder))} && cat >sheen && chmod +x sheen"
        with open(SHEEN, "rb") as binary:
            subprocess.run([*self.shell, script], stdin=binary, check=True, timeout=DEADLINE)

    @contextmanager
    def serving(self, ready: str, *arguments: str | Path) -> Iterator[None]:
        """Ending ssh would leave the process running, so it is stopped by its id."""
        pid_file = self.folder / f"{arguments[0]}.pid"
        script = (
            f"echo $$ >{shlex.quote(str(pid_file))}; exec {shlex.join(map(str, (self.sheen, *arguments)))}"
        )
        with running(ready, *self.shell, script) as process:
            try:
                yield
            finally:
                self.run("sh", "-c", 'kill "$(cat "$0")"', pid_file)
                process.wait(60)


def rdma_port(shown: str, address: str) -> list[str]:
    """perftest's flags for the port that has `address`, from `sheen net show --json`."""
    for port in json.loads(shown)["rdma"]:
        if (port["nid"] or "").startswith(f"{address}:"):
            return ["-d", port["device"], "-i", str(port["port"])]
    raise SystemExit(f"no RDMA port has the address {address}; see `sheen net show` on that host")


class Testbed:
    def __init__(self, server: Server, args: argparse.Namespace) -> None:
        self.server, self.args = server, args
        with socket.socket(type=socket.SOCK_DGRAM) as route:
            route.connect((args.address, 1))
            self.own_address = route.getsockname()[0]
        self.own_port = rdma_port(output(SHEEN, "net", "show", "--json"), self.own_address)
        self.server_port = rdma_port(server.run(server.sheen, "net", "show", "--json"), args.address)

    def perftest(self, program: str) -> float:
        flags = ["-R", "-F", "-p", free_port(), "-s", str(MIB), "-t", str(self.args.depth)]
        # A quarter at each end is left out of the measurement.
        flags += ["-D", str(2 * self.args.seconds)]
        with running("Waiting", "stdbuf", "-oL", program, *self.own_port, *flags):
            text = self.server.run(program, *self.server_port, *flags, self.own_address)
        if not (row := re.search(rf"^ *{MIB}\s+\d+\s+\S+\s+(\S+)", text, re.MULTILINE)):
            raise SystemExit(f"{program} gave no result:\n{text}")
        return float(row[1])

    def one_round(self, mount: Path) -> dict[str, float]:
        args, server = self.args, self.server
        rates = {program: self.perftest(program) for program in PERFTEST.values()}
        rates |= selftest(f"{args.address}@o2ib", f"--depth={args.depth}", f"--seconds={args.seconds}")
        for op in ("write", "read"):
            rates[f"fio {op}"] = fio(server.folder, op, 1, args.mib, *BARE_DISK, run=server.run)
            rates[f"mount {op}"] = fio(mount, op, JOBS, args.mib, "--fallocate=none")
        empty(mount)
        return rates

    def measure(self, local: Path) -> dict[str, list[float]]:
        server, cluster = self.server, self.server.folder / "cluster"
        sizes = ["--ost-size", f"{self.args.mib // 3 + 64}M", "--mdt-size", "64M"]
        with (
            server.serving("Listening", "net", "selftest", "--listen", f"{self.args.address}@o2ib"),
            server.serving("Ctrl-C", "up", cluster, "--net=o2ib", "--rdma-only", "--no-mount", *sizes),
        ):
            for name in ("client.toml", "client.key"):
                (local / name).touch(mode=0o600)
                (local / name).write_text(server.run("cat", cluster / name))
            (mount := local / "mount").mkdir()
            with running("mounted", SHEEN, "mount", "--rdma-only", local / "client.toml", mount):
                return rounds(self.args.rounds, lambda: self.one_round(mount))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("address", help="the IPv4 address of the server's RDMA port")
    arguments.add_argument(
        "--ssh", metavar="HOST", help="how ssh reaches the server; without it, this host serves"
    )
    arguments.add_argument("--rounds", type=int, default=5)
    arguments.add_argument("--mib", type=int, default=16384, help="data in each measurement of files")
    arguments.add_argument(
        "--seconds", type=int, default=3, help="the length of each measurement of the network"
    )
    arguments.add_argument("--depth", type=int, default=16, help="transfers of 1 MiB in flight")
    args = arguments.parse_args()

    server = Server(["ssh", "-oBatchMode=yes", args.ssh] if args.ssh else ["sh", "-c"], args.dir)
    try:
        server.install()
        with scratch(Path("/tmp")) as local:
            rates = Testbed(server, args).measure(local)
    finally:
        server.run("rm", "-rf", server.folder)

    print(f"Medians of {args.rounds} rounds (lowest to highest), in MiB/s.")
    shares = {}
    for op, program in PERFTEST.items():
        show(program, rates[program])
        shares[op] = show(f"selftest {op}", rates[op], rates[program], program)
        show(f"fio {op}", rates[f"fio {op}"])
        limits = list(map(min, rates[program], rates[f"fio {op}"]))
        show(f"mount {op}, jobs {JOBS}", rates[f"mount {op}"], limits, f"the lower of {program} and fio")
    raise SystemExit(shares["read"] < TARGET)


if __name__ == "__main__":
    main()
