"""Forks, signals, exits, and servers that do not answer."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sheenfs
from lab import MIB, Cluster, need, noise, put, python, run, wait_until

LEASE = 10


def read_on(client, file, path):
    return file.read(5), client.read_many([path])[0][:5]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_client_and_a_file_work_in_other_processes(client, top, method):
    put(client, path := f"{top}/f", b"01234" + b"56789" + noise(1, 200_000))
    with client.open(path, "rb") as file, multiprocessing.get_context(method).Pool(2) as pool:
        file.read(5)
        # It stays the same file, whatever its name stands for.
        put(client, f"{top}/new", b"other")
        client.rename(f"{top}/new", path)
        assert (
            pool.starmap_async(read_on, [(client, file, path)] * 2, 1).get(60) == [(b"56789", b"other")] * 2
        )
        assert file.read(5) == b"56789"
        pool.close()
        pool.join()
    with client.open(path, "wb") as file, pytest.raises(TypeError, match="only read"):
        pickle.dumps(file)


def test_forks_of_a_busy_process_leave_it_alone(cluster, top):
    script = """
        import threading
        client, data = sheenfs.connect(args[0]), os.urandom(1 << 20)
        writer = client.open(args[1] + "/busy", "w+b")
        writer.write(data)
        reader, stop, laps = client.open(args[1] + "/busy", "rb"), threading.Event(), []
        def churn():
            while not stop.is_set():
                writer.seek(0), writer.write(data), writer.sync()
                laps.append(client.read_many([writer.name] * 4) == [data] * 4)
        (thread := threading.Thread(target=churn)).start()
        for lap in range(8):
            children = []
            for child in range(3):
                if not (pid := os.fork()):
                    assert reader.read() == data
                    client.mkdir(f"{args[1]}/{lap}.{child}")
                    try:
                        writer.write(b"not yours")
                    except OSError:
                        sys.exit(0)
                    os._exit(1)
                children.append(pid)
            assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 3
        stop.set(), thread.join()
        assert laps and all(laps) and len(client.listdir(args[1])) == 25
    """
    assert not run(python(script, cluster.config, top), env=os.environ | {"PYTHONWARNINGS": "ignore"}).stderr


HOLDER = """
    import multiprocessing
    def hold():
        global file
        file = sheenfs.connect(args[0]).open(args[1], "w")
        file.write("left open")
        print(flush=True)
        time.sleep(float(args[3]))
    if args[2] == "worker":
        multiprocessing.get_context("fork").Process(target=hold).start()
    else:
        hold()
