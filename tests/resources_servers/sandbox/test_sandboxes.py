"""One contract for both providers, through the server's routes."""

import base64
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resources_servers.hosting.sandbox_wire import archive
from resources_servers.sandbox.shell import Output
from tests.support.project import Project, request, wait_for
from tests.support.sandboxes import Opened, require, sandbox_block


@pytest.fixture(scope="module", params=[pytest.param("docker", marks=pytest.mark.docker), "bubblewrap"])
def running(request, tmp_path_factory):
    require(request.param)
    with Project(tmp_path_factory.mktemp(request.param)) as project:
        block = sandbox_block(provider=request.param, max_containers=3, memory_mb=200, disk_mb=100, max_processes=64)
        command = project.start_mesh({"sandbox": block}, "+sandbox.lease=600")
        command.project = project
        yield command


@pytest.fixture(scope="module")
def box(running):
    return Opened.create(running.url("sandbox"))


@pytest.fixture
def spare(running):
    opened = Opened.create(running.url("sandbox"))
    yield opened
    assert opened.ask("close") == opened.ask("close") == {}


def test_the_shell_keeps_its_folder_variables_and_functions(box):
    assert box.run("cd /tmp; declare A=1; export B=2; f() { echo $A$B; }") == ("", 0)
    assert box.run("pwd; f >&2; printf 'exit status 0'; (exit 7)") == ("/tmp\n12\nexit status 0", 7)
    assert box.run("cat <<'END'\n$A! é\\n\nEND\ncat; read x") == ("$A! é\\n\n", 1)
    assert box.run("if then")[1] == box.run("echo 'open")[1] == 2
    assert box.run("set -x; PS1=x; exec >/dev/null; set +x")[1] == 0
    assert box.run(r"printf '\0\377'; echo $A") == ("\0\ufffd1\n", 0)


def test_a_shell_that_exits_is_replaced(box):
    reply = box.ask("exec", command="exit 3", shell="other")
    assert (reply["output"], reply["exit_code"], reply["shell_ended"]) == ("exit\n", 3, True)
    assert box.run("pwd", shell="other") == ("/app\n", 0)


@pytest.mark.parametrize(
    "endless",
    ["sleep 99", "while :; do :; done", "(sleep 99; touch /tmp/later)", "setsid -w sleep 99", "trap '' TERM; yes"],
)
def test_a_time_out_kills_the_command_and_spares_the_shell_and_earlier_services(box, endless):
    box.run("kept=yes; sleep 1000 & service=$!")
    output, status = box.run(f"echo begun; {endless}; touch /tmp/later", timeout=1, max_output_bytes=100)
    assert "tcsetattr" not in output
    assert (output[:6], status, len(output) < 200) == ("begun\n", None, True)
    output, _ = box.run("echo $kept; kill $service; pgrep -f 'sleep 9[9]|^yes'; test -e /tmp/later || echo clean")
    assert output.startswith("yes\n") and "clean" in output and not any(map(str.isdecimal, output.split("\n")))


def test_a_shell_that_ignores_the_time_out_is_replaced(box):
    reply = box.ask("exec", command="trap '' USR1; while :; do :; done", timeout=0.2, shell="deaf")
    assert (reply["exit_code"], reply["shell_ended"], box.run("echo back", shell="deaf")) == (None, True, ("back\n", 0))


def test_40_kb_sent_while_a_program_ignores_its_input_arrive_whole_and_nothing_runs_later(box):
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(box.run, "sleep 99", timeout=1)
        time.sleep(0.2)
        assert box.run("wc -c <<END\n" + "touch /tmp/ran\n" * 2700 + "END") == ("40500\n", 0)
    assert (slow.result()[1], box.run("test -e /tmp/ran")[1]) == (None, 1)


def test_long_output_keeps_its_head_and_tail(box):
    assert box.run("seq 100000", max_output_bytes=14) == ("1\n2\n3\n4\n[588881 bytes omitted]\n100000\n", 0)


@given(st.lists(st.text("ab", max_size=9)), st.integers(2, 12))
def test_head_and_tail_do_not_depend_on_how_output_arrives(pieces, limit):
    by_piece, whole = Output(limit), Output(limit)
    for piece in pieces:
        by_piece.add(piece.encode())
    whole.add("".join(pieces).encode())
    assert by_piece.take() == whole.take()


def test_files_go_in_and_come_out(box):
    data = os.urandom(300_000)
    assert request(f"{box.url}/upload?id={box.id}&path=/tmp", archive({"a b/c": data})).status == 200
    assert base64.b64decode(box.ask("download", path="/tmp/a b/c")["content"]) == data
    box.run("ln -s /etc/hostname /tmp/link; mkfifo /tmp/fifo")
    for path in ("/tmp/missing", "/tmp/a b", "/tmp/link", "/tmp/fifo"):
        assert box.ask("download", path=path) == {"content": None}
    assert box.ask("download", path="/tmp/a b/c", max_bytes=1000) == {"content": None}


def test_a_tasks_files_stay_in_their_folder(box, tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path)
    assert request(f"{box.url}/contexts", archive({"link": link, "a/b": b""})).status == 200
    for files in ({"../up": b""}, {"link": link, "link/through": b""}):
        assert request(f"{box.url}/contexts", archive(files)).status == 422
    assert (request(f"{box.url}/contexts", b"no archive").status, os.listdir(tmp_path)) == (400, ["link"])


def test_it_sees_none_of_the_hosts_processes_files_variables_or_network(box, running):
    assert "ng_run" not in box.run("cat /proc/[0-9]*/cmdline")[0]
    assert box.run(f"ls {running.project.folder}")[1] != 0
    assert "XDG_CONFIG_HOME" not in box.run("cat /proc/[0-9]*/environ")[0]
    assert box.run("tail -n +2 /proc/net/route") == ("", 0)


HOLD = 'import time; x = b"x" * 10**8; time.sleep(4)'
HOGS = {
    "processes": "for i in {1..200}; do sleep 99 & done",
    "fork bomb": "f() { f | f; }; f",
    "memory": "python3 -c 'x = [b\"x\" * 10**7 + bytes(n) for n in range(100)]'",
    "memory in many processes": f"seq 4 | xargs -P 4 -n 1 python3 -c '{HOLD}'",
    "disk": "(for i in {1..120}; do head -c 10M /dev/zero > /app/$i || exit; sleep 0.5; done)",
}


@pytest.mark.parametrize("hog", HOGS)
def test_a_hog_ends_within_its_limits_and_harms_no_other_sandbox(box, spare, hog):
    reply = spare.ask("exec", command=HOGS[hog], timeout=2 if hog in ("processes", "fork bomb") else 120)
    if "error" in reply:
        assert reply["error"]["type"] == "sandbox_broken"
    else:
        assert reply["exit_code"] != 0
        wait_for(lambda: spare.run("echo /proc/[0-9]*")[0].count("/proc/") < 12)
    assert box.run("echo fine") == ("fine\n", 0)


def test_sandboxes_beyond_the_maximum_wait_and_the_status_shows_them(running, box, spare):
    third = Opened.create(box.url)
    with ThreadPoolExecutor() as pool:
        fourth = pool.submit(Opened.create, box.url)
        wait_for(lambda: request(f"{box.url}/health").json["sandboxes"]["queued"])
        status = running.project.run("ng_status", f"+head_server.url={running.head}")
        assert "sandbox: 3 running, 1 queued, 3 at most" in status.stdout
        third.ask("close")
        fourth.result().ask("close")
    assert third.ask("exec", command="true")["error"]["type"] == "state_lost"
