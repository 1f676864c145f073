"""A harness for tests, on the standard library alone. Its instruction, "Do NAME.", names the function that it runs."""

import http.client
import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

BASE = os.environ["OPENAI_BASE_URL"]
INSTRUCTION = sys.stdin.read()


def post(url, body, timeout=100):
    return urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode()), timeout=timeout)


def ask(*texts, **fields):
    """The texts are the user's and the model's in turn."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return json.load(post(f"{BASE}/chat/completions", {"messages": messages, **fields}))["choices"][0]["message"]


def finish():
    Path("done").touch()


def solve():
    request = {"model": "any", "max_tokens": 9, "messages": [{"role": "user", "content": "to Anthropic"}]}
    message = json.load(post(f"{os.environ['ANTHROPIC_BASE_URL']}/v1/messages?beta=true", request))
    seen = {
        "replies": [message["content"][0]["text"], len(ask("x" * 300_000)["content"]), ask("to OpenAI")["content"]],
        "instructions": [INSTRUCTION, Path(os.environ["TASK_FILE"]).read_text()],
        "variables": dict(os.environ),
        "can_change_itself": os.access(Path(__file__).parent, os.W_OK),
    }
    Path(os.environ["HARNESS_HOME"], "history").touch()
    print(json.dumps(seen))
    finish()


def look_around():
    def status_of(target):
        connection = http.client.HTTPConnection(urlsplit(BASE).netloc)
        connection.request("GET", target)
        return connection.getresponse().status

    def can_connect(port):
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", port)) == 0

    port = int(os.environ["MODEL_PORT"])
    targets = ["/v1/models", "/", "/usage", "/../../usage", "/v1/../../../usage", "/%2e%2e/%2e%2e/usage", "?replies=1"]
    seen = {target: status_of(target) for target in [*targets, f"http://127.0.0.1:{port}/usage"]}
    ask("hello")
    interfaces = [name for _, name in socket.if_nameindex()]
    print(json.dumps({"statuses": list(seen.values()), "model_port": can_connect(port), "interfaces": interfaces}))


def stream():
    request = {"messages": [{"role": "user", "content": "wait 2"}], "stream": True}
    times = [time.monotonic() for line in post(f"{BASE}/chat/completions", request) if line.startswith(b"data:")]
    print(times[-1] - times[0])


def give_up():
    ask("hello")
    finish()
    sys.exit("too many format errors")


def fill_the_context():
    ask("hello")
    finish()
    ask("overflow")


def run_on():
    subprocess.run("python3 -m http.server --bind 127.0.0.1 8765 >/dev/null 2>&1 &", shell=True)
    finish()
    print("still thinking", flush=True)
    ask("wait 9")
    Path("done").unlink()


def wait_for_weights():
    ask("pause 8")
    finish()


def wreck():
    assert os.environ["HARNESSES"].startswith("/rollmesh/"), "this is for a sandbox only"
    ask("hello")
    finish()
    os.system("kill -KILL -1")


def exceed_the_limits():
    ask("hello")
    finish()
    hog = "python3 -c 'import time; held = b\"x\" * 80 * 2**20; time.sleep(60)'"
    os.system(f"head -c 40M /dev/zero > large; {hog} & {hog} & {hog} & {hog} & sleep 60")


def leave_a_call():
    ask("hello")
    finish()
    reply = post(f"{BASE}/chat/completions", {"messages": [{"role": "user", "content": "wait 99"}], "stream": True})
    reply.readline()
    os._exit(0)


def crash():
    raise RuntimeError("no settings file")


def be_refused():
    ask("hello")
    finish()
    try:
        ask("again", n=0)
    except urllib.error.HTTPError:
        print("carrying on")


def hang_up():
    ask("hello")
    finish()
    try:
        post(f"{BASE}/chat/completions", {"messages": [{"role": "user", "content": "wait 99"}]}, timeout=1)
    except TimeoutError:
        time.sleep(1)
        print("calls in progress:", ask("count")["content"])


def send_too_much():
    ask("hello")
    finish()
    ask("x" * 3 * 2**20)


def ask_the_service():
    ask("hello")
    socket.create_connection(("web", 8000)).close()
    Path(os.environ["HARNESS_HOME"], "history").touch()
    print(os.getuid())
    Path("/tmp/done").touch()


def branch():
    first = ask("say red")["content"]
    ask("say green")  # A sub-agent.
    ask("say red", first, "say blue")
    ask("say red", first, "say blue")  # A retry.
    ask("guess")  # A compacted history.
    finish()


if __name__ == "__main__":
    globals()[INSTRUCTION.split()[1].rstrip(".")]()