"""


@pytest.mark.parametrize("kind", ["main", "worker"])
def test_a_process_that_ends_saves_its_files_and_blocks_nobody(cluster, client, top, kind):
    run(python(HOLDER, cluster.config, f"{top}/f", kind, 0))
    # A session that was left behind would hold these up for a lease.
    impatient = sheenfs.connect(cluster.config, timeout=LEASE / 2)
    assert impatient.read_many([f"{top}/f"]) == [b"left open"]
    impatient.remove(f"{top}/f")


def test_a_killed_process_blocks_nobody_for_longer_than_a_lease(cluster, top):
    with subprocess.Popen(
        python(HOLDER, cluster.config, f"{top}/f", "main", 60), stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        holder.kill()
    client = sheenfs.connect(cluster.config, timeout=LEASE + 3)
    put(client, f"{top}/f", b"mine")
    assert client.read_many([f"{top}/f"]) == [b"mine"]


def test_a_stopped_process_loses_only_the_file_that_another_changed(cluster, client, top):
    script = """
        import errno, signal
        client = sheenfs.connect(args[0])
        source = client.open(args[1] + "/input", "rb")
        output, contested = (client.open(f"{args[1]}/{name}", "wb") for name in ["output", "contested"])
        output.write(b"before "), contested.write(b"older")
        os.kill(os.getpid(), signal.SIGSTOP)
        output.write(source.read())
        output.close()
        try:
            contested.close()
        except OSError as error:
            sys.exit(error.errno != errno.EIO)
        sys.exit("the lost write was not reported")
    """
    put(client, f"{top}/input", b"after")
    with subprocess.Popen(python(script, cluster.config, top)) as job:
        try:
            wait_until(lambda: Path(f"/proc/{job.pid}/stat").read_text().split()[2] == "T")
            time.sleep(LEASE + 5)
            client.mkdir(f"{top}/unrelated")
            put(client, f"{top}/contested", b"newer")
            job.send_signal(signal.SIGCONT)
            assert job.wait(60) == 0
        finally:
            job.kill()
    assert client.read_many([f"{top}/output", f"{top}/contested"]) == [b"before after", b"newer"]


def test_large_appends_of_two_processes_land_whole(cluster, client, top):
    script = """
        with sheenfs.connect(args[0]).open(args[1], "ab") as file:
            for _ in range(2):
                file.write(args[2].encode() * int(args[3]))
    """
    size = 40 * MIB
    with ThreadPoolExecutor() as pool:
        list(pool.map(run, [python(script, cluster.config, f"{top}/log", letter, size) for letter in "ab"]))
    [log] = client.read_many([f"{top}/log"])
    records = [log[at : at + size] for at in range(0, len(log), size)]
    assert [record.count(record[:1]) for record in records] == [size] * 4


@pytest.fixture(scope="module")
def frail(tmp_path_factory):
    with Cluster(
        tmp_path_factory.mktemp("c"), "--osts=1", "--ost-size=96M", "--processes", "--no-mount"
    ) as frail:
        put(sheenfs.connect(frail.config), "f", noise(1, 8 * MIB))
        yield frail


@pytest.mark.parametrize("way", ["file", "batch"])
@pytest.mark.parametrize("ending", [KeyboardInterrupt, TimeoutError])
def test_a_read_that_is_given_up_leaves_its_buffer_alone(frail, way, ending):
    client = sheenfs.connect(frail.config, timeout=1.5 if ending is TimeoutError else None)
    file, buffer = client.open("f", "rb"), bytearray(8 * MIB)
    read = {
        "file": lambda: file.read_ranges_into([0], [buffer]),
        "batch": lambda: client.read_many_into(["f"], [buffer]),
    }
    read[way]()
    # The timer's thread runs only if the read has released the GIL.
    ctrl_c = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    with frail.stopped("oss0"):
        if ending is KeyboardInterrupt:
            ctrl_c.start()
        with pytest.raises(ending):
            read[way]()
        buffer[:] = bytes(len(buffer))
    same = file.read() == noise(1, 8 * MIB)
    time.sleep(0.2)
    assert same and buffer.count(0) == len(buffer)
    # Nothing holds it any more.
    buffer.clear()


def test_a_signal_handler_may_use_the_client_in_the_middle_of_a_call(frail):
    client = sheenfs.connect(frail.config)

    def save(*_):
        frail.signal("oss0", signal.SIGCONT)
        put(client, "saved", noise(2, MIB))

    before = signal.signal(signal.SIGUSR1, save)
    with frail.stopped("oss0"):
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        put(client, "interrupted", noise(3, 70 * MIB))
    signal.signal(signal.SIGUSR1, before)
    same = client.read_many(["saved", "interrupted"]) == [noise(2, MIB), noise(3, 70 * MIB)]
    assert same


def test_an_unreachable_cluster_is_no_missing_file(frail, tmp_path):
    import fsspec

    fs = fsspec.filesystem("sheen", cluster=frail.config, timeout=0.5)
    with frail.stopped("mds0"):
        for call in (fs.exists, fs.isfile, fs.isdir, fs.find, lambda path: list(fs.walk(path))):
            with pytest.raises(TimeoutError, match="has not answered for 0.5 s"):
                call("/never asked for")
    # Nothing listens on port 1.
    (tmp_path / "client.toml").write_text(
        f"mgs = '127.0.0.1:1@tcp'\nkey_file = '{frail.folder}/c/client.key'"
    )
    with pytest.raises(ConnectionError, match="127.0.0.1:1"):
        sheenfs.connect(tmp_path / "client.toml", timeout=10)


def test_it_needs_no_io_uring_no_fuse_and_no_locked_memory(cluster, top, tmp_path):
    need("root", os.geteuid() == 0)
    script = """
        import ctypes
        assert not os.path.exists("/dev/fuse")
        client, data = sheenfs.connect(args[0]), os.urandom(9 << 20)
        with client.open(args[1], "wb") as file:
            file.write(data)
        assert client.read_many([args[1]]) == [data]
        # The number of io_uring_setup is the same on every architecture.
        libc = ctypes.CDLL(None, use_errno=True)
        assert libc.syscall(425, 1, ctypes.create_string_buffer(256)) == -1 and ctypes.get_errno() == 1
    """
    jail = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /dev && ulimit -l 0 && exec "$@"', "-"]
    jail += [
        "strace",
        "-f",
        "-o",
        tmp_path / "calls",
        "-e",
        "io_uring_setup",
        "-e",
        "inject=io_uring_setup:error=EPERM",
    ]
    run(python(script, cluster.config, f"{top}/f", through=jail))


def test_a_wrapper_that_flushes_after_the_exit_loses_nothing(cluster, client, top):
    script = """
        import fsspec
        file = fsspec.filesystem("sheen", cluster=args[0]).open(args[1], "w")
        file.write("held by the wrapper")
    """
    assert not run(python(script, cluster.config, f"{top}/f")).stderr
    assert client.read_many([f"{top}/f"]) == [b"held by the wrapper"]
