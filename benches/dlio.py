"""The UNet3D and ResNet-50 workloads of dlio-benchmark, scaled down, on a mount and on the bare disk. It needs root.

Each emulates one H100. Samples, batches and compute times are the workloads' own; there are fewer files and
one epoch. The kernel's caches are dropped before each run.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from harness import DEADLINE, SHEEN, empty, parser, rounds, running, scratch, show

WORKLOADS = {
    "unet3d_h100": ("dataset.num_files_train=112", "workflow.checkpoint=False"),
    "resnet50_h100": ("dataset.num_files_train=16",),
}


def dlio(workload: str, data: Path, logs: Path, generate: bool) -> None:
    settings = (*WORKLOADS[workload], f"dataset.data_folder={data}", "train.epochs=1")
    settings += (
        f"workflow.generate_data={generate}",
        f"workflow.train={not generate}",
        f"output.folder={logs}",
    )
    command = [sys.executable, "-m", "dlio_benchmark.main", f"workload={workload}", f"hydra.run.dir={logs}"]
    command += [f"++workload.{setting}" for setting in settings]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=False)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)


def compare(workload: str, places: dict[str, Path], logs: Path, count: int) -> None:
    def one_round() -> dict[str, float]:
        figures = {}
        for name, place in places.items():
            os.sync()
            Path("/proc/sys/vm/drop_caches").write_text("1")
            dlio(workload, place / workload, logs, False)
            metric = json.loads((logs / "summary.json").read_text())["metric"]
            figures[f"{name}, % in use"] = metric["train_au_mean_percentage"]
            figures[f"{name}, MiB/s"] = metric["train_io_mean_MB_per_second"]
        return figures

    for place in places.values():
        dlio(workload, place / workload, logs, True)
    print(f"{workload}: the accelerator's utilisation, and the rate.")
    for name, values in rounds(count, one_round).items():
        show(name, values)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=2)
    args = arguments.parse_args()

    with scratch(args.dir) as folder, running("Ctrl-C", SHEEN, "up", folder / "cluster", "--ost-size=5G"):
        # The generator has DALI's tool index each file, for a loader that these workloads do not use.
        (folder / "tfrecord2idx").symlink_to("/bin/true")
        os.environ["PATH"] += f":{folder}"
        print(f"Medians of {args.rounds} rounds (lowest to highest).")
        for workload in WORKLOADS:
            with scratch(folder) as bare:
                compare(
                    workload, {"disk": bare, "Sheen": folder / "cluster/mnt"}, folder / "logs", args.rounds
                )
            empty(folder / "cluster/mnt")


if __name__ == "__main__":
    main()
