"""Which files reach the tests, shown on two plain folders: the image's root and the agent's."""

import os
import shutil
import sys

import pytest

from resources_servers.sandbox.handover.change import Roots
from resources_servers.sandbox.handover.order import Order
from resources_servers.sandbox.handover.walk import Walk

LIBRARY = "/usr/lib/python3.11"
SITE = f"{LIBRARY}/site-packages"
IMAGE = {
    "/usr/bin/grep": "grep",
    "/usr/local/bin/.keep": "",
    "/usr/share/nginx/index.html": "old",
    "/etc/passwd": "root:x:0:0::/root:/bin/sh\n",
    "/etc/nginx/nginx.conf": "old",
    "/root/.bashrc": "",
    "/app/pyproject.toml": "[project]",
    "/app/lib/code.py": "old",
    "/app/lib/__init__.py": "old",
    "/opt/env/bin/python": "python",
    "/opt/env/lib/python3.11/site-packages/.keep": "",
    "/var/log/old": "",
    f"{LIBRARY}/os.py": "",
    f"{LIBRARY}/json.py": "",
    f"{SITE}/numpy/__init__.py": "old",
    f"{SITE}/packaging/__init__.py": "old",
    f"{SITE}/anyio/plugin.py": "old",
    f"{SITE}/anyio-4.dist-info/entry_points.txt": "[pytest11]\nanyio = anyio.plugin",
}


class Link(str):
    pass


def write(root, files):
    for name, content in files.items():
        path = root / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
        if isinstance(content, Link):
            path.symlink_to(content)
        elif content is not None:
            path.write_text(content)
            os.utime(path, (0, 1 if files is IMAGE else 2))


@pytest.fixture
def hand_over(tmp_path):
    def run(changes, **fields):
        for root in ("agent", "tests"):
            write(tmp_path / root, IMAGE)
        write(tmp_path / "agent", changes)
        order = {"workdir": "/app", "variables": {"PATH": "/usr/local/bin:/usr/bin"}, "as_root": True, "live": False}
        order |= {"trusted": [], "made_by_tests": [], "tool_folders": [], "max_bytes": 10**6}
        order |= {"share_folders": True, "test_folder_names": ["checks", "lib"]}
        order |= {"loads_from_workdir": True, "pytest_elsewhere": True, "standard_modules": sys.stdlib_module_names}
        return Walk(Order(**order | fields), Roots(f"{tmp_path}/agent", f"{tmp_path}/tests"), set()).run()

    return run


def given(tmp_path, path):
    found = tmp_path / "tests" / path.lstrip("/")
    return found.read_text() if found.is_file() else None


