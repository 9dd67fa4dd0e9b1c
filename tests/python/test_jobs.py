"""What `sheen top` knows of a Python process."""

import json
import subprocess

from lab import SHEEN, python, run, wait_until


def test_top_names_the_job_and_the_process(cluster, top):
    script = """
        os.environ["SLURM_JOB_ID"] = "4711"
        client = sheenfs.connect(args[0])
        while True:
            with client.open(args[1] + "/f", "wb") as file:
                file.write(bytes(1 << 20))
    """

    def leaders():
        report = json.loads(run([SHEEN, "top", cluster.config, "--json", "--interval=500ms"]).stdout)
        return [row["name"].split(":")[-1] for row in report["jobs"][:1] + report["clients"][:1]]

    with subprocess.Popen(python(script, cluster.config, top)) as writer:
        try:
            wait_until(lambda: leaders() == ["4711", str(writer.pid)])
        finally:
            writer.kill()