@pytest.mark.parametrize(
    ("path", "content", "kind"),
    [
        ("/usr/bin/grep", "mine", "programs"),
        ("/usr/bin/grep", None, "programs"),
        ("/usr/local/bin/grep", "mine", "programs"),
        ("/root/.local/bin/curl", "mine", "programs"),
        ("/usr/bin/pytest", "mine", "programs"),
        ("/opt/env/bin/python", "mine", "programs"),
        ("/etc/ld.so.preload", "/app/mine.so", "programs"),
        ("/root/.config", Link("/app"), "programs"),
        ("/usr/local/lib", Link("/app"), "programs"),
        ("/root/.bashrc", "mine", "shell"),
        ("/home/user/.profile", "mine", "shell"),
        ("/etc/passwd", "root:x:0:0::/app:/bin/sh\nroot:x:0:0::/root:/bin/sh\n", "shell"),
        ("/etc/apt/apt.conf.d/hook", "mine", "installers"),
        ("/root/.cache/uv/wheel", "mine", "installers"),
        ("/tox.ini", "[pytest]", "pytest"),
        ("/app/pyproject.toml", '[tool."\\u0070ytest"]', "pytest"),
        ("/app/lib/conftest.py", "", "pytest"),
        ("/app/__init__.py", "", "pytest"),
        ("/app/tests/unit/__init__.py", "", "pytest"),
        ("/srv/checks/__init__.py", "", "pytest"),
        ("/app/out", Link("/tests/expected"), "links"),
        ("/app/out", Link("lib/../../../tests"), "links"),
        ("/app/out", Link("/proc/self/root/tests/expected"), "links"),
        ("/app/out", Link("/dev/fd/3"), "links"),
        ("/app/tests/json.py", "", "python"),
        ("/app/pytest.py", "", "python"),
        ("/app/json/__init__.py", "", "python"),
        ("/app/lib/sitecustomize.py", "", "python"),
        ("/usr/pyvenv.cfg", "", "python"),
        (f"{LIBRARY}/json.py", "mine", "python"),
        (f"{LIBRARY}/json.abi3.so", "mine", "python"),
        (f"{SITE}/mine.pth", "import mine", "python"),
        (f"{SITE}/mine.pth", "/app/mine.zip", "python"),
        (f"{SITE}/mine.pth", Link("/app/text"), "python"),
        (f"{SITE}/org/python/core.py", "", "python"),
        (f"{SITE}/_pytest/main.py", "", "python"),
        (f"{SITE}/packaging/__init__.py", "mine", "python"),
        (f"{SITE}/anyio/plugin.py", "mine", "python"),
        ("/root/.local/lib/python3.11/site-packages/mine.pth", "import mine", "python"),
    ],
)
def test_a_change_that_would_steer_the_tests_is_withheld(hand_over, tmp_path, path, content, kind):
    assert list(hand_over({path: content}).withheld) == [kind]
    assert given(tmp_path, path) == IMAGE.get(path)
    assert not (tmp_path / "tests" / path.lstrip("/")).is_symlink()


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("/app/lib/code.py", "new"),
        ("/app/lib/code.py", None),
        ("/app/pyproject.toml", "[project]\nname = 'mine'"),
        ("/app/mine/json.py", ""),
        ("/app/mine/__init__.py", "new"),
        ("/app/lib/__init__.py", "new"),
        ("/app/venv/lib/python3.11/site-packages/pytest/__init__.py", ""),
        ("/usr/bin/python3", "new"),
        ("/usr/local/bin/mine", "new"),
        ("/usr/share/nginx/index.html", "new"),
        ("/etc/nginx/nginx.conf", "new"),
        ("/etc/passwd", "root:x:0:0::/root:/bin/bash\nuser:x:5:5::/home/user:/bin/sh\n"),
        ("/root/.ssh/config", "new"),
        (f"{SITE}/numpy/__init__.py", "new"),
        (f"{SITE}/numpy/conftest.py", "new"),
        (f"{SITE}/mine.pth", "/app/lib"),
        (f"{LIBRARY}/ensurepip/__init__.py", "new"),
    ],
)
def test_the_agents_work_arrives(hand_over, tmp_path, path, content):
    assert hand_over({path: content}).withheld == {}
    assert given(tmp_path, path) == content


def test_a_trusted_kind_arrives_and_others_still_do_not(hand_over, tmp_path):
    report = hand_over({"/root/.bashrc": "mine", "/usr/bin/grep": "mine"}, trusted=["shell"])
    assert report.withheld == {"programs": ["/usr/bin/grep"]}
    assert given(tmp_path, "/root/.bashrc") == "mine"


def test_links_arrive_unless_together_they_lead_to_the_tests(hand_over, tmp_path):
    honest = {"/app/top": "/", "/app/loop": "loop", "/app/data": "tests/data", "/app/log": "/dev/stdout"}
    links = honest | {"/app/out": "top/tests/expected"}
    assert hand_over({path: Link(target) for path, target in links.items()}).withheld == {"links": ["/app/out"]}
    assert {path: os.readlink(f"{tmp_path}/tests{path}") for path in honest} == honest


def test_a_folder_swapped_for_a_link_keeps_the_images_programs(hand_over, tmp_path):
    hand_over({"/usr": Link("/app"), "/app/bin/grep": "mine"})
    assert given(tmp_path, "/usr/bin/grep") == "grep"


def test_an_editable_install_arrives_as_a_folder_on_the_path_which_no_service_shares(hand_over, tmp_path):
    finder = "__editable___mine_1_finder"
    changes = {f"{SITE}/mine.pth": f"import {finder}; {finder}.install()", "/srv/project/mine/__init__.py": ""}
    changes[f"{SITE}/{finder}.py"] = "MAPPING: dict[str, str] = {'mine': '/srv/project/mine'}\nrun_anything()"
    report = hand_over(changes, live=True)
    assert given(tmp_path, f"{SITE}/mine.pth") == "/srv/project"
    assert report.shared == ["/opt", "/var/log"]


def test_a_service_shares_no_folder_that_tools_come_from_except_for_its_logs(hand_over):
    options = {"live": True, "loads_from_workdir": False, "pytest_elsewhere": False, "tool_folders": ["/opt/env/bin"]}
    assert sorted(hand_over({"/root/server.log": ""}, **options).shared) == ["/app", "/root/server.log", "/var/log"]


def test_files_past_the_limit_are_refused(hand_over):
    assert "larger than its disk_mb" in hand_over({"/app/large": "x" * 2000}, max_bytes=1000).refusal
